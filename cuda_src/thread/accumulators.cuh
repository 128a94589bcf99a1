// The inner loops of reductions. A ThreadAccumulator takes batches of vectors and keeps one partial
// result per column, in a cheaper form than its reducer's State. T may be narrower than the
// reducer's Item.
//   IS_IDEMPOTENT                        whether duplicates may pad a batch, instead of zeros
//   accumulate_batch(batch, iteration)   adds the vectors numbered from `iteration`
//   get_state(column, first_index, index_stride)
//                                        a column's state; vector k has first_index + k * stride
//   get_merged_state()                   the state of all columns, as if the vectors were adjacent
#pragma once
#include "thread/packed_min_max.cuh"
#include "thread/reducers.cuh"
#include "thread/types.cuh"
#include "thread/vector.cuh"

namespace cuops {

// Up to here an iteration fits in a packed count, and a 32-bit sum of narrow integers cannot
// overflow.
constexpr int MAX_ACCUMULATED_VECTORS = 1 << 15;

template <class Reducer> constexpr bool is_product = false;
template <class T, class Total> constexpr bool is_product<Product<T, Total>> = true;

// The state of a few items. A reducer with a faster method overloads this.
template <class Reducer, class Item, int N>
DEVICE typename Reducer::State reduce_vector(Reducer, Vector<Item, N> items) {
  auto state = Reducer::make_state(items[0], 0);
#pragma unroll
  for (int k = 1; k < N; ++k) {
    state = Reducer::merge_states(state, Reducer::make_state(items[k], 0));
  }
  return state;
}

template <class Reducer, int WIDTH, class T = typename Reducer::Item> struct ThreadAccumulator {
  using State = typename Reducer::State;
  static constexpr bool IS_IDEMPOTENT = false;
  using Adder = If<sizeof(T) <= 2 && !is_float<T> && !is_product<Reducer>, Sum<T, i32>, Reducer>;
  typename Adder::State totals[WIDTH];

  DEVICE ThreadAccumulator() {
#pragma unroll
    for (auto& total : totals) total = Adder::get_identity();
  }

  template <int COUNT> DEVICE void accumulate_batch(const Vector<T, WIDTH> (&batch)[COUNT], u32) {
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) {
      const auto items = make_vector<COUNT>(
          [&](int k) { return convert<typename Adder::Item>(batch[k][column]); });
      totals[column] = Adder::merge_states(totals[column], reduce_vector(Adder(), items));
    }
  }

  DEVICE State get_state(int column, i64, i64) const { return totals[column]; }

  DEVICE State get_merged_state() const {
    auto total = totals[0];
#pragma unroll
    for (int column = 1; column < WIDTH; ++column) {
      total = Adder::merge_states(total, totals[column]);
    }
    return total;
  }
};

template <class Item, bool LARGEST, int WIDTH, class T>
struct ThreadAccumulator<Extremum<Item, LARGEST>, WIDTH, T> {
  using MinMaxOp = PackedMinMax<T, LARGEST>;
  static constexpr bool IS_IDEMPOTENT = true;
  static constexpr int WORD_COUNT = MinMaxOp::template WORD_COUNT<WIDTH>;
  typename MinMaxOp::Word words[WORD_COUNT];

  DEVICE ThreadAccumulator() {
#pragma unroll
    for (auto& word : words) word = MinMaxOp::get_identity();
  }

  template <int COUNT> DEVICE void accumulate_batch(const Vector<T, WIDTH> (&batch)[COUNT], u32) {
#pragma unroll
    for (const auto& items : batch) {
#pragma unroll
      for (int w = 0; w < WORD_COUNT; ++w) {
        words[w] = MinMaxOp::combine_words(words[w], MinMaxOp::get_word(items, w));
      }
    }
  }

  DEVICE Key<T> get_state(int column, i64, i64) const {
    const auto word = words[column / MinMaxOp::ELEMENTS_PER_WORD];
    const int element_index = column % MinMaxOp::ELEMENTS_PER_WORD;
    if constexpr (is_same<T, Item>) return MinMaxOp::get_key(word, element_index);
    else return to_extremum_key<LARGEST>(convert<Item>(MinMaxOp::get_element(word, element_index)));
  }

  DEVICE Key<T> get_merged_state() const { return MinMaxOp::get_key(get_extremum()); }

  DEVICE typename MinMaxOp::Word get_extremum() const {
    auto extremum = words[0];
#pragma unroll
    for (int w = 1; w < WORD_COUNT; ++w) extremum = MinMaxOp::combine_words(extremum, words[w]);
    return WIDTH > 1 ? MinMaxOp::combine_elements(extremum) : extremum;
  }
};

template <class T, int WIDTH> struct ThreadAccumulator<MinAndMax<T>, WIDTH, T> {
  using State = typename MinAndMax<T>::State;
  static constexpr bool IS_IDEMPOTENT = true;
  ThreadAccumulator<Extremum<T, false>, WIDTH> low;
  ThreadAccumulator<Extremum<T, true>, WIDTH> high;

  template <int COUNT>
  DEVICE void accumulate_batch(const Vector<T, WIDTH> (&batch)[COUNT], u32 iteration) {
    low.accumulate_batch(batch, iteration);
    high.accumulate_batch(batch, iteration);
  }

  DEVICE State get_state(int column, i64, i64) const {
    return {low.get_state(column, 0, 0), high.get_state(column, 0, 0)};
  }

  DEVICE State get_merged_state() const {
    return {low.get_merged_state(), high.get_merged_state()};
  }
};

// A duplicate only ties with its original, so its iteration is never recorded.
template <class Item, bool LARGEST, class Index, int WIDTH, class T>
struct ThreadAccumulator<ArgReduce<Item, LARGEST, Index>, WIDTH, T> {
  using State = typename ArgReduce<Item, LARGEST, Index>::State;
  using MinMaxOp = PackedMinMax<T, LARGEST>;
  static constexpr bool IS_IDEMPOTENT = true;
  static constexpr int WORD_COUNT = MinMaxOp::template WORD_COUNT<WIDTH>;
  ThreadAccumulator<Extremum<Item, LARGEST>, WIDTH, T> extrema;
  u32 iterations[WORD_COUNT] = {};  // packed counts: where each extremum first occurred

  template <int COUNT>
  DEVICE void accumulate_batch(const Vector<T, WIDTH> (&batch)[COUNT], u32 iteration) {
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
#pragma unroll
      for (int w = 0; w < WORD_COUNT; ++w) {
        const auto previous = extrema.words[w];
        extrema.words[w] = MinMaxOp::combine_words(previous, MinMaxOp::get_word(batch[k], w));
        iterations[w] = MinMaxOp::select_if_tied(previous, extrema.words[w], iterations[w],
                                                 MinMaxOp::pack_count(iteration + k));
      }
    }
  }

  DEVICE State get_state(int column, i64 first_index, i64 index_stride) const {
    const u32 iteration = MinMaxOp::unpack_count(iterations[column / MinMaxOp::ELEMENTS_PER_WORD],
                                                 column % MinMaxOp::ELEMENTS_PER_WORD);
    return {extrema.get_state(column, 0, 0), Index(first_index) + iteration * Index(index_stride)};
  }

  // For at most MAX_ACCUMULATED_VECTORS items.
  DEVICE State get_merged_state() const {
    if constexpr (WIDTH == 1) return get_state(0, 0, 1);
    const auto extremum = extrema.get_extremum();
    u32 first_index = ~0u;
#pragma unroll
    for (int w = 0; w < WORD_COUNT; ++w) {
      const u32 columns = MinMaxOp::IS_PACKED ? MinMaxOp::pack_count(2 * w) + 0x10000 : w;
      const u32 indices = iterations[w] * WIDTH + columns;
      const u32 tied = MinMaxOp::select_if_tied(extrema.words[w], extremum, indices, ~0u);
      first_index =
          min(first_index, min(MinMaxOp::unpack_count(tied, 0), MinMaxOp::unpack_count(tied, 1)));
    }
    return {MinMaxOp::get_key(extremum), first_index};
  }
};

}  // namespace cuops
