// Reads quantiles from sorted segments.
#include "thread/sort_keys.cuh"

namespace cuops::sort {

constexpr int MAX_QUANTILES = 32;

// One launch computes `count` of the `total_count` quantiles, from the index `first`.
struct QuantileParams {
  i64 row_count, column_count, segment_count, skipna, first, count, total_count;
  f64 quantiles[MAX_QUANTILES];
};

// The number of values before the first NaN.
template <class T> DEVICE i64 count_numbers(const T* sorted, i64 stride, i64 length) {
  if (!length || !is_nan(sorted[(length - 1) * stride])) return length;
  i64 low = 0;
  for (i64 high = length - 1; low < high;) {
    const i64 middle = (low + high) / 2;
    if (is_nan(sorted[middle * stride])) high = middle;
    else low = middle + 1;
  }
  return low;
}

DEVICE f64 interpolate_values(f64 low, f64 high, f64 fraction) {
  if (fraction == 0) return low;
  const f64 gap = high - low;
  if (!isfinite(gap)) return low * (1 - fraction) + high * fraction;
  // Starting from the nearer value keeps the result between the two.
  return fraction < 0.5 ? low + gap * fraction : high - gap * (1 - fraction);
}

// One thread per segment and column of the contiguous `values`. With null `rows`, `results` gets
// the quantiles. Otherwise `rows` and `results` get the rows and weights of their two terms, from
// the sort's `indices` and, unless it is null, the `order` in which the sort's input was gathered.
template <class T, class Result>
__global__ void read_quantiles(const T* values, const i64* indices, const i64* offsets,
                               const i64* order, Result* results, i64* rows,
                               const QuantileParams params) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 stride = params.column_count;
  const i64 segment = thread / stride;
  const i64 column = thread - segment * stride;
  if (segment >= params.segment_count) return;
  const i64 length = offsets[segment + 1] - offsets[segment];
  const i64 origin = offsets[segment] * stride + column;
  const i64 number_count = count_numbers(values + origin, stride, length);
  const bool selects_nan = number_count < length && !params.skipna;
  const bool is_empty = !number_count && !selects_nan;

  for (int k = 0; k < params.count; ++k) {
    // The intrinsic keeps the product from being fused with the subtraction of the rank.
    const f64 product = __dmul_rn(max(number_count - 1, 0ll), params.quantiles[k]);
    const f64 position = selects_nan ? f64(number_count) : product;
    const i64 rank = i64(position);
    const f64 fraction = position - f64(rank);
    const i64 sources[] = {origin + rank * stride, origin + (rank + (fraction > 0)) * stride};
    const i64 slot = segment * params.total_count + params.first + k;
    if (!rows) {
      f64 quantile = from_bits<f64>(~SIGN_BIT<f64>);  // NaN
      if (!is_empty) {
        const f64 low = convert<f64>(values[sources[0]]);
        quantile = interpolate_values(low, convert<f64>(values[sources[1]]), fraction);
      }
      results[slot * stride + column] = convert<Result>(quantile);
      continue;
    }
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      const f64 weight = is_empty ? 0 : term ? fraction : 1 - fraction;
      const i64 target = (2 * slot + term) * stride + column;
      results[target] = convert<Result>(weight);
      if (weight == 0) rows[target] = params.row_count;
      else rows[target] = order ? order[indices[sources[term]]] : indices[sources[term]];
    }
  }
}

}  // namespace cuops::sort
