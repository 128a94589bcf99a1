// A bucket sort for a tile of evenly distributed 32-bit words. Unlike the bitonic network's, its
// cost per word does not grow with the row. A row has about one bucket per slot, each an equal
// range of words. Atomics group the words by bucket; then each thread sorts its own words and
// merges them with its neighbours'.
#pragma once
#include "block/padded_tile.cuh"
#include "block/scan.cuh"
#include "thread/sorting_network.cuh"

namespace cuops {

// The bucket counters are stored in the tile, while the words are in registers. They occupy its
// padding too, so that finding a word's bucket is one multiplication.
constexpr int THREAD_BUCKETS = THREAD_SLOTS + FULL_WIDTH<u32>;

// Calls `visit(k)` for each set bit k. A thread with only valid slots skips the test of each bit.
template <class Visit> DEVICE void for_each_valid_slot(u32 valid_mask, Visit visit) {
  if (!~valid_mask) {
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; ++k) visit(k);
  } else if (valid_mask) {
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; ++k) {
      if (valid_mask >> k & 1) visit(k);
    }
  }
}

// Replaces each bucket's count by its first slot. Returns false in every thread if any count
// reaches THREAD_SLOTS: `merge_boundary_buckets` requires that a bucket spans at most two threads.
// `padding_slots` is the number of empty slots before this thread's row.
template <int THREADS> DEVICE bool scan_bucket_counts(u32* thread_buckets, u32 padding_slots) {
  constexpr u32 OVERFLOW_COUNT = 1 << 16;  // more than a tile holds
  Vector<u32> counts[THREAD_BUCKETS / 4];  // as one vector, they would cause register spills
  u32 sum = 0;
  u32 count_bits = 0;  // the OR of the counts; below THREAD_SLOTS exactly if each count is
#pragma unroll
  for (int k = 0; k < THREAD_BUCKETS; ++k) {
    if (k % 4 == 0) counts[k / 4] = load_vector<4>(thread_buckets + k);
    sum += counts[k / 4][k % 4];
    count_bits |= counts[k / 4][k % 4];
  }
  const auto scan = scan_block_exclusive<THREADS>(count_bits < THREAD_SLOTS ? sum : OVERFLOW_COUNT);
  if (scan.total >= OVERFLOW_COUNT) return false;
  u32 next_slot = scan.prefix + padding_slots;
#pragma unroll
  for (int first = 0; first < THREAD_BUCKETS; first += 4) {
    Vector<u32> starts;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      starts[k] = next_slot;
      next_slot += counts[first / 4][k];
    }
    store_vector(thread_buckets + first, starts);
  }
  return true;
}

// A bitonic split with thread threadIdx.x + SIDE: compares this thread's sorted words with the
// neighbour's, reversed, and keeps the half that belongs on this side.
template <int SIDE, int THREADS>
DEVICE void split_with_neighbour(u32 (&words)[THREAD_SLOTS], PaddedTile<u32, THREADS>& tile) {
  const u32* neighbour_words = &tile[(int(threadIdx.x) + SIDE) * THREAD_SLOTS];
#pragma unroll
  for (int first = 0; first < THREAD_SLOTS; first += 4) {
    const auto others = load_vector<4>(neighbour_words + first);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      u32& word = words[THREAD_SLOTS - 1 - first - k];
      word = SIDE > 0 ? min(word, others[k]) : max(word, others[k]);
    }
  }
}

// Groups each row's words by bucket. If a bucket overflows, returns false with `words` unchanged.
// A row has 2^log2_size slots, at least 32. The first `length` are valid; the rest hold all ones.
// Bit k of `valid_mask` is set if `words[k]` is valid. Every thread must make the call.
template <int THREADS>
DEVICE bool partition_buckets(u32 (&words)[THREAD_SLOTS], PaddedTile<u32, THREADS>& tile,
                              int log2_size, int length, u32 valid_mask) {
  const u32 first_slot = threadIdx.x * THREAD_SLOTS;
  const u32 row = first_slot >> log2_size;
  u32* buckets = &tile[row << log2_size];
  const u32 bucket_count = pad_index<u32>(1 << log2_size);
  const auto increment_bucket = [&](int k) {
    return atomicAdd(buckets + __umulhi(words[k], bucket_count), 1);
  };
#pragma unroll
  for (int k = 0; k < THREAD_BUCKETS; k += 4) store_vector(&tile[first_slot] + k, Vector<u32>());
  __syncthreads();
  for_each_valid_slot(valid_mask, increment_bucket);  // the histogram
  __syncthreads();
  const u32 padding_slots = row * ((1 << log2_size) - length);
  if (!scan_bucket_counts<THREADS>(&tile[first_slot], padding_slots)) return false;
  __syncthreads();
  // Each counter holds its bucket's next free slot. An invalid word keeps its own slot.
  u32 slots[THREAD_SLOTS];
#pragma unroll
  for (int k = 0; k < THREAD_SLOTS; ++k) slots[k] = first_slot + k;
  for_each_valid_slot(valid_mask, [&](int k) { slots[k] = increment_bucket(k); });
  __syncthreads();
#pragma unroll
  for (int k = 0; k < THREAD_SLOTS; ++k) tile[slots[k]] = words[k];
  __syncthreads();
  BlockedLayout<u32>::load(words, tile);
  return true;
}

// Completes the sort of words that are grouped by bucket, and sorted within each thread.
template <int THREADS>
DEVICE void merge_boundary_buckets(u32 (&words)[THREAD_SLOTS], PaddedTile<u32, THREADS>& tile,
                                   int log2_size, u32 valid_mask) {
  const u32 first_slot = threadIdx.x * THREAD_SLOTS;
  const u32 row = first_slot >> log2_size;
  BlockedLayout<u32>::store(words, tile);
  __syncthreads();
  // A bucket crosses at most one thread boundary, so the two splits change different words. The
  // result descends, ascends, and descends to at least its first word: a rotated bitonic sequence.
  if (valid_mask) {
    if (first_slot != row << log2_size) split_with_neighbour<-1>(words, tile);
    if ((first_slot + THREAD_SLOTS) >> log2_size == row) split_with_neighbour<1>(words, tile);
    merge_bitonic_thread(words);
  }
  __syncthreads();
}

}  // namespace cuops
