// Warp shuffles for values of any type. All 32 lanes must make each call.
#pragma once
#include "thread/types.cuh"

namespace cuops {

constexpr int WARP_SIZE = 32;
constexpr u32 FULL_WARP_MASK = 0xFFFFFFFF;

// Blocks are one-dimensional.
DEVICE u32 get_lane_id() { return threadIdx.x % WARP_SIZE; }
DEVICE u32 get_warp_id() { return threadIdx.x / WARP_SIZE; }
DEVICE u32 get_lower_lanes_mask() { return (1u << get_lane_id()) - 1; }

template <class T, class Shuffle> DEVICE T shuffle_words(T value, Shuffle shuffle) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32& word : words) word = shuffle(word);
  memcpy(&value, words, sizeof(T));
  return value;
}

template <class T> DEVICE T shuffle_from(T value, int lane) {
  return shuffle_words(value, [=](u32 word) { return __shfl_sync(FULL_WARP_MASK, word, lane); });
}

template <class T> DEVICE T shuffle_xor(T value, int mask) {
  return shuffle_words(value,
                       [=](u32 word) { return __shfl_xor_sync(FULL_WARP_MASK, word, mask); });
}

template <class T> DEVICE T shuffle_up(T value, int delta) {
  return shuffle_words(value,
                       [=](u32 word) { return __shfl_up_sync(FULL_WARP_MASK, word, delta); });
}

template <class T> DEVICE T shuffle_down(T value, int delta) {
  return shuffle_words(value,
                       [=](u32 word) { return __shfl_down_sync(FULL_WARP_MASK, word, delta); });
}

}  // namespace cuops
