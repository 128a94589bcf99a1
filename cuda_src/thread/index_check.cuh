// Bounds checks for user indices.
#pragma once
#include "thread/types.cuh"

namespace cuops {

// No axis is long enough to have this index.
template <class Index> constexpr Index INVALID_INDEX = ALL_BITS<Index>;

// Calls `visit(index)`, with a negative index counted from the end. An index out of range is
// instead reported in `status`, unless that is null. The atomic maximum makes the report
// deterministic.
template <class Index, class Visitor>
DEVICE void visit_valid_index(Index index, u64 extent, u64* status, Visitor visit) {
  const u64 widened = u64(index);
  const u64 wrapped = is_signed_integer<Index> && i64(widened) < 0 ? widened + extent : widened;
  if (__builtin_expect(wrapped < extent, true)) visit(wrapped);
  else if (status && *static_cast<volatile u64*>(status) < widened) atomicMax(status, widened);
}

}  // namespace cuops
