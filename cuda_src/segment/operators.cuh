// The operators of the segment kernels. Each has
//   Item, Reducer              the inputs' type, and the reducer of a segment's rows
//   ROW_INPUTS                 the number of per-row inputs: 0, 1 or 2
//   combine_inputs(a, b)       with two per-row inputs, the reducer's item for one row
// A map operator, which has one result per row, also has
//   SEGMENT_INPUTS             the number of per-segment inputs: 0, 1 or 2
//   make_summary(state, p, q)  a segment's Summary, given its items of those inputs
//   map_item(a, b, summary)    one row's result
#pragma once
#include "thread/reducers.cuh"
#include "thread/sorting_network.cuh"
#include "thread/vector.cuh"

namespace cuops::segment {

// Keeps subnormal results.
DEVICE f32 compute_exp(f32 x) {
  x *= 1.4426950408889634f;
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE f64 compute_exp(f64 x) { return exp(x); }

// Flushes subnormal results, which a total of at least 1 would round away.
DEVICE f32 compute_exp_ftz(f32 x) { return __expf(x); }
DEVICE f64 compute_exp_ftz(f64 x) { return exp(x); }

// Ignores a NaN operand.
DEVICE f32 select_max_number(f32 a, f32 b) {
  asm("max.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE f64 select_max_number(f64 a, f64 b) { return fmax(a, b); }

// Unlike a comparison, this does not flush subnormals.
template <class F> DEVICE bool is_zero(F x) { return !(to_bits(x) & ~SIGN_BIT<F>); }

// A zero `grad` gives zero even if `weight` is NaN, as the softmax of a fully masked segment is.
template <class F> DEVICE F multiply_no_nan(F weight, F grad) {
  return is_zero(grad) ? grad : multiply(weight, grad);
}

// The online softmax normalizer: the sum of exp(item - max_value). NaN propagates in `total`.
template <class F> struct LogSumExp {
  using Item = F;
  struct State {
    F max_value;
    F total;
  };
  static DEVICE State get_identity() { return {from_bits<F>(INFINITY_BITS<F> | SIGN_BIT<F>), 0}; }
  static DEVICE State make_state(F item, i64) { return {item, item == item ? 1 : item}; }
  static DEVICE State merge_states(State a, State b) {
    // The difference of equal infinities would be NaN.
    const F weight =
        compute_exp_ftz(a.max_value == b.max_value ? 0 : -fabs(a.max_value - b.max_value));
    if (b.max_value > a.max_value) return {b.max_value, fma(a.total, weight, b.total)};
    return {a.max_value, fma(b.total, weight, a.total)};
  }
  template <class Out> static DEVICE Out finalize_state(State state, i64) {
    return add(state.max_value, log(state.total));
  }
};

// Finding the maximum first avoids rescaling the total for each item.
template <class F, int N>
DEVICE typename LogSumExp<F>::State reduce_vector(LogSumExp<F>, Vector<F, N> items) {
  F max_value = items[0];
  F total = 0;
#pragma unroll
  for (int k = 1; k < N; ++k) max_value = select_max_number(max_value, items[k]);
  const F shift = isinf(max_value) ? 0 : max_value;  // an infinite maximum decides the result
#pragma unroll
  for (int k = 0; k < N; ++k) total += compute_exp_ftz(items[k] - shift);
  return {max_value, total};
}

// One result per segment. Half types use the float32 reducers, whose keys are cheaper.
template <class T, class Reducer_> struct ReduceOperator {
  using Item = T;
  using Reducer = Reducer_;
  static constexpr int ROW_INPUTS = 1;
  template <class Out> static DEVICE Out finalize_state(typename Reducer::State state, i64 count) {
    return convert<Out>(Reducer::template finalize_state<If<is_half<Out>, f32, Out>>(state, count));
  }
};

// With IS_SCALED, each segment's softmax is multiplied by a per-segment input, which gives the
// gradient of logsumexp.
template <class T, bool IS_SCALED> struct Softmax : ReduceOperator<T, LogSumExp<Accumulate<T>>> {
  using F = Accumulate<T>;
  static constexpr int SEGMENT_INPUTS = IS_SCALED ? 1 : 0;
  struct Summary {
    F max_value;
    F factor;
  };
  static DEVICE Summary make_summary(typename LogSumExp<F>::State state, T scale, T) {
    // An infinite maximum makes the total NaN.
    const F total = state.total + (state.max_value - state.max_value);
    const F numerator = IS_SCALED ? convert<F>(scale) : F(1);
    return {state.max_value, is_zero(numerator) ? numerator : divide(numerator, total)};
  }
  static DEVICE T map_item(T x, T, Summary summary) {
    const F weight = compute_exp(convert<F>(x) - summary.max_value);
    return convert<T>(IS_SCALED ? multiply_no_nan(weight, summary.factor)
                                : multiply(weight, summary.factor));
  }
};

// y * (grad - sum(y * grad)) for the softmax y, or zero if all of a segment's `grad` is zero.
template <class T> struct SoftmaxGrad {
  using Item = T;
  using F = Accumulate<T>;
  using Reducer = Sum<F>;
  using Summary = F;
  static constexpr int ROW_INPUTS = 2;
  static constexpr int SEGMENT_INPUTS = 0;
  static DEVICE F combine_inputs(T y, T grad) {
    return multiply_no_nan(convert<F>(y), convert<F>(grad));
  }
  static DEVICE F make_summary(F total, T, T) { return multiply(total, F(-1)); }
  static DEVICE T map_item(T y, T grad, F negated_total) {
    return convert<T>(multiply_no_nan(convert<F>(y), add(convert<F>(grad), negated_total)));
  }
};

template <class T> struct LogSoftmax : ReduceOperator<T, LogSumExp<Accumulate<T>>> {
  using F = Accumulate<T>;
  static constexpr int SEGMENT_INPUTS = 0;
  // The two terms stay apart, since a large maximum would round the logarithm away.
  struct Summary {
    F max_value;
    F log_total;
  };
  static DEVICE Summary make_summary(typename LogSumExp<F>::State state, T, T) {
    // An infinite maximum makes the logarithm NaN.
    return {state.max_value, log(state.total) + (state.max_value - state.max_value)};
  }
  static DEVICE T map_item(T x, T, Summary summary) {
    return convert<T>(convert<F>(x) - summary.max_value - summary.log_total);
  }
};

// grad - exp(y) * sum(grad) for the log-softmax y, or zero if all of a segment's `grad` is zero.
template <class T> struct LogSoftmaxGrad : SoftmaxGrad<T> {
  using F = Accumulate<T>;
  static DEVICE F combine_inputs(T, T grad) { return convert<F>(grad); }
  static DEVICE T map_item(T y, T grad, F negated_total) {
    const F weight = compute_exp(convert<F>(y));
    return convert<T>(add(convert<F>(grad), multiply_no_nan(weight, negated_total)));
  }
};

// The lowest and highest sort keys, and how many items have each.
template <class F, class Count> struct MinMaxTieCount {
  using Item = F;
  struct State {
    Key<F> low;
    Key<F> high;
    Count low_count;
    Count high_count;
  };
  static DEVICE State get_identity() { return {ALL_BITS<F>, 0, 0, 0}; }
  static DEVICE State make_state(F item, i64) {
    return {to_sort_key(item), to_sort_key(item), 1, 1};
  }
  static DEVICE State merge_states(State a, State b) {
    const Key<F> low = select_min(a.low, b.low);
    const Key<F> high = select_max(a.high, b.high);
    return {low, high, (a.low == low ? a.low_count : 0) + (b.low == low ? b.low_count : 0),
            (a.high == high ? a.high_count : 0) + (b.high == high ? b.high_count : 0)};
  }
};

// Divides a segment's gradient among the rows that tie with its extremum. Rows are reduced before
// their segment is known, so the ties of both the minimum and the maximum are counted.
template <class T, class Count> struct ExtremumGrad {
  using Item = T;
  using F = Accumulate<T>;
  using Reducer = MinMaxTieCount<F, Count>;
  static constexpr int ROW_INPUTS = 1;
  static constexpr int SEGMENT_INPUTS = 2;
  struct Summary {
    Key<F> extremum;
    T row_grad;
  };
  static DEVICE Key<F> get_key(T x) { return to_sort_key(convert<F>(x)); }
  static DEVICE Summary make_summary(typename Reducer::State state, T extremum, T grad) {
    const Count tie_count = get_key(extremum) == state.high ? state.high_count : state.low_count;
    return {get_key(extremum), convert<T>(divide(convert<F>(grad), F(tie_count)))};
  }
  static DEVICE T map_item(T x, T, Summary summary) {
    return get_key(x) == summary.extremum ? summary.row_grad : T{};
  }
};

// A product from which any one factor can be divided out. It neither overflows nor underflows, and
// counts zeros and infinities separately. A NaN counts as both, since that is their product.
struct ExtendedProduct {
  using Item = f64;
  struct State {
    f64 fraction;  // its magnitude is in [0.5, 1)
    i64 exponent;
    u32 zero_count;  // the counts saturate at 2, since only one factor is removed
    u32 infinity_count;
  };
  static DEVICE State get_identity() { return {0.5, 1, 0, 0}; }
  static DEVICE State make_state(f64 item, i64) {
    const bool has_zero = !(fabs(item) > 0);
    const bool has_infinity = !isfinite(item);
    int exponent;
    const f64 fraction = frexp(has_zero || has_infinity ? copysign(1.0, item) : item, &exponent);
    return {fraction, exponent, has_zero, has_infinity};
  }
  static DEVICE State merge_states(State a, State b) {
    const f64 fraction = a.fraction * b.fraction;
    const bool is_small = fabs(fraction) < 0.5;
    return {is_small ? 2 * fraction : fraction, a.exponent + b.exponent - (is_small ? 1 : 0),
            select_min(a.zero_count + b.zero_count, 2u),
            select_min(a.infinity_count + b.infinity_count, 2u)};
  }
  static DEVICE f64 remove_factor(State product, State factor) {
    constexpr i64 MAX_EXPONENT = 1100;  // outside the range of float64
    const i64 exponent =
        select_min(select_max(product.exponent - factor.exponent, -MAX_EXPONENT), MAX_EXPONENT);
    const f64 fraction = product.fraction / factor.fraction;
    const f64 infinity = from_bits<f64>(INFINITY_BITS<f64>);
    const bool has_zero = product.zero_count > factor.zero_count;
    const bool has_infinity = product.infinity_count > factor.infinity_count;
    if (has_zero || has_infinity) {
      return fraction * (has_zero ? 0.0 : 1.0) * (has_infinity ? infinity : 1.0);
    }
    return ldexp(fraction, int(exponent));
  }
};

// The segment's gradient times the product of the other factors.
template <class T> struct ProdGrad {
  using Item = T;
  using Reducer = ExtendedProduct;
  static constexpr int ROW_INPUTS = 1;
  static constexpr int SEGMENT_INPUTS = 1;
  struct Summary {
    Reducer::State product;
    f64 grad;
  };
  static DEVICE Summary make_summary(Reducer::State product, T grad, T) {
    return {product, convert<f64>(grad)};
  }
  static DEVICE T map_item(T x, T, Summary summary) {
    const auto factor = Reducer::make_state(convert<f64>(x), 0);
    return convert<T>(summary.grad * Reducer::remove_factor(summary.product, factor));
  }
};

// Copies each segment's value to its rows. T is an unsigned integer as wide as the values.
template <class T> struct Expand {
  using Item = T;
  using Reducer = Sum<T, T>;  // only its state's size matters, since no row is read
  using Summary = T;
  static constexpr int ROW_INPUTS = 0;
  static constexpr int SEGMENT_INPUTS = 1;
  static DEVICE T make_summary(T, T value, T) { return value; }
  static DEVICE T map_item(T, T, T value) { return value; }
};

}  // namespace cuops::segment
