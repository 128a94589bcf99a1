// Keys for selection. The k smallest keys of a KeyOrder are selected, and NaN is the largest value.
#pragma once
#include "thread/key_order.cuh"
#include "thread/packed_min_max.cuh"
#include "thread/sorting_network.cuh"

namespace cuops::topk {

template <class T> constexpr Key<T> MAX_KEY = ALL_BITS<Key<T>>;

// The extremum of 16 bytes of floats, in sort order: only the maximum propagates NaN. Needs sm_80.
template <class T, bool LARGEST> DEVICE T reduce_floats(Vector<u32> words) {
  const auto combine = [](u32 a, u32 b) { return select_packed<T, LARGEST, LARGEST>(a, b); };
  u32 extremum = combine(combine(words[0], words[1]), combine(words[2], words[3]));
  if constexpr (sizeof(T) == 2) extremum = combine(extremum, extremum >> 16);
  return from_bits<T>(extremum);
}

template <class T> DEVICE Key<T> find_min_key(KeyOrder<T> order, T item) {
  return order.to_key(item);
}

// The smallest key of 16 bytes of items. Narrow types avoid computing a key for each item.
template <class T> DEVICE Key<T> find_min_key(KeyOrder<T> order, Vector<u32> words) {
  if constexpr (is_float<T> && sizeof(T) < 8 && __CUDA_ARCH__ >= 800) {
    return order.to_key(order.mask ? reduce_floats<T, true>(words)
                                   : reduce_floats<T, false>(words));
  } else if constexpr (!is_float<T> && sizeof(T) < 4) {
    if constexpr (is_same<T, bool>) {  // every nonzero byte becomes 1
#pragma unroll
      for (u32& word : words.items) {
        word = (word | ((word | 0x80808080) - 0x01010101)) >> 7 & 0x01010101;
      }
    }
    // Each item is shifted to the top of its word, where it decides a 32-bit comparison.
    constexpr int BITS = 8 * sizeof(T);
    const u32 packed_mask = order.to_key(T(0)) * (ALL_BITS<u32> / ALL_BITS<T>);
    u32 min_word = ALL_BITS<u32>;
#pragma unroll
    for (int k = 0; k < FULL_WIDTH<T>; ++k) {
      min_word = select_min(min_word, (words[k % 4] ^ packed_mask) << (k / 4 * BITS));
    }
    return min_word >> (32 - BITS);
  } else {
    const auto items = bit_cast<Vector<T>>(words);
    Key<T> min_key = order.to_key(items[0]);
#pragma unroll
    for (int k = 1; k < FULL_WIDTH<T>; ++k) min_key = select_min(min_key, order.to_key(items[k]));
    return min_key;
  }
}

// A pair format packs a key and a tie-breaking index into a Word for the sorting networks, where
// `get_sentinel()` sorts last. In this one, they fit in 32 bits together.
struct NarrowPair {
  using Word = u32;
  int index_bits;
  DEVICE Word pack(u32 key, u32 index) const { return (key << index_bits) + index; }
  DEVICE u32 get_key(Word word) const { return word >> index_bits; }
  DEVICE u32 get_index(Word word) const { return word & ((1u << index_bits) - 1); }
  static DEVICE Word get_sentinel() { return ALL_BITS<u32>; }
};

template <class K> struct WidePair {
  using Word = u64;
  static DEVICE Word pack(u32 key, u32 index) { return u64(key) << 32 | index; }
  static DEVICE u32 get_key(Word word) { return word >> 32; }
  static DEVICE u32 get_index(Word word) { return word; }
  static DEVICE Word get_sentinel() { return ALL_BITS<u64>; }
};

template <> struct WidePair<u64> {
  struct Word {
    u32 high, low, index;
    DEVICE bool operator<(Word other) const {
      const u64 tail = u64(low) << 32 | index;
      const u64 other_tail = u64(other.low) << 32 | other.index;
      return (high < other.high) | ((high == other.high) & (tail < other_tail));
    }
  };
  static DEVICE Word pack(u64 key, u32 index) { return {u32(key >> 32), u32(key), index}; }
  static DEVICE u64 get_key(Word word) { return u64(word.high) << 32 | word.low; }
  static DEVICE u32 get_index(Word word) { return word.index; }
  static DEVICE Word get_sentinel() { return pack(ALL_BITS<u64>, ALL_BITS<u32>); }
};

}  // namespace cuops::topk
