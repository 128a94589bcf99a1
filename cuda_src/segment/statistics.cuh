// The operators for counts, variances, first and last values, and reductions that skip NaN.
#pragma once
#include "segment/operators.cuh"
#include "thread/accumulators.cuh"

namespace cuops::segment {

DEVICE f32 compute_sqrt(f32 x) {  // keeps subnormals
  asm("sqrt.rn.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE f64 compute_sqrt(f64 x) { return sqrt(x); }

DEVICE f32 divide_approximately(f32 a, f32 b) { return __fdividef(a, b); }
DEVICE f64 divide_approximately(f64 a, f64 b) { return a / b; }

// A reducer whose state may hold no item although its segment has rows. Base has Item, State,
// get_identity, make_state and merge_states as in reducers.cuh, and
//   is_empty(state)                     whether every item was skipped
//   SELECTS_ROW                         whether the result is the item of one row
// With SELECTS_ROW it has
//   get_row(state)                      that row
//   move_row(state, first, stride)      the state with its row r replaced by first + r * stride
// and otherwise
//   get_result<Out>(state, correction)
template <class Base> struct Skipping : Base {};

template <class Inner, class Count> struct SkipNan {
  using Item = typename Inner::Item;
  static constexpr bool SELECTS_ROW = false;
  struct State {
    typename Inner::State inner;
    Count count;
  };
  static DEVICE State get_identity() { return {Inner::get_identity(), 0}; }
  static DEVICE State make_state(Item item, i64) {
    return item == item ? State{Inner::make_state(item, 0), 1} : get_identity();
  }
  static DEVICE State merge_states(State a, State b) {
    return {Inner::merge_states(a.inner, b.inner), a.count + b.count};
  }
  static DEVICE bool is_empty(State state) { return !state.count; }
  template <class Out> static DEVICE Out get_result(State state, f64) {
    return Inner::template finalize_state<Out>(state.inner, state.count);
  }
};

template <class F, class Count> struct CountNumbers : SumOp<Count> {
  using Item = F;
  static constexpr bool SELECTS_ROW = false;
  static DEVICE Count make_state(F item, i64) { return item == item; }
  static DEVICE bool is_empty(Count count) { return !count; }
  template <class Out> static DEVICE Out get_result(Count count, f64) { return count; }
};

// The variance or, with IS_ROOT, the standard deviation, by the pairwise update of Chan, Golub and
// LeVeque. It subtracts only means, so nothing cancels when they are far from 0.
template <class F, class Count, bool SKIPS_NAN, bool IS_ROOT> struct Dispersion {
  using Item = F;
  static constexpr bool SELECTS_ROW = false;
  struct State {
    F mean;
    F squared_deviations;
    Count count;
  };
  static DEVICE State get_identity() { return {0, 0, 0}; }
  static DEVICE State make_state(F item, i64) {
    if (SKIPS_NAN && item != item) return get_identity();
    return {item, item - item, 1};  // the difference is NaN for an infinity
  }
  static DEVICE State merge_states(State a, State b) {
    const Count count = a.count + b.count;
    const F delta = b.mean - a.mean;
    const F step = delta * divide_approximately(F(b.count), F(count));
    const F between = multiply(step * F(a.count), delta);
    const State merged = {a.mean + step,
                          add(add(a.squared_deviations, b.squared_deviations), between), count};
    return !a.count ? b : !b.count ? a : merged;
  }
  static DEVICE bool is_empty(State state) { return !state.count; }
  template <class Out> static DEVICE Out get_result(State state, f64 correction) {
    const F divisor = F(state.count) - F(correction);
    if (divisor <= 0) return from_bits<F>(ALL_BITS<F> >> 1);
    const F variance = divide(state.squared_deviations, divisor);
    return IS_ROOT ? compute_sqrt(variance) : variance;
  }
};

// The first or last row that is not NaN. The state is a rank that is highest for that row, or 0.
template <class F, bool IS_LAST, class Index> struct EndpointNumber : MaxOp<Index> {
  using Item = F;
  static constexpr bool SELECTS_ROW = true;
  static DEVICE Index get_rank(Index row) { return IS_LAST ? row + 1 : ~row; }
  static DEVICE Index get_row(Index rank) { return IS_LAST ? rank - 1 : ~rank; }
  static DEVICE Index make_state(F item, i64 row) { return item == item ? get_rank(row) : 0; }
  static DEVICE bool is_empty(Index rank) { return !rank; }
  static DEVICE Index move_row(Index rank, Index first, Index stride) {
    return rank ? get_rank(first + get_row(rank) * stride) : 0;
  }
};

// The first extremum that is not NaN. Every number has a key above 0.
template <class F, bool LARGEST, class Index> struct NanSkippingExtremum : ArgReduce<F, LARGEST, Index> {
  using State = typename ArgReduce<F, LARGEST, Index>::State;
  static constexpr bool SELECTS_ROW = true;
  static DEVICE State make_state(F item, i64 row) {
    return {item == item ? to_extremum_key<LARGEST>(item) : 0, Index(row)};
  }
  static DEVICE bool is_empty(State state) { return !state.key; }
  static DEVICE Index get_row(State state) { return state.index; }
  static DEVICE State move_row(State state, Index first, Index stride) {
    return {state.key, first + state.index * stride};
  }
};

enum Boundary { ROW_COUNT, FIRST_ROW, LAST_ROW };

// A result that the offsets determine, so that no row is reduced.
template <class T, Boundary BOUNDARY_> struct BoundaryOperator {
  using Item = T;
  using Reducer = Sum<Bits<T>, Bits<T>>;  // only its state's size matters; T may be a half type
  static constexpr int ROW_INPUTS = 0;
  static constexpr Boundary BOUNDARY = BOUNDARY_;
};

}  // namespace cuops::segment

namespace cuops {

template <class Base, int WIDTH, class T>
struct ThreadAccumulator<segment::Skipping<Base>, WIDTH, T> {
  using State = typename Base::State;
  static constexpr bool IS_IDEMPOTENT = false;
  Vector<State, WIDTH> totals = make_vector<WIDTH>([](int) { return Base::get_identity(); });

  template <int COUNT>
  DEVICE void accumulate_batch(const Vector<T, WIDTH> (&batch)[COUNT], u32 iteration) {
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) {
      const auto make_state = [&](int k) {
        return Base::make_state(convert<typename Base::Item>(batch[k][column]), iteration + k);
      };
      State state = make_state(0);
#pragma unroll
      for (int k = 1; k < COUNT; ++k) state = Base::merge_states(state, make_state(k));
      totals[column] = Base::merge_states(totals[column], state);
    }
  }

  DEVICE State get_state(int column, i64 first_index, i64 index_stride) const {
    if constexpr (!Base::SELECTS_ROW) return totals[column];
    else return Base::move_row(totals[column], first_index, index_stride);
  }
};

}  // namespace cuops
