// Sorts of a partly filled block: `count` words of any type, a few per thread in a blocked layout.
// BlockSort's network and bucket sort need 32 words of 32 bits per thread, and cost the same
// however few are valid. Every thread must make each call.
#pragma once
#include "block/histogram.cuh"
#include "warp/bitonic_sort.cuh"

namespace cuops {

// A bitonic sort. The unused words must sort last. They then never move, so warps that hold only
// those are idle, and the cost depends on `count` and not on the next power of two.
template <int THREADS, class Word, int ITEMS>
DEVICE void sort_partial_bitonic(Word (&words)[ITEMS], u32 count, Word* shared_words) {
  const auto is_warp_active = [=](u32 thread) {
    return thread / WARP_SIZE * WARP_SIZE * ITEMS < count;
  };
  const bool is_active = THREADS == WARP_SIZE || is_warp_active(threadIdx.x);
  if (is_active) {
    sort_thread(words);
    sort_warp(words, WARP_SIZE);
  }
#pragma unroll 1
  for (u32 run_threads = WARP_SIZE; run_threads < THREADS && is_warp_active(run_threads);
       run_threads *= 2) {
#pragma unroll 1
    for (u32 distance = run_threads; distance >= WARP_SIZE; distance /= 2) {
      const bool is_mirrored = distance == run_threads;
      const bool is_upper = threadIdx.x & distance;
      const u32 partner = threadIdx.x ^ (is_mirrored ? 2 * distance - 1 : distance);
      const bool is_paired = is_active && is_warp_active(partner);
      if (is_paired) {
#pragma unroll
        for (int k = 0; k < ITEMS; ++k) shared_words[k * THREADS + threadIdx.x] = words[k];
      }
      __syncthreads();
      if (is_paired) {
#pragma unroll
        for (int k = 0; k < ITEMS; ++k) {
          const Word other = shared_words[(is_mirrored ? ITEMS - 1 - k : k) * THREADS + partner];
          if ((other < words[k]) != is_upper) words[k] = other;
        }
      }
      __syncthreads();
    }
    if (is_active) merge_bitonic_warp(words, WARP_SIZE);
  }
}

template <int THREADS, class Word, int ITEMS, u32 BUCKETS_PER_THREAD>
struct alignas(16) PartialBucketSort {
  static constexpr u32 BUCKET_COUNT = BUCKETS_PER_THREAD * THREADS;
  static constexpr u32 MAX_BUCKET_SIZE = 32;  // above this, the network beats comparing all pairs
  Word sorted[THREADS * ITEMS];
  u32 starts[BUCKET_COUNT];

  // Partitions the words by `get_bucket`, which must be monotonic, and ranks each within its
  // bucket. Returns false if a bucket overflows.
  template <class GetBucket>
  DEVICE bool sort_words(const Word (&words)[ITEMS], u32 count, GetBucket get_bucket) {
    const i32 valid_count = count - threadIdx.x * ITEMS;
    u32* thread_starts = starts + threadIdx.x * BUCKETS_PER_THREAD;
    store_vector(thread_starts, Vector<u32, BUCKETS_PER_THREAD>{});
    __syncthreads();
    u32 ranks[ITEMS];
    bool has_overflow = false;
#pragma unroll
    for (int k = 0; k < ITEMS && k < valid_count; ++k) {
      ranks[k] = atomicAdd(&starts[get_bucket(words[k])], 1);
      has_overflow |= ranks[k] >= MAX_BUCKET_SIZE;
    }
    if (__syncthreads_or(has_overflow)) return false;

    u32 end;
    store_vector(thread_starts, scan_histogram<THREADS, BUCKETS_PER_THREAD>(starts, 0, end));
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS && k < valid_count; ++k) {
      sorted[starts[get_bucket(words[k])] + ranks[k]] = words[k];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS && k < valid_count; ++k) {
      const u32 bucket = get_bucket(words[k]);
      end = bucket + 1 < BUCKET_COUNT ? starts[bucket + 1] : count;
      ranks[k] = starts[bucket];
#pragma unroll 1
      for (u32 other = ranks[k]; other < end; ++other) {
        if (sorted[other] < words[k]) ++ranks[k];
      }
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS && k < valid_count; ++k) sorted[ranks[k]] = words[k];
    return true;
  }
};

}  // namespace cuops
