// An elementwise pass over the targets of a scatter, in C order and a warp-striped arrangement.
#pragma once
#include "warp/shuffle.cuh"

namespace cuops::scatter {

constexpr int TARGETS_PER_THREAD = 4;

// Calls `store(target, load(target))` for each target below `target_count`.
template <class Load, class Store>
DEVICE void map_targets(u64 target_count, Load load, Store store) {
  const u64 warp = u64(blockIdx.x) * (blockDim.x / WARP_SIZE) + get_warp_id();
  const u64 first = warp * (WARP_SIZE * TARGETS_PER_THREAD) + get_lane_id();
  if (first + WARP_SIZE * (TARGETS_PER_THREAD - 1) >= target_count) {
#pragma unroll 1
    for (u64 target = first; target < target_count; target += WARP_SIZE) {
      store(target, load(target));
    }
    return;
  }
  // Stores may alias loads, so the compiler would not issue all loads first by itself.
  decltype(load(0)) inputs[TARGETS_PER_THREAD];
#pragma unroll
  for (int j = 0; j < TARGETS_PER_THREAD; ++j) inputs[j] = load(first + j * WARP_SIZE);
#pragma unroll
  for (int j = 0; j < TARGETS_PER_THREAD; ++j) store(first + j * WARP_SIZE, inputs[j]);
}

}  // namespace cuops::scatter
