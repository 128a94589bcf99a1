// A bitonic network over a tile of 32-bit words, 32 per thread. Every comparison is between two
// registers of one thread, at one instruction per word. Between stages, the words are transposed
// through shared memory into the layout that gives each thread its next pairs.
#pragma once
#include "block/padded_tile.cuh"
#include "thread/sorting_network.cuh"
#include "warp/shuffle.cuh"

namespace cuops {

constexpr int LOG2_WARP_SLOTS = 10;

// The stages of a merge to 2^log2_run words whose distance is at least MIN_DISTANCE slots. Each
// stage count has its own code, because branching between stages would cost register moves.
template <int LANES, int WIDTH, int MIN_DISTANCE, int MAX_DISTANCE = MIN_DISTANCE, int THREADS>
DEVICE void merge_and_store(u32 (&words)[THREAD_SLOTS], PaddedTile<u32, THREADS>& tile,
                            int log2_run) {
  if constexpr (2 * MAX_DISTANCE < LANES * THREAD_SLOTS) {
    if (2 * MAX_DISTANCE < 1 << log2_run) {
      return merge_and_store<LANES, WIDTH, MIN_DISTANCE, 2 * MAX_DISTANCE>(words, tile, log2_run);
    }
  }
#pragma unroll
  for (int distance = MAX_DISTANCE; distance >= MIN_DISTANCE; distance /= 2) {
    compare_at_distance(words, distance / LANES);
  }
  StripedLayout<LANES, WIDTH>::store(words, tile);
}

template <int LANES, int WIDTH, int MIN_DISTANCE, int THREADS>
DEVICE void merge_striped(PaddedTile<u32, THREADS>& tile, int log2_run) {
  u32 words[THREAD_SLOTS];
  StripedLayout<LANES, WIDTH>::load(words, tile);
  merge_and_store<LANES, WIDTH, MIN_DISTANCE>(words, tile, log2_run);
}

// Sorts each aligned range of 2^log2_size words, held in BlockedLayout. A warp whose words are all
// equal may set `is_idle`. On entry and on return, no thread uses another's slots of `tile`.
template <int THREADS>
DEVICE void sort_bitonic(u32 (&words)[THREAD_SLOTS], PaddedTile<u32, THREADS>& tile, int log2_size,
                         bool is_idle) {
  // Every second run must be descending, so its words are complemented while it is sorted.
  u32 mask = 0;
  const auto set_direction = [&](int log2_run) {
    const u32 next_mask =
        log2_run < log2_size ? -(threadIdx.x >> (log2_run - LOG2_THREAD_SLOTS) & 1) : 0;
    const u32 change = mask ^ next_mask;
    // Equivalent to XOR, but it runs on the multiplier, which the comparisons do not use.
#pragma unroll
    for (u32& word : words) word = word * (change | 1) + change;
    mask = next_mask;
  };
  if (!is_idle) {
    if (log2_size > LOG2_THREAD_SLOTS) set_direction(LOG2_THREAD_SLOTS);
    sort_thread(words, 1 << log2_size);
  }
#pragma unroll 1
  for (int log2_run = (is_idle ? LOG2_WARP_SLOTS : LOG2_THREAD_SLOTS) + 1; log2_run <= log2_size;
       ++log2_run) {
    set_direction(log2_run);
    BlockedLayout<u32>::store(words, tile);
    if (log2_run > LOG2_WARP_SLOTS) {
      __syncthreads();
      merge_striped<THREADS, THREADS <= 256 ? 4 : 2, 1 << LOG2_WARP_SLOTS>(tile, log2_run);
      __syncthreads();
    }
    __syncwarp();
    merge_striped<WARP_SIZE, 1, THREAD_SLOTS>(tile, log2_run);
    __syncwarp();
    BlockedLayout<u32>::load(words, tile);
    merge_bitonic_thread(words);
  }
}

}  // namespace cuops
