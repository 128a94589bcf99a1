// The reduction operators of all kernel families. Each has
//   Item, State                       its input type and its partial result
//   get_identity()                    the state of no items
//   make_state(item, index)           the state of one item
//   merge_states(a, b)                commutative, and associative up to rounding
//   finalize_state<Out>(state, count) the result for a state of `count` items
// Warp and block reductions need only State, get_identity and merge_states.
#pragma once
#include "thread/arithmetic.cuh"
#include "thread/sort_keys.cuh"
#include "thread/types.cuh"

namespace cuops {

// Operators on unsigned counts and keys, for warp and block reductions.
template <class T> struct SumOp {
  using State = T;
  static DEVICE T get_identity() { return 0; }
  static DEVICE T merge_states(T a, T b) { return a + b; }
};

template <class T> struct MinOp {
  using State = T;
  static DEVICE T get_identity() { return ALL_BITS<T>; }
  static DEVICE T merge_states(T a, T b) { return b < a ? b : a; }
};

template <class T> struct MaxOp {
  using State = T;
  static DEVICE T get_identity() { return 0; }
  static DEVICE T merge_states(T a, T b) { return a > b ? a : b; }
};

template <class T, class Total = Accumulate<T>> struct Sum {
  using Item = T;
  using State = Total;
  static DEVICE State get_identity() { return 0; }
  static DEVICE State make_state(T item, i64) { return convert<Total>(item); }
  static DEVICE State merge_states(State a, State b) { return add(a, b); }
  template <class Out> static DEVICE Out finalize_state(State total, i64) {
    return convert<Out>(total);
  }
};

// The result is a float. 64-bit integers accumulate as doubles, since their sum may overflow.
template <class T, class Total = If<sizeof(T) == 8, f64, Accumulate<T>>>
struct Mean : Sum<T, Total> {
  template <class Out> static DEVICE Out finalize_state(Total total, i64 count) {
    using Quotient = If<is_same<Total, f32>, f32, f64>;
    return convert<Out>(divide(convert<Quotient>(total), Quotient(count)));
  }
};

template <class T, class Total = Accumulate<T>> struct Product : Sum<T, Total> {
  static DEVICE Total get_identity() { return 1; }
  static DEVICE Total merge_states(Total a, Total b) { return multiply(a, b); }
};

// The minimum or maximum value. The state is a key, so an integer atomic maximum merges it too.
template <class T, bool LARGEST> struct Extremum : MaxOp<Key<T>> {
  using Item = T;
  static DEVICE Key<T> make_state(T item, i64) { return to_extremum_key<LARGEST>(item); }
  template <class Out> static DEVICE Out finalize_state(Key<T> key, i64) {
    return from_extremum_key<LARGEST, T>(key);
  }
};

// The extremum and its first index. Index is unsigned, so that the identity loses every tie.
template <class T, bool LARGEST, class Index = u32> struct ArgReduce {
  using Item = T;
  struct State {
    Key<T> key;
    Index index;
  };
  static DEVICE State get_identity() { return {0, ALL_BITS<Index>}; }
  static DEVICE State make_state(T item, i64 index) {
    return {to_extremum_key<LARGEST>(item), Index(index)};
  }
  static DEVICE State merge_states(State a, State b) {
    return (b.key > a.key) | ((b.key == a.key) & (b.index < a.index)) ? b : a;
  }
  // If is_canonicalized(state), the exact bits must be read from the input at `state.index`.
  template <class Out> static DEVICE Out finalize_state(State state, i64) {
    return from_extremum_key<LARGEST, T>(state.key);
  }
  static DEVICE bool is_canonicalized(State state) { return is_canonicalized_key<T>(state.key); }
};

// The minimum and the maximum together. Low and High finalize the two halves.
template <class T> struct MinAndMax {
  using Item = T;
  using Low = Extremum<T, false>;
  using High = Extremum<T, true>;
  struct State {
    Key<T> low, high;
  };
  static DEVICE State get_identity() { return {Low::get_identity(), High::get_identity()}; }
  static DEVICE State make_state(T item, i64 index) {
    return {Low::make_state(item, index), High::make_state(item, index)};
  }
  static DEVICE State merge_states(State a, State b) {
    return {Low::merge_states(a.low, b.low), High::merge_states(a.high, b.high)};
  }
};

template <class Part> struct alignas(2 * sizeof(Part)) Complex {
  Part real, imaginary;
};

template <class Part> struct ComplexSum {
  using Item = Complex<Part>;
  using State = Item;
  static DEVICE State get_identity() { return {0, 0}; }
  static DEVICE State make_state(Item item, i64) { return item; }
  static DEVICE State merge_states(State a, State b) {
    return {add(a.real, b.real), add(a.imaginary, b.imaginary)};
  }
  template <class Out> static DEVICE Out finalize_state(State total, i64) { return total; }
};

// A NaN in either part propagates to both.
template <class Part> struct ComplexMean : ComplexSum<Part> {
  template <class Out> static DEVICE Out finalize_state(Complex<Part> total, i64 count) {
    if (is_nan(total.real)) return {total.real, total.real};
    if (is_nan(total.imaginary)) return {total.imaginary, total.imaginary};
    return {divide(total.real, Part(count)), divide(total.imaginary, Part(count))};
  }
};

}  // namespace cuops
