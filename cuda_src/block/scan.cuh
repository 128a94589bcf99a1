// The block prefix sum. Every thread must make each call. It ends with a barrier, so calls may
// follow one another or repeat in a loop.
#pragma once
#include "thread/types.cuh"
#include "warp/scan.cuh"

namespace cuops {

template <class T> struct ScanResult {
  T prefix;  // the sum over the threads of lower rank
  T total;
};

template <int THREADS, class T> DEVICE ScanResult<T> scan_block_exclusive(T value) {
  constexpr int WARP_COUNT = THREADS / WARP_SIZE;
  const T lane_inclusive = scan_warp_inclusive(value);
  if constexpr (WARP_COUNT == 1) {
    return {lane_inclusive - value, shuffle_from(lane_inclusive, WARP_SIZE - 1)};
  } else {
    __shared__ T warp_totals[WARP_COUNT];
    if (get_lane_id() == WARP_SIZE - 1) warp_totals[get_warp_id()] = lane_inclusive;
    __syncthreads();
    const T warp_total = get_lane_id() < WARP_COUNT ? warp_totals[get_lane_id()] : T(0);
    const T warp_inclusive = scan_warp_inclusive(warp_total);
    __syncthreads();
    return {shuffle_from(warp_inclusive - warp_total, get_warp_id()) + lane_inclusive - value,
            shuffle_from(warp_inclusive, WARP_COUNT - 1)};
  }
}

}  // namespace cuops
