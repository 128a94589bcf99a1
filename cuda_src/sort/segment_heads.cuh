// The segment boundaries near a block's tile, read from a bitmap with one head flag per element.
#pragma once
#include "block/stable_sort.cuh"

namespace cuops::sort {

template <int THREADS> struct SegmentHeads {
  static constexpr int WORD_COUNT = 2 * THREADS;  // two tiles
  static constexpr int SIZE = 32 * WORD_COUNT;

  u32 words[WORD_COUNT];
  u32 nonzero_words[WORD_COUNT / 32];  // one bit per word

  // Every thread must make the call, which ends with a barrier.
  DEVICE void load_bitmap(const u32* bitmap) {
#pragma unroll
    for (int first = 0; first < WORD_COUNT; first += THREADS) {
      const u32 index = first + threadIdx.x;
      const u32 word = bitmap[index];
      words[index] = word;
      const u32 ballot = __ballot_sync(FULL_WARP_MASK, word);
      if (get_lane_id() == 0) nonzero_words[index / 32] = ballot;
    }
    __syncthreads();
  }

  // The first head at or after `bit`, or SIZE.
  DEVICE int find_next_head(int bit) const {
    int word = bit / 32;
    int group = word / 32;
    if (const u32 rest = words[word] >> bit % 32) return bit + __ffs(rest) - 1;
    u32 later_words = nonzero_words[group] & (~1u << word % 32);
    while (!later_words) {
      if (++group == WORD_COUNT / 32) return SIZE;
      later_words = nonzero_words[group];
    }
    word = 32 * group + __ffs(later_words) - 1;
    return 32 * word + __ffs(words[word]) - 1;
  }

  // The last head at or before `bit`. There must be one.
  DEVICE int find_previous_head(int bit) const {
    int word = bit / 32;
    int group = word / 32;
    if (const u32 rest = words[word] << (31 - bit % 32)) return bit - __clz(rest);
    u32 earlier_words = nonzero_words[group] & get_low_mask(word % 32);
    while (!earlier_words) earlier_words = nonzero_words[--group];
    word = 32 * group + 31 - __clz(earlier_words);
    return 32 * word + 31 - __clz(words[word]);
  }

  // Calls `visit(begin, end)` on batches of whole segments that fit in a tile, until it has covered
  // those that begin below `limit`. Only the last of them can exceed a tile, and is then skipped.
  template <class Visit> DEVICE void for_each_batch(int limit, Visit visit) const {
    const int last_end = find_next_head(limit);
#pragma unroll 1
    for (int begin = find_next_head(0); begin < limit;) {
      const int end = find_previous_head(min(last_end, begin + SIZE / 2));
      if (end == begin) return;
      visit(begin, end);
      begin = end;
    }
  }
};

// The Segments argument of BlockSort::sort_rows. Slot 0 is bit `begin` of `heads`.
template <int THREADS> struct SegmentBatch {
  const SegmentHeads<THREADS>& heads;
  int begin;

  DEVICE u32 get_segment_start(u32 slot) const {
    return heads.find_previous_head(begin + slot) - begin;
  }

  // Divides the 2^32 prefixes among the segments by length, so that ties are equally rare in each.
  DEVICE void partition_prefixes(u32 (&prefixes)[THREAD_SLOTS], PaddedRows rows) const {
    const int first_slot = threadIdx.x * THREAD_SLOTS;
    const int bit = begin + first_slot;
    if (first_slot >= rows.length) return;
    const u32 head_flags = __funnelshift_r(heads.words[bit / 32], heads.words[bit / 32 + 1], bit);
    const u32 prefixes_per_slot = 1u << (32 - rows.log2_size);
    const u32 base = first_slot * prefixes_per_slot;
    const int end_slot = min(heads.find_next_head(bit + THREAD_SLOTS) - begin, rows.length);
    u32 max_prefixes[THREAD_SLOTS];
    u32 max_prefix = end_slot * prefixes_per_slot - 1;
#pragma unroll
    for (int k = THREAD_SLOTS - 1; k >= 0; --k) {
      max_prefixes[k] = max_prefix;
      if (head_flags >> k & 1) max_prefix = base + k * prefixes_per_slot - 1;
    }
    u32 min_prefix = get_segment_start(first_slot) * prefixes_per_slot;
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; ++k) {
      if (head_flags >> k & 1) min_prefix = base + k * prefixes_per_slot;
      prefixes[k] = min_prefix + __umulhi(prefixes[k], max_prefixes[k] - min_prefix);
    }
  }
};

}  // namespace cuops::sort
