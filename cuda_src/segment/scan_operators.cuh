// The operators of the scans. Each has the members that operators.cuh lists for all, and
//   Result, make_result(state)  the result for the rows that `state` covers
//   get_empty_state()           the state that gives the result for no rows
//   IS_COMMUTATIVE              whether its reducer may merge rows in any order
#pragma once
#include "segment/operators.cuh"

namespace cuops::segment {

// With SKIPS_NAN, a NaN counts as no row.
template <class T, class Base, class Out, bool SKIPS_NAN> struct ScanOperator {
  using Item = T;
  using Result = Out;
  using State = typename Base::State;
  static constexpr int ROW_INPUTS = 1;
  static constexpr bool IS_COMMUTATIVE = true;

  static DEVICE State get_empty_state() {
    using F = typename Base::Item;
    constexpr bool IS_MAX = is_same<Base, Extremum<F, true>>;
    if constexpr (is_float<F> && (IS_MAX || is_same<Base, Extremum<F, false>>)) {
      // The reducer's identity is the lowest key, which is not that of an infinity.
      return Base::make_state(from_bits<F>(INFINITY_BITS<F> | (IS_MAX ? SIGN_BIT<F> : 0)), 0);
    } else {
      return Base::get_identity();
    }
  }
  struct NanSkippingReducer : Base {
    static DEVICE State make_state(typename Base::Item item, i64 index) {
      return is_nan(item) ? get_empty_state() : Base::make_state(item, index);
    }
  };
  using Reducer = If<SKIPS_NAN, NanSkippingReducer, Base>;
  static DEVICE Out make_result(State state) {
    return ReduceOperator<T, Base>::template finalize_state<Out>(state, 0);
  }
};

// Composes the maps `value -> factor * value + term`, the earlier one first. A product with zero is
// zero, so no NaN passes a zero factor.
template <class F> struct AffineComposition {
  struct State {
    F factor;
    F term;
  };
  using Item = State;
  static DEVICE F multiply_unless_zero(F a, F b) { return is_zero(a) ? a : multiply_no_nan(a, b); }
  static DEVICE State get_identity() { return {1, 0}; }
  static DEVICE State make_state(Item item, i64) { return item; }
  static DEVICE State merge_states(State earlier, State later) {
    return {multiply_unless_zero(earlier.factor, later.factor),
            add(multiply_unless_zero(earlier.term, later.factor), later.term)};
  }
};

// The scan operator of a first-order linear recurrence that starts from zero.
template <class F> struct Recurrence {
  using Item = F;
  using Result = F;
  using Reducer = AffineComposition<F>;
  using State = typename Reducer::State;
  static constexpr int ROW_INPUTS = 2;
  static constexpr bool IS_COMMUTATIVE = false;
  static DEVICE State combine_inputs(F term, F factor) { return {factor, term}; }
  static DEVICE State get_empty_state() { return Reducer::get_identity(); }
  static DEVICE F make_result(State state) { return state.term; }
};

}  // namespace cuops::segment
