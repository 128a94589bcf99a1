// The stable sort of a tile of values in shared memory.
//
// A network costs a third as much on 32-bit words as on 64-bit ones. So keys are normalized to the
// tile's range, and a word holds a slot number below as long a key prefix as fits. The few
// neighbours with equal prefixes are then insertion-sorted by their full keys. If there are too
// many, the tile is sorted again by each digit of the key, least significant first.
#pragma once
#include "block/bitonic_sort.cuh"
#include "block/bucket_sort.cuh"
#include "block/reduce.cuh"
#include "thread/key_order.cuh"

namespace cuops {

DEVICE u32 get_low_mask(int bit_count) { return (1u << bit_count) - 1; }  // for 0 to 31
DEVICE u32 get_clamped_low_mask(int bit_count) {
  return __funnelshift_lc(~0u, 0, max(bit_count, 0));
}
DEVICE int count_leading_zeros(u32 bits) { return __clz(bits); }
DEVICE int count_leading_zeros(u64 bits) { return __clzll(bits); }

// A tile holds `count` rows of `length` values, each padded to 2^log2_size slots.
struct PaddedRows {
  int log2_size, length, count;
  bool try_bucket_sort;  // whether the rows are long enough for it to beat the network

  static DEVICE PaddedRows make_single(int length) {
    const int log2_size = max(32 - __clz(length - 1), LOG2_THREAD_SLOTS);
    return {log2_size, length, 1, length > 1 << LOG2_WARP_SLOTS};
  }

  // How many low bits of a word hold its slot.
  DEVICE int get_slot_bits() const { return max(log2_size, LOG2_THREAD_SLOTS); }

  // Bit k says whether this thread's slot k is among the first `head_length` of a row.
  DEVICE u32 get_thread_mask(int head_length) const {
    const int first_slot = threadIdx.x * THREAD_SLOTS;
    u32 mask = get_clamped_low_mask(head_length - (first_slot & get_low_mask(log2_size)));
    for (int bits = log2_size; bits < LOG2_THREAD_SLOTS; ++bits) mask |= mask << (1 << bits);
    return mask & get_clamped_low_mask((count << log2_size) - first_slot);
  }

  // The input slot of a sorted `word`, given any `slot` of its row.
  DEVICE u32 get_source_slot(u32 word, u32 slot) const {
    const u32 mask = get_low_mask(get_slot_bits());
    return (word & mask) | (slot & ~mask);
  }
};

// A reducer for the range of some keys. Floats of both signs leave a wide gap around zero.
template <class T> struct KeyRange {
  using State = KeyRange;
  Key<T> min_key, max_key;
  Key<T> gap;  // no magnitude is in [1, gap]

  static DEVICE KeyRange make_state(T value) {
    const Key<T> key = to_sort_key(value);
    const Key<T> magnitude = Bits<T>(to_bits(value) & ~SIGN_BIT<T>);
    return {key, key, is_float<T> ? magnitude - 1 : 0};
  }

  static DEVICE KeyRange merge_states(KeyRange a, KeyRange b) {
    return {min(a.min_key, b.min_key), max(a.max_key, b.max_key), min(a.gap, b.gap)};
  }

  // Differences of the results, modulo the key's width, preserve the order of the keys.
  DEVICE Key<T> remove_gap(Key<T> key) const {
    if constexpr (!is_float<T>) return key;
    constexpr Key<T> MARGIN = ALL_BITS<T> >> 13;  // gives zero, a frequent value, its own prefix
    const Key<T> radius = min(max(gap, MARGIN), Key<T>(INFINITY_BITS<T>)) - MARGIN;
    return key - min(max(key, SIGN_BIT<T> - radius), SIGN_BIT<T> + radius);
  }
};

// The key of an 8- or 16-bit value, in the top 19 bits.
template <class T> DEVICE u32 to_narrow_key(T value) {
  if constexpr (is_half<T>) return to_sort_key(convert<f32>(value));
  else return to_sort_key(value) << 16;
}

// For rows that are sorted whole. A type for segmented rows has two methods:
//   get_segment_start(slot)             the first slot of the segment that contains `slot`
//   partition_prefixes(prefixes, rows)  maps each segment's prefixes to a range of its own
struct NoSegments {};

// The shared memory of the sort, and its steps.
template <class T, int THREADS> struct BlockSort {
  static constexpr int SLOTS = THREADS * THREAD_SLOTS;

  PaddedTile<T, THREADS> values;
  PaddedTile<u32, THREADS> words;
  u32 tie_masks[THREADS];  // bit k: the word in the thread's slot k has the next word's prefix

  // Leaves `values` unchanged and `words` in sorted order. Every thread must make the call, which
  // begins and ends with a barrier.
  template <class Segments = NoSegments>
  DEVICE void sort_rows(PaddedRows rows, bool descending, Segments segments = {}) {
    constexpr bool IS_SEGMENTED = !is_same<Segments, NoSegments>;
    constexpr bool KEY_FITS = sizeof(T) <= 2 && SLOTS <= 1 << 13 && !IS_SEGMENTED;
    const KeyOrder<T> order(descending);
    const u32 valid_mask = rows.get_thread_mask(rows.length);
    const int digit_bits = 32 - rows.get_slot_bits();
    u32 thread_words[THREAD_SLOTS];
    bool is_exact = true;  // whether the prefixes are whole keys
    __syncthreads();
    if (KEY_FITS && !rows.try_bucket_sort) {
      T items[THREAD_SLOTS];
      BlockedLayout<T>::load(items, values);
#pragma unroll
      for (int k = 0; k < THREAD_SLOTS; ++k) {
        thread_words[k] = to_narrow_key(items[k]) ^ (descending ? ~0u : 0);
      }
    } else {
      const int key_bits = normalize_keys(thread_words, valid_mask, descending);
      is_exact = key_bits + rows.get_slot_bits() <= 32 && !IS_SEGMENTED;
    }
    if constexpr (IS_SEGMENTED) segments.partition_prefixes(thread_words, rows);
    append_slots(thread_words, rows, valid_mask);
    bool is_bucketed = rows.try_bucket_sort && partition_buckets(thread_words, words,
                                                                 rows.log2_size, rows.length,
                                                                 valid_mask);

    // The first pass, by prefix, is nearly always the only one. Later passes sort by each digit of
    // the key and then by segment. They share one loop so that the network is inlined once.
    const int end_shift = 8 * sizeof(T) + (IS_SEGMENTED ? digit_bits : 0);
    Permutation permutation = {};
#pragma unroll 1
    for (int shift = 0;; shift += digit_bits) {
      sort_bitonic(thread_words, words, is_bucketed ? LOG2_THREAD_SLOTS : rows.log2_size,
                   !__any_sync(FULL_WARP_MASK, valid_mask));
      if (shift) compose_permutation(thread_words, permutation, rows);
      else if (is_bucketed) merge_boundary_buckets(thread_words, words, rows.log2_size, valid_mask);
      BlockedLayout<u32>::store(thread_words, words);
      __syncthreads();
      if (KEY_FITS) return;
      if (shift ? shift >= end_shift : is_exact || resolve_ties(thread_words, rows, order)) return;
      save_permutation(permutation);
      extract_digits(rows, shift, order, segments);
      BlockedLayout<u32>::load(thread_words, words);
      append_slots(thread_words, rows, valid_mask);
      is_bucketed = false;
    }
  }

  // For a single sorted row: calls `visit(rank, source_slot)` for the first `count` ranks, striped
  // across the block.
  template <class Visit> DEVICE void for_each_rank(PaddedRows rows, int count, Visit visit) {
    constexpr int BATCH = 4;
    const u32* word = &words[threadIdx.x];
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += BATCH * THREADS) {
      u32 slots[BATCH];
#pragma unroll
      for (u32& slot : slots) {
        slot = rows.get_source_slot(*word, 0);
        word += pad_index<u32>(THREADS);
      }
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (k * THREADS < count - first) visit(i64(first) + k * THREADS, slots[k]);
      }
    }
  }

 private:
  using Permutation = u32[THREAD_SLOTS / 2];  // the low halves of a thread's words

  static DEVICE u32 get_first_slot() { return threadIdx.x * THREAD_SLOTS; }

  DEVICE Key<T> load_key(u32 word, PaddedRows rows, KeyOrder<T> order) {
    return order.to_key(values[rows.get_source_slot(word, get_first_slot())]);
  }

  // Sets `prefixes` to the top 32 bits of each key's offset in the tile's range, left-aligned.
  // Returns the number of bits in that range.
  DEVICE int normalize_keys(u32 (&prefixes)[THREAD_SLOTS], u32 valid_mask, bool descending) {
    constexpr int KEY_BITS = 8 * sizeof(Key<T>);
    using Range = KeyRange<T>;
    T items[THREAD_SLOTS];
    BlockedLayout<T>::load(items, values);
    if (~valid_mask) {
      const T padding = values[0];  // does not widen the range
#pragma unroll
      for (int k = 0; k < THREAD_SLOTS; ++k) items[k] = valid_mask >> k & 1 ? items[k] : padding;
    }
    Key<T> keys[THREAD_SLOTS];
    Range range = Range::make_state(items[0]);
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; ++k) {
      const Range item_range = Range::make_state(items[k]);
      keys[k] = item_range.min_key;
      range = Range::merge_states(range, item_range);
    }
    range = reduce_block<Range, THREADS>(range);
    const Key<T> low = range.remove_gap(range.min_key);
    const Key<T> high = range.remove_gap(range.max_key);
    const int unused_bits = count_leading_zeros((high - low) | 1);
    const Key<T> scale = (descending ? ~Key<T>(0) : 1) << unused_bits;
    const Key<T> origin = (descending ? high : low) * scale;
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; ++k) {
      prefixes[k] = (range.remove_gap(keys[k]) * scale - origin) >> (KEY_BITS - 32);
    }
    return KEY_BITS - unused_bits;
  }

  // Replaces the low bits of each prefix by its slot. Empty slots get all ones, which sorts last.
  static DEVICE void append_slots(u32 (&prefixes)[THREAD_SLOTS], PaddedRows rows, u32 valid_mask) {
    const u32 mask = get_low_mask(rows.get_slot_bits());
    const u32 first_slot = get_first_slot() & mask;
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; ++k) prefixes[k] = (prefixes[k] & ~mask) + first_slot + k;
    if (~valid_mask) {
#pragma unroll
      for (int k = 0; k < THREAD_SLOTS; ++k) prefixes[k] = valid_mask >> k & 1 ? prefixes[k] : ~0u;
    }
  }

  // Each run of up to 32 words with one prefix is sorted by the thread in whose slots it starts.
  // Longer runs mostly have equal keys, and so are sorted already. Returns whether all runs are.
  DEVICE bool resolve_ties(const u32 (&thread_words)[THREAD_SLOTS], PaddedRows rows,
                           KeyOrder<T> order) {
    const u32 first_slot = get_first_slot();
    const u32 slot_mask = get_low_mask(rows.get_slot_bits());
    const u32 neighbour_word = words[(first_slot + THREAD_SLOTS) % SLOTS];
    u32 ties = 0;
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; ++k) {
      const u32 next_word = k + 1 < THREAD_SLOTS ? thread_words[k + 1] : neighbour_word;
      if ((thread_words[k] ^ next_word) <= slot_mask) ties |= 1u << k;
    }
    ties &= rows.get_thread_mask(rows.length - 1);
    tie_masks[threadIdx.x] = ties;
    if (!__syncthreads_or(ties)) return true;

    // The tile's last slot is never tied, so both neighbours may wrap around.
    const u32 previous_ties = tie_masks[(threadIdx.x - 1) % THREADS];
    const u32 next_ties = tie_masks[(threadIdx.x + 1) % THREADS];
    bool has_long_run = false;
    for (u32 heads = ties & ~__funnelshift_l(previous_ties, ties, 1); heads; heads &= heads - 1) {
      const int k = __ffs(heads) - 1;
      const int length = __ffs(~__funnelshift_r(ties, next_ties, k));
      if (length) sort_run(first_slot + k, length, rows, order);
      else has_long_run = true;
    }
    if (!__syncthreads_or(has_long_run)) return true;

    bool has_inversion = false;
    for (; ties; ties &= ties - 1) {
      const u32 slot = first_slot + __ffs(ties) - 1;
      has_inversion |= load_key(words[slot + 1], rows, order) < load_key(words[slot], rows, order);
    }
    return !__syncthreads_or(has_inversion);
  }

  // An insertion sort by full keys.
  DEVICE void sort_run(u32 start, int length, PaddedRows rows, KeyOrder<T> order) {
    u32 last_word = words[start];
    Key<T> last_key = load_key(last_word, rows, order);
#pragma unroll 1
    for (u32 slot = start + 1; slot < start + length; ++slot) {
      const u32 word = words[slot];
      const Key<T> key = load_key(word, rows, order);
      if (key >= last_key) {
        last_word = word;
        last_key = key;
        continue;
      }
      words[slot] = last_word;
      u32 target = slot - 1;
      for (; target > start && key < load_key(words[target - 1], rows, order); --target) {
        words[target] = words[target - 1];
      }
      words[target] = word;
    }
  }

  // Replaces this thread's words by the next pass's digits.
  template <class Segments>
  DEVICE void extract_digits(PaddedRows rows, int shift, KeyOrder<T> order, Segments segments) {
#pragma unroll 1
    for (u32 slot = get_first_slot(); slot < get_first_slot() + THREAD_SLOTS; ++slot) {
      u32 digit = 0;
      if (shift < 8 * sizeof(T)) {
        digit = load_key(words[slot], rows, order) >> shift;
      } else if constexpr (!is_same<Segments, NoSegments>) {
        digit = segments.get_segment_start(rows.get_source_slot(words[slot], slot));
      }
      words[slot] = digit << rows.get_slot_bits();
    }
  }

  DEVICE void save_permutation(Permutation& permutation) {
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; k += 2) {
      const auto pair = load_vector<2>(&words[get_first_slot()] + k);
      permutation[k / 2] = __byte_perm(pair[0], pair[1], 0x5410);
    }
  }

  // A later pass's words hold ranks in the `previous` permutation; this maps them to input slots.
  DEVICE void compose_permutation(u32 (&thread_words)[THREAD_SLOTS], const Permutation& previous,
                                  PaddedRows rows) {
#pragma unroll
    for (int k = 0; k < THREAD_SLOTS; k += 2) {
      const Vector<u32, 2> pair = {previous[k / 2], previous[k / 2] >> 16};
      store_vector(&words[get_first_slot()] + k, pair);
    }
    __syncthreads();
#pragma unroll
    for (u32& word : thread_words) word = words[rows.get_source_slot(word, get_first_slot())];
    __syncthreads();
  }
};

}  // namespace cuops
