// Finds the digits (bytes) in which keys differ, so that the radix sort can skip the others.
#pragma once
#include "thread/sort_keys.cuh"

namespace cuops::sort {

DEVICE u32 get_digit(u32 key, u32 digit_index) { return __byte_perm(key, 0, 0x4440 + digit_index); }
DEVICE u32 get_digit(u64 key, u32 digit_index) {
  return __byte_perm(key, key >> 32, digit_index) & 0xFF;
}

// A reducer for the bits in which keys differ from any one of them.
template <class T> struct VaryingBits {
  using State = Key<T>;
  static DEVICE State merge_states(State a, State b) { return a | b; }

  // Sign extension does not count, so small integers of both signs have few varying bits.
  static DEVICE State compare_keys(Key<T> a, Key<T> b) {
    const State difference = a ^ b;
    return difference & SIGN_BIT<T> ? difference ^ (SIGN_BIT<T> - 1) : difference;
  }

  // One bit for each digit that varies.
  static DEVICE u32 to_digit_mask(State varying_bits) {
    u32 digit_mask = 0;
#pragma unroll
    for (int digit_index = 0; digit_index < sizeof(T); ++digit_index) {
      if (get_digit(varying_bits, digit_index)) digit_mask |= 1 << digit_index;
    }
    return digit_mask;
  }

  // All key bits of the digits in `digit_mask`.
  static DEVICE State from_digit_mask(u32 digit_mask) {
    State bits = 0;
#pragma unroll
    for (int digit_index = 0; digit_index < sizeof(T); ++digit_index) {
      if (digit_mask >> digit_index & 1) bits |= State(0xFF) << 8 * digit_index;
    }
    return bits;
  }
};

}  // namespace cuops::sort
