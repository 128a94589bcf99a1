// Turns the states of segments into `values` and `indices`: contiguous, one row per segment.
#pragma once
#include "segment/statistics.cuh"
#include "segment/warp_reduce.cuh"

namespace cuops::segment {

template <class Reducer> constexpr bool is_arg_reduce = false;
template <class T, bool LARGEST, class Index>
constexpr bool is_arg_reduce<ArgReduce<T, LARGEST, Index>> = true;

template <class Reducer> constexpr bool is_skipping = false;
template <class Base> constexpr bool is_skipping<Skipping<Base>> = true;

// Op is a ReduceOperator or a BoundaryOperator, and Out the result's type.
template <class Policy, class Op, class Out> struct ResultWriter {
  using Index = typename Policy::Index;
  using Reducer = typename Op::Reducer;
  static constexpr int WIDTH = Policy::WIDTH;
  using States = Vector<typename Reducer::State, WIDTH>;

  const Problem<Policy>& problem;
  const typename Op::Item* x;
  Out* values;
  i64* indices;         // required for an ArgReduce, optional for other operators that select a row
  Vector<Out, 2> fill;  // an empty segment's even and odd columns, which differ if it is complex

  DEVICE Out get_fill(Index column) const { return column & 1 ? fill[1] : fill[0]; }

  DEVICE void write_empty(Index segment, Index vector) const {
    problem.store_result(values, segment, vector,
                         make_vector<WIDTH>([&](int c) { return get_fill(vector * WIDTH + c); }));
    if (is_arg_reduce<Reducer> || (is_skipping<Reducer> || !Op::ROW_INPUTS) && indices) {
      problem.store_result(indices, segment, vector, make_vector<WIDTH>([](int) { return -1ll; }));
    }
  }

  // Copies each column from its row of x, or from `fill` for the row -1.
  DEVICE void write_rows(Index segment, Index vector, Vector<i64, WIDTH> rows) const {
    const auto& layout = problem.params.inputs[0];
    const auto* columns = problem.get_columns(0, x, vector);
    const i64 column_stride = layout.columns.axes[0].strides[0];
    const auto load_item = [&](int c) {
      return rows[c] < 0 ? fill[0] : columns[rows[c] * layout.row_stride + c * column_stride];
    };
    problem.store_result(values, segment, vector, make_vector<WIDTH>(load_item));
    if (indices) problem.store_result(indices, segment, vector, rows);
  }

  DEVICE void write_boundary(Index segment, Index vector, Index start, Index end) const {
    if constexpr (Op::BOUNDARY == ROW_COUNT) {
      const i64 count = end - start;
      problem.store_result(values, segment, vector, make_vector<WIDTH>([&](int) { return count; }));
    } else {
      const i64 row = problem.get_source_row(Op::BOUNDARY == FIRST_ROW ? start : end - 1);
      write_rows(segment, vector, make_vector<WIDTH>([&](int) { return row; }));
    }
  }

  DEVICE void write_result(Index segment, Index vector, States states, Index row_count) const {
    if constexpr (!is_skipping<Reducer>) {
      write_reduction(segment, vector, states, row_count);
    } else if constexpr (Reducer::SELECTS_ROW) {
      const auto get_row = [&](int c) {
        if (Reducer::is_empty(states[c])) return -1ll;
        return i64(problem.get_source_row(Reducer::get_row(states[c])));
      };
      write_rows(segment, vector, make_vector<WIDTH>(get_row));
    } else {
      using Wide = If<is_half<Out>, f32, Out>;
      const f64 correction = problem.params.correction;
      const auto get_result = [&](int c) {
        const Out result = convert<Out>(Reducer::template get_result<Wide>(states[c], correction));
        return Reducer::is_empty(states[c]) ? fill[0] : result;
      };
      problem.store_result(values, segment, vector, make_vector<WIDTH>(get_result));
    }
  }

  DEVICE void write_reduction(Index segment, Index vector, States states, Index row_count) const {
    auto results = make_vector<WIDTH>(
        [&](int c) { return Op::template finalize_state<Out>(states[c], row_count); });
    if constexpr (is_arg_reduce<Reducer>) {
      const auto rows =
          make_vector<WIDTH>([&](int c) { return i64(problem.get_source_row(states[c].index)); });
      bool needs_reload = false;
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) needs_reload |= Reducer::is_canonicalized(states[c]);
      if (needs_reload) {
        const auto* columns = problem.get_columns(0, x, vector);
        results = make_vector<WIDTH>(
            [&](int c) { return columns[rows[c] * problem.params.inputs[0].row_stride + c]; });
      }
      problem.store_result(indices, segment, vector, rows);
    }
    problem.store_result(values, segment, vector, results);
  }
};

// Writes the results of the segments that lie inside a partition, and the carries of the others.
template <class Policy, class Op, class Out, class Loader>
DEVICE void reduce_partition(const Partition<Policy>& partition, const Loader& loader,
                             const ResultWriter<Policy, Op, Out>& writer) {
  using Index = typename Policy::Index;
  using States = typename ResultWriter<Policy, Op, Out>::States;
  struct Entry {
    States states;
  };
  using WarpReduce = WarpSegmentedReduce<Policy, Op, Entry, Loader>;
  __shared__ WarpStorage<Policy, typename Op::Item, Entry> block_storage[WARPS_PER_BLOCK];
  auto& storage = block_storage[get_warp_id()];

  WarpReduce{partition, storage, &loader}.reduce_tiles([&](ReducedTile<Index> tile, const auto&) {
    if (!partition.is_active) return;
    tile.template visit_segments<true>(partition, [&](Index segment, Index start, Index end) {
      if (start == end) return writer.write_empty(segment, partition.vector);
      if constexpr (!Op::ROW_INPUTS) {
        writer.write_boundary(segment, partition.vector, start, end);
      } else {
        const States states = storage.get_entry(partition, end - 1 - tile.first_row).states;
        if (start < partition.first_row) partition.store_head_partial(states);
        else writer.write_result(segment, partition.vector, states, end - start);
      }
    });
  });
}

}  // namespace cuops::segment
