// The warp reduction. All 32 lanes must make each call.
#pragma once
#include "thread/reducers.cuh"
#include "thread/types.cuh"
#include "warp/shuffle.cuh"

namespace cuops {

template <class Reducer> constexpr bool is_32_bit_arg_reduce = false;
template <class T, bool LARGEST>
constexpr bool is_32_bit_arg_reduce<ArgReduce<T, LARGEST, u32>> = sizeof(T) <= 4;

// Whether the redux.sync instruction can reduce a full warp for this reducer.
template <class Reducer>
constexpr bool has_redux =
    __CUDA_ARCH__ >= 800 && (is_same<Reducer, SumOp<u32>> || is_same<Reducer, MinOp<u32>> ||
                             is_same<Reducer, MaxOp<u32>> || is_32_bit_arg_reduce<Reducer>);

// Reduces each aligned group of `lane_count` lanes, a power of two, or the warp if that is
// smaller. Every lane of a group gets the result.
template <class Reducer>
DEVICE typename Reducer::State reduce_warp(typename Reducer::State state,
                                           u32 lane_count = WARP_SIZE) {
#if __CUDA_ARCH__ >= 800
  if constexpr (has_redux<Reducer>) {
    if (lane_count >= WARP_SIZE) {
      if constexpr (is_same<Reducer, SumOp<u32>>) {
        return __reduce_add_sync(FULL_WARP_MASK, state);
      } else if constexpr (is_same<Reducer, MinOp<u32>>) {
        return __reduce_min_sync(FULL_WARP_MASK, state);
      } else if constexpr (is_same<Reducer, MaxOp<u32>>) {
        return __reduce_max_sync(FULL_WARP_MASK, state);
      } else {
        const u32 key = __reduce_max_sync(FULL_WARP_MASK, state.key);
        return {key, __reduce_min_sync(FULL_WARP_MASK, state.key == key ? state.index : ~0u)};
      }
    }
  }
#endif
#pragma unroll
  for (int mask = 1; mask < WARP_SIZE; mask *= 2) {
    if (mask >= lane_count) break;
    state = Reducer::merge_states(state, shuffle_xor(state, mask));
  }
  return state;
}

}  // namespace cuops
