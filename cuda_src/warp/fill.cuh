// A warp-cooperative fill, for ranges whose lengths differ widely between lanes.
#pragma once
#include "warp/shuffle.cuh"

namespace cuops {

// Sets each lane's `count` elements at `output` to its `value`. All 32 lanes must make the call.
template <class T> DEVICE void fill_ranges(T* output, u32 count, T value) {
  for (u32 lanes = __ballot_sync(FULL_WARP_MASK, count); lanes; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    T* lane_output = shuffle_from(output, lane);
    const u32 lane_count = shuffle_from(count, lane);
    const T lane_value = shuffle_from(value, lane);
    for (u32 k = get_lane_id(); k < lane_count; k += WARP_SIZE) lane_output[k] = lane_value;
  }
}

}  // namespace cuops
