// Minimum and maximum in the fewest instructions that the architecture allows.
#pragma once
#include "thread/sort_keys.cuh"
#include "thread/types.cuh"
#include "thread/vector.cuh"

namespace cuops {

// One min or max instruction on a float32, or on two 16-bit elements. It keeps subnormals. Without
// PROPAGATES_NAN, a NaN operand is ignored. Floats need sm_80, and integers sm_90.
template <class T, bool LARGEST, bool PROPAGATES_NAN> DEVICE u32 select_packed(u32 a, u32 b) {
#define SELECT_AS(TYPE)                                                     \
  if constexpr (LARGEST) asm("max" TYPE " %0, %0, %1;" : "+r"(a) : "r"(b)); \
  else asm("min" TYPE " %0, %0, %1;" : "+r"(a) : "r"(b))
#define SELECT_FLOAT_AS(TYPE)                              \
  if constexpr (PROPAGATES_NAN) { SELECT_AS(".NaN" TYPE); } \
  else { SELECT_AS(TYPE); }
  if constexpr (is_same<T, f32>) { SELECT_FLOAT_AS(".f32"); }
  else if constexpr (is_same<T, f16>) { SELECT_FLOAT_AS(".f16x2"); }
  else if constexpr (is_same<T, bf16>) { SELECT_FLOAT_AS(".bf16x2"); }
  else if constexpr (is_signed_integer<T>) { SELECT_AS(".s16x2"); }
  else { SELECT_AS(".u16x2"); }
  return a;
#undef SELECT_FLOAT_AS
#undef SELECT_AS
}

// NaN-propagating min or max on a Word, which is one register. A Word holds two narrow elements
// where packed instructions exist, a float's bits where its instructions are fast and propagate
// NaN, and otherwise an integer key.
template <class T, bool LARGEST> struct PackedMinMax {
  static constexpr bool IS_PACKED = sizeof(T) <= 2 && __CUDA_ARCH__ >= (is_half<T> ? 800 : 900);
  // Only data-centre GPUs, whose minor version is 0, compare doubles at full rate.
  static constexpr bool HAS_FAST_DOUBLES = __CUDA_ARCH__ % 100 == 0 && __CUDA_ARCH__ <= 1000;
  static constexpr bool USES_KEYS = !IS_PACKED && !(is_same<T, f32> && __CUDA_ARCH__ >= 800) &&
                                    !(is_same<T, f64> && HAS_FAST_DOUBLES);
  static constexpr bool HOLDS_NAN = is_float<T> && !USES_KEYS;
  static constexpr int ELEMENTS_PER_WORD = IS_PACKED ? 2 : 1;
  template <int N>
  static constexpr int WORD_COUNT = (N + ELEMENTS_PER_WORD - 1) / ELEMENTS_PER_WORD;
  using Word = Key<T>;

  // An 8-bit element occupies the high byte of its 16 bits, and a bool is clamped to 0 or 1.
  template <int N> static DEVICE Word get_word(Vector<T, N> items, int word_index) {
    if constexpr (USES_KEYS) {
      return to_extremum_key<LARGEST>(items[word_index]);
    } else {
      Word words[(sizeof(items) + sizeof(Word) - 1) / sizeof(Word)] = {};
      memcpy(words, &items, sizeof(items));
      if constexpr (sizeof(T) > 1) {
        return words[word_index];
      } else {
        const u32 pair = __byte_perm(words[word_index / 2], 0, word_index % 2 ? 0x3424 : 0x1404);
        return is_same<T, bool> ? select_packed<u16, false, false>(pair, 0x01000100) : pair;
      }
    }
  }

  static DEVICE T get_element(Word word, int element_index) {
    if constexpr (USES_KEYS) return from_extremum_key<LARGEST, T>(word);
    else return from_bits<T>(word >> (16 * element_index + (sizeof(T) == 1 ? 8 : 0)));
  }

  static DEVICE Key<T> get_key(Word word, int element_index = 0) {
    if constexpr (USES_KEYS) return word;
    else return to_extremum_key<LARGEST>(get_element(word, element_index));
  }

  static DEVICE Word get_identity() {
    if constexpr (USES_KEYS) {
      return 0;
    } else {
      constexpr Word lowest = is_signed_integer<T> ? SIGN_BIT<T> : 0;
      constexpr Word bits = is_float<T> ? INFINITY_BITS<T> | (LARGEST ? SIGN_BIT<T> : 0)
                                        : lowest ^ (LARGEST ? 0 : ALL_BITS<T>);
      return bits * (sizeof(T) == 1 ? 0x01000100 : sizeof(T) == 2 ? 0x00010001 : 1);
    }
  }

  // The elementwise extremum of two words.
  static DEVICE Word combine_words(Word a, Word b) {
    if constexpr (USES_KEYS) {
      return a > b ? a : b;
    } else if constexpr (is_same<T, f64>) {
      return is_new_extremum(get_element(b, 0), get_element(a, 0)) ? b : a;
    } else {
      return select_packed<T, LARGEST, true>(a, b);
    }
  }

  // The extremum of a word's elements, in each of them.
  static DEVICE Word combine_elements(Word word) {
    if constexpr (IS_PACKED) return combine_words(word, __byte_perm(word, 0, 0x1032));
    else return word;
  }

  // Elementwise `a == b ? if_equal : otherwise`. Unless USES_KEYS, NaN equals nothing.
  template <class Value>
  static DEVICE Value select_if_equal(Word a, Word b, Value if_equal, Value otherwise) {
    if constexpr (USES_KEYS) {
      return a == b ? if_equal : otherwise;
    } else if constexpr (is_same<T, f64>) {
      return get_element(a, 0) == get_element(b, 0) ? if_equal : otherwise;
    } else if constexpr (!IS_PACKED) {
      asm("{ .reg .pred p; setp.eq.f32 p, %1, %2; selp.b32 %0, %3, %0, p; }"
          : "+r"(otherwise) : "r"(a), "r"(b), "r"(if_equal));
      return otherwise;
    } else {
      // Not an inline lop3: CUDA 13.0's ptxas crashes on one that takes a packed comparison.
      return if_equal ^ ((if_equal ^ otherwise) & get_inequality_mask(a, b));
    }
  }

  // Like select_if_equal for an `extremum` that includes `word`, so that any NaN is a tie.
  template <class Value>
  static DEVICE Value select_if_tied(Word word, Word extremum, Value if_tied, Value otherwise) {
    if constexpr (HOLDS_NAN) otherwise = select_if_equal(word, word, otherwise, if_tied);
    return select_if_equal(word, extremum, if_tied, otherwise);
  }

  // Packed counts hold one integer per element, below 65,536 if IS_PACKED.
  template <class Value> static DEVICE Value pack_count(Value count) {
    return IS_PACKED ? count * 0x10001 : count;
  }
  template <class Value> static DEVICE Value unpack_count(Value packed_counts, int element_index) {
    return IS_PACKED ? packed_counts >> 16 * element_index & 0xFFFF : packed_counts;
  }

 private:
  static DEVICE bool is_new_extremum(f64 candidate, f64 current) {
    return (LARGEST ? candidate > current : candidate < current) | (candidate != candidate);
  }

  static DEVICE u32 get_inequality_mask(u32 a, u32 b) {
    if constexpr (!is_float<T>) {
      return PackedMinMax<u16, false>::combine_words(a ^ b, 0x10001) * 0xFFFF;
    } else if constexpr (is_same<T, f16>) {
      asm("set.neu.u32.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else if constexpr (__CUDA_ARCH__ >= 900) {
      asm("set.neu.u32.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      using Single = PackedMinMax<f32, LARGEST>;
      const u32 low = Single::select_if_equal(a << 16, b << 16, 0u, 0xFFFFu);
      a = Single::select_if_equal(a & 0xFFFF0000, b & 0xFFFF0000, low, low | 0xFFFF0000);
    }
    return a;
  }
};

}  // namespace cuops
