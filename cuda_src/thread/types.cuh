// Element types and their bit patterns. NVRTC has no <cstdint>.
#pragma once

namespace cuops {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// The half types are storage only; arithmetic widens them first.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define DEVICE __device__ __forceinline__

template <bool CONDITION, class IfTrue, class IfFalse> struct Conditional { using type = IfTrue; };
template <class IfTrue, class IfFalse>
struct Conditional<false, IfTrue, IfFalse> { using type = IfFalse; };
template <bool CONDITION, class IfTrue, class IfFalse>
using If = typename Conditional<CONDITION, IfTrue, IfFalse>::type;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_float = is_half<T> || is_same<T, f32> || is_same<T, f64>;
template <class T>
constexpr bool is_signed_integer =
    is_same<T, i8> || is_same<T, i16> || is_same<T, i32> || is_same<T, i64>;

// The unsigned integer as wide as T.
template <class T>
using Bits = If<sizeof(T) == 1, u8, If<sizeof(T) == 2, u16, If<sizeof(T) == 4, u32, u64>>>;

template <class T> constexpr Bits<T> SIGN_BIT = Bits<T>(1) << (8 * sizeof(T) - 1);
template <class T> constexpr Bits<T> ALL_BITS = Bits<T>(~0ull);
template <class T>
constexpr Bits<T> INFINITY_BITS = Bits<T>(is_same<T, f16>    ? 0x7C00
                                          : is_same<T, bf16> ? 0x7F80
                                          : is_same<T, f32>  ? 0x7F800000
                                                             : 0x7FF0000000000000);

template <class To, class From> DEVICE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

template <class T> DEVICE Bits<T> to_bits(T value) { return bit_cast<Bits<T>>(value); }
template <class T> DEVICE T from_bits(Bits<T> bits) { return bit_cast<T>(bits); }

}  // namespace cuops
