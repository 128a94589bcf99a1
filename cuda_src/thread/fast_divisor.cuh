// Division by a constant that the host chose, as a multiplication by its reciprocal.
#pragma once
#include "thread/types.cuh"

namespace cuops {

template <class T> struct FastDivisor;

// Exact for a divisor of at least 1 whose product with the dividend is below 2^31.
template <> struct FastDivisor<u32> {
  u32 reciprocal;  // 2^31 / divisor, rounded up
  DEVICE u32 divide(u32 dividend) const { return __umulhi(2 * dividend, reciprocal); }
};

// Exact for a divisor of at least 2 and a dividend below 2^63.
template <> struct FastDivisor<u64> {
  u64 reciprocal;  // 2^(64 + shift) / divisor, rounded up
  u32 shift;
  DEVICE u64 divide(u64 dividend) const { return __umul64hi(dividend, reciprocal) >> shift; }
};

}  // namespace cuops
