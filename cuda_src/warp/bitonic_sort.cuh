// Ascending bitonic networks over words in registers. Each aligned group of `lane_count` lanes, a
// power of two, sorts its own words in a blocked layout. All 32 lanes must make each call.
#pragma once
#include "thread/sorting_network.cuh"
#include "warp/shuffle.cuh"

namespace cuops {

// One stage with the lane at `distance`. If MIRRORED, the partner is instead the opposite lane in
// a group of 2 * distance, and its words are reversed.
template <bool MIRRORED, class Word, int ITEMS>
DEVICE void compare_across_lanes(Word (&words)[ITEMS], int distance) {
  const int mask = MIRRORED ? 2 * distance - 1 : distance;
  Word partner_words[ITEMS];
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    partner_words[k] = shuffle_xor(words[MIRRORED ? ITEMS - 1 - k : k], mask);
  }
  const bool is_upper = threadIdx.x & distance;
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    if ((partner_words[k] < words[k]) != is_upper) words[k] = partner_words[k];
  }
}

// Sorts a group whose words form a bitonic sequence.
template <class Word, int ITEMS>
DEVICE void merge_bitonic_warp(Word (&words)[ITEMS], int lane_count) {
#pragma unroll
  for (int distance = lane_count / 2; distance > 0; distance /= 2) {
    compare_across_lanes<false>(words, distance);
  }
  merge_bitonic_thread(words);
}

// Sorts a group in which each lane's words are already sorted.
template <class Word, int ITEMS> DEVICE void sort_warp(Word (&words)[ITEMS], int lane_count) {
#pragma unroll
  for (int run_lanes = 1; run_lanes < lane_count; run_lanes *= 2) {
    compare_across_lanes<true>(words, run_lanes);
    merge_bitonic_warp(words, run_lanes);
  }
}

}  // namespace cuops
