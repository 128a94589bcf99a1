// The total order of every comparison: values map to unsigned keys, on which -0 equals +0,
// all NaNs are equal, all nonzero bool bytes are equal and subnormals stay distinct.
#pragma once
#include "thread/arithmetic.cuh"
#include "thread/types.cuh"

namespace cuops {

// A key fills the low 8 * sizeof(T) bits of its register; the rest are zero.
template <class T> using Key = If<sizeof(T) == 8, u64, u32>;

template <class T> DEVICE bool is_nan(T value) {
  if constexpr (is_float<T>) return Bits<T>(to_bits(value) & ~SIGN_BIT<T>) > INFINITY_BITS<T>;
  else return false;
}

// Ascending, with NaN last. XOR with ALL_BITS<T> gives the descending key.
template <class T> DEVICE Key<T> to_sort_key(T value) {
  if constexpr (is_same<T, f32>) {
    // Adding +0 turns -0 into +0 and any NaN into 0x7FFFFFFF, the GPU's only float32 NaN result.
    const u32 bits = to_bits(add(value, 0.0f));
    return bits ^ (u32(i32(bits) >> 31) | SIGN_BIT<T>);
  } else if constexpr (is_float<T>) {
    const Key<T> bits = to_bits(value);
    if (is_nan(value)) return ALL_BITS<T>;
    return bits > SIGN_BIT<T> ? bits ^ ALL_BITS<T> : bits | SIGN_BIT<T>;
  } else if constexpr (is_same<T, bool>) {
    return convert<u32>(value);
  } else {
    return Key<T>(to_bits(value)) ^ (is_signed_integer<T> ? SIGN_BIT<T> : 0);
  }
}

// The value of a sort key. Zero decodes to +0, and NaN to one positive NaN.
template <class T> DEVICE T from_sort_key(Key<T> key) {
  if constexpr (is_float<T>) return from_bits<T>(key & SIGN_BIT<T> ? key ^ SIGN_BIT<T> : ~key);
  else if constexpr (is_same<T, bool>) return key != 0;
  else return from_bits<T>(key ^ (is_signed_integer<T> ? SIGN_BIT<T> : 0));
}

// Whether other bit patterns share this sort key, so that only the input has the exact value.
template <class T> DEVICE bool is_canonicalized_key(Key<T> key) {
  return is_float<T> && (key == SIGN_BIT<T> || key == ALL_BITS<T>);
}

// The maximum (or minimum) has the largest key. NaN has the largest key in both directions.
template <bool LARGEST, class T> DEVICE Key<T> to_extremum_key(T value) {
  if constexpr (LARGEST) return to_sort_key(value);
  else if constexpr (is_float<T>) return to_sort_key(from_bits<T>(to_bits(value) ^ SIGN_BIT<T>));
  else return to_sort_key(value) ^ ALL_BITS<T>;
}

template <bool LARGEST, class T> DEVICE T from_extremum_key(Key<T> key) {
  if constexpr (LARGEST) {
    return from_sort_key<T>(key);
  } else if constexpr (is_float<T>) {
    const Bits<T> negated = to_bits(from_sort_key<T>(key));
    return from_bits<T>(negated ? negated ^ SIGN_BIT<T> : 0);  // zero stays +0
  } else {
    return from_sort_key<T>(key ^ ALL_BITS<T>);
  }
}

// Equality of sort keys, by which gradients count ties.
template <class T> DEVICE bool is_tied(T a, T b) { return to_sort_key(a) == to_sort_key(b); }

}  // namespace cuops
