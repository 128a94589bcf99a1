// Converts a reducer's final state into the one or two results of a reduction, and stores them.
#pragma once
#include "thread/reducers.cuh"
#include "thread/vector.cuh"

namespace cuops::reduce {

// `from_state` takes the state of `count` items, and `load_item(index)`, which reloads one of them.
template <class Reducer, class Out> struct ReduceResult {
  static constexpr bool HAS_SECOND = false;
  Out first, second;

  template <class Loader>
  static DEVICE ReduceResult from_state(typename Reducer::State state, i64 count, Loader) {
    return {Reducer::template finalize_state<Out>(state, count)};
  }
};

template <class T> struct ReduceResult<MinAndMax<T>, T> {
  static constexpr bool HAS_SECOND = true;
  T first, second;

  template <class State, class Loader>
  static DEVICE ReduceResult from_state(State state, i64, Loader) {
    return {from_extremum_key<false, T>(state.low), from_extremum_key<true, T>(state.high)};
  }
};

template <class T, bool LARGEST, class Index> struct ReduceResult<ArgReduce<T, LARGEST, Index>, T> {
  static constexpr bool HAS_SECOND = true;
  T first;
  i64 second;

  template <class State, class Loader>
  static DEVICE ReduceResult from_state(State state, i64, Loader load_item) {
    if (is_canonicalized_key<T>(state.key)) return {load_item(state.index), i64(state.index)};
    return {from_extremum_key<LARGEST, T>(state.key), i64(state.index)};
  }
};

template <class Reducer, class Out>
using SecondResult = decltype(ReduceResult<Reducer, Out>::second);

template <class T, int WIDTH>
DEVICE void store_strided(T* destination, i64 stride, Vector<T, WIDTH> values) {
  if (stride == 1) return store_vector(destination, values);
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) destination[k * stride] = values[k];
}

// Stores results[k] at offset + k * stride. `first` is null for argmin and argmax.
template <class Result, int WIDTH, class First, class Second>
DEVICE void store_results(const Result (&results)[WIDTH], First* first, Second* second, i64 offset,
                          i64 stride = 1) {
  if (first) {
    store_strided(first + offset, stride,
                  make_vector<WIDTH>([&](int k) { return results[k].first; }));
  }
  if constexpr (Result::HAS_SECOND) {
    store_strided(second + offset, stride,
                  make_vector<WIDTH>([&](int k) { return results[k].second; }));
  }
}

}  // namespace cuops::reduce
