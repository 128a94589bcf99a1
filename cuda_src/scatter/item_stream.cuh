// Reads the indices and items of a scatter in batches of BATCH_SIZE consecutive elements.
#pragma once
#include "block/slice_tiling.cuh"
#include "thread/index_check.cuh"
#include "thread/vector.cuh"

namespace cuops::scatter {

constexpr int BATCH_SIZE = 4;

// Iterates over a thread's batches of one array. Item may be a Vector, with an element for each of
// several slices. Only the first `valid_count` items of a batch exist.
template <class Item> struct BatchIterator {
  using Word = Words<sizeof(Item)>;
  const char* address;
  i64 item_stride;
  i64 batch_stride;
  bool is_vectorized;  // whether a batch is one aligned vector

  DEVICE Item load_item(u32 j = 0) const {
    return bit_cast<Item>(get_element<Word>(address, j * item_stride));
  }

  DEVICE Vector<Item, BATCH_SIZE> load_batch(u32 valid_count) const {
    if (is_vectorized && valid_count == BATCH_SIZE) {
      return load_vector<BATCH_SIZE>(&get_element<Item>(address));
    }
    Vector<Item, BATCH_SIZE> items;
    BatchIterator next = *this;
#pragma unroll
    for (int j = 0; j < BATCH_SIZE; ++j, next.address += item_stride) {
      if (j == 0 || j < valid_count) items[j] = next.load_item();
    }
    return items;
  }

  DEVICE void store_batch(u32 valid_count, Vector<Item, BATCH_SIZE> items) const {
    if (is_vectorized && valid_count == BATCH_SIZE) {
      return store_vector(&get_element<Item>(address), items);
    }
#pragma unroll
    for (int j = 0; j < BATCH_SIZE; ++j) {
      if (j < valid_count) get_element<Word>(address, j * item_stride) = bit_cast<Word>(items[j]);
    }
  }
};

// Bit `array` of `vector_mask` tells whether that array's batches are aligned vectors.
template <class Item, class Tiling, class Range>
DEVICE BatchIterator<Item> make_batch_iterator(const char* base, int array, const Tiling& tiling,
                                               const Range& range, u32 vector_mask) {
  const i64 stride = tiling.axis_strides[array];
  const i64 offset =
      range.slice_offsets[array] + (range.chunk_start + BATCH_SIZE * range.lane) * stride;
  return {base + offset, stride, stride * (BATCH_SIZE * tiling.lane_count),
          sizeof(Item) <= 8 && vector_mask >> array & 1};
}

// Calls `visit(valid_count)` for each of the thread's batches, and advances `iterators` after it.
template <class Range, class Visitor, class... Iterators>
DEVICE void for_each_batch(const Range& range, u32 lane_count, Visitor visit,
                           Iterators&... iterators) {
  i32 remaining_count = range.chunk_size - BATCH_SIZE * range.lane;
#pragma unroll 1
  for (; remaining_count >= BATCH_SIZE; remaining_count -= BATCH_SIZE * lane_count) {
    visit(BATCH_SIZE);
    ((iterators.address += iterators.batch_stride), ...);
  }
  if (remaining_count > 0) visit(remaining_count);
}

// Wraps negative indices. A missing or out-of-range index gives INVALID_INDEX.
template <class Target, class Index>
DEVICE auto resolve_indices(Vector<Index, BATCH_SIZE> indices, u32 valid_count, u64 extent,
                            u64* status) {
  Vector<Target, BATCH_SIZE> targets;
  u32 high_bits = 0;
  Target max_target = 0;
#pragma unroll
  for (int j = 0; j < BATCH_SIZE; ++j) {
    targets[j] = indices[j];
    high_bits |= u64(indices[j]) >> 32;
    max_target = max(max_target, targets[j]);
  }
  // One branch covers the common case, in which every index is in [0, extent).
  if ((valid_count == BATCH_SIZE) & !high_bits & (max_target < Target(extent))) return targets;
#pragma unroll
  for (int j = 0; j < BATCH_SIZE; ++j) {
    targets[j] = INVALID_INDEX<Target>;
    if (j < valid_count) {
      visit_valid_index(indices[j], extent, status, [&](u64 target) { targets[j] = target; });
    }
  }
  return targets;
}

}  // namespace cuops::scatter
