// Converts a flat index over several axes into an offset in each of several strided arrays.
#pragma once
#include "thread/fast_divisor.cuh"
#include "thread/types.cuh"

namespace cuops {

constexpr int DEFAULT_RANK = 4;

template <int ARRAY_COUNT> struct Offsets {
  i64 values[ARRAY_COUNT];
  DEVICE i64 operator[](int array) const { return values[array]; }
};

template <int ARRAY_COUNT> struct IndexerAxis {
  FastDivisor<u64> inner_extent;  // the extent of the previous axis
  i64 strides[ARRAY_COUNT];       // less the previous axis's extent times its stride
};

// The innermost axis comes first. Each axis multiplies the quotient of the index by all inner
// extents, and its adjusted strides make remainders unnecessary.
template <int ARRAY_COUNT, int MAX_RANK = DEFAULT_RANK> struct StridedIndexer {
  i64 rank;
  IndexerAxis<ARRAY_COUNT> axes[MAX_RANK];

  DEVICE Offsets<ARRAY_COUNT> get_offsets(u64 index) const {
    Offsets<ARRAY_COUNT> offsets = {};
#pragma unroll
    for (int axis = 0; axis < MAX_RANK; ++axis) {
      if (axis && axis == int(rank)) break;
      if (axis) index = axes[axis].inner_extent.divide(index);
#pragma unroll
      for (int array = 0; array < ARRAY_COUNT; ++array) {
        offsets.values[array] += index * axes[axis].strides[array];
      }
    }
    return offsets;
  }
};

}  // namespace cuops
