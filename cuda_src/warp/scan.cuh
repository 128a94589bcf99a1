// The warp prefix sum. All 32 lanes must make each call.
#pragma once
#include "thread/types.cuh"
#include "warp/shuffle.cuh"

namespace cuops {

template <class T> DEVICE T scan_warp_inclusive(T value) {
#pragma unroll
  for (int delta = 1; delta < WARP_SIZE; delta *= 2) {
    const T lower_sum = shuffle_up(value, delta);
    if (get_lane_id() >= delta) value += lower_sum;
  }
  return value;
}

}  // namespace cuops
