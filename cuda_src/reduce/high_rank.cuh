// The preamble of the cupy.ReductionKernel that reduces arrays of high rank.
#pragma once
#include "thread/reducers.cuh"

namespace cuops::reduce {

// The state of item k of partial number `split * output_count + output`. `x` is a CuPy CArray with
// its kept axes first.
template <class Reducer, class Array>
DEVICE auto load_item_state(const Array& x, i64 partial_index, i64 k, i64 output_count,
                            i64 split_size, i64 reduced_size) {
  const i64 reduced_index = partial_index / output_count * split_size + k;
  if (reduced_index >= reduced_size) return Reducer::get_identity();

  // CArray's indexing may be 32-bit, which a large broadcast view would overflow.
  const char* address = reinterpret_cast<const char*>(&x[0]);
  u64 index = partial_index % output_count * reduced_size + reduced_index;
#pragma unroll
  for (int axis = Array::ndim - 1; axis >= 0; --axis) {
    const u64 quotient = index / x.shape()[axis];
    address += i64(index - quotient * x.shape()[axis]) * x.strides()[axis];
    index = quotient;
  }
  return Reducer::make_state(*reinterpret_cast<const typename Reducer::Item*>(address),
                             reduced_index);
}

}  // namespace cuops::reduce
