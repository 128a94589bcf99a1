// The block reduction. Every thread must make each call. It ends with a barrier, so calls may
// follow one another or repeat in a loop.
#pragma once
#include "thread/types.cuh"
#include "warp/reduce.cuh"

namespace cuops {

// Every thread gets the result. THREADS is a power of two.
template <class Reducer, int THREADS>
DEVICE typename Reducer::State reduce_block(typename Reducer::State state) {
  constexpr int WARP_COUNT = THREADS / WARP_SIZE;
  state = reduce_warp<Reducer>(state);
  if constexpr (WARP_COUNT > 1) {
    __shared__ typename Reducer::State warp_states[WARP_COUNT];
    const u32 lane = get_lane_id();
    if (lane == 0) warp_states[get_warp_id()] = state;
    __syncthreads();
    if constexpr (has_redux<Reducer>) {
      state = reduce_warp<Reducer>(lane < WARP_COUNT ? warp_states[lane] : Reducer::get_identity());
    } else {
      state = reduce_warp<Reducer>(warp_states[lane % WARP_COUNT], WARP_COUNT);
    }
    __syncthreads();
  }
  return state;
}

}  // namespace cuops
