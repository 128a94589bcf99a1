// Arithmetic that keeps subnormals. CuPy compiles with -ftz=true, which affects every float32
// operator and cast written in C++ but not inline PTX.
#pragma once
#include "thread/types.cuh"

namespace cuops {

// The accumulator type for sums and products of T. Integers wrap modulo 2^64, as in NumPy.
template <class T> using Accumulate = If<is_float<T>, If<is_same<T, f64>, f64, f32>, i64>;

DEVICE f32 add(f32 a, f32 b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f64 add(f64 a, f64 b) { return a + b; }
DEVICE i64 add(i64 a, i64 b) { return i64(u64(a) + u64(b)); }
DEVICE i32 add(i32 a, i32 b) { return i32(u32(a) + u32(b)); }

DEVICE f32 multiply(f32 a, f32 b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f64 multiply(f64 a, f64 b) { return a * b; }
DEVICE i64 multiply(i64 a, i64 b) { return i64(u64(a) * u64(b)); }

DEVICE f32 divide(f32 a, f32 b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f64 divide(f64 a, f64 b) { return a / b; }

// A cast between element types, rounded to nearest. A bool is true if its byte is nonzero.
template <class To, class From> DEVICE To convert(From value) {
  if constexpr (is_same<From, bool>) {
    u32 bit;  // in PTX, because the compiler may assume that the byte is 0 or 1
    asm("min.u32 %0, %1, 1;" : "=r"(bit) : "r"(u32(to_bits(value))));
    return convert<To>(bit);
  } else if constexpr (is_same<To, From>) {
    return value;
  } else if constexpr (is_same<From, bf16>) {
    return convert<To>(from_bits<f32>(u32(value.bits) << 16));
  } else if constexpr (is_same<From, f16>) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return convert<To>(wide);
  } else if constexpr (is_same<From, f32> && is_same<To, f64>) {
    f64 wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
  } else if constexpr (is_same<From, f64> && is_same<To, f32>) {
    f32 narrow;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
    return narrow;
  } else if constexpr (is_same<To, f16>) {
    f16 narrow;
    if constexpr (is_same<From, f32>) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    } else {
      asm("cvt.rn.f16.f64 %0, %1;" : "=h"(narrow.bits) : "d"(f64(value)));
    }
    return narrow;
  } else if constexpr (is_same<To, bf16>) {
    const f32 single = convert<f32>(value);
    bf16 narrow;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(single));
#else
    const u32 bits = to_bits(single);
    const bool is_nan = (bits & ~SIGN_BIT<f32>) > INFINITY_BITS<f32>;
    narrow.bits = is_nan ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
    return narrow;
  } else {
    return To(value);
  }
}

}  // namespace cuops
