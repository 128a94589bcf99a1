// Reductions over any axes. Every kernel takes
//   Reducer        an operator of thread/reducers.cuh
//   Out            the element type of `first`
//   first, second  the results: (value, null), (minimum, maximum) or (value or null, index)
//   partials       if not null, receives one state per split and output instead of the results
// reduce_partials merges those states in a fixed order. Blocks never communicate, so results are
// bitwise reproducible.
#include "reduce/results.cuh"
#include "reduce/thread_group.cuh"
#include "reduce/tiles.cuh"

namespace cuops::reduce {

template <class Reducer> using ItemOf = typename Reducer::Item;
template <class Reducer> using StateOf = typename Reducer::State;

// Without this launch bound, ptxas may save registers by spilling or by delaying a batch's last
// load.
constexpr int MIN_RESIDENT_BLOCKS = 4;

// Rows of 16-bit and 32-bit items compile best with no bound.
__device__ constexpr int get_row_launch_bound(int item_bytes, bool has_many_runs) {
  if (item_bytes == 2 || item_bytes == 4) return 0;
  return has_many_runs ? MIN_RESIDENT_BLOCKS - 1 : MIN_RESIDENT_BLOCKS;
}

template <int N> constexpr u32 LOG2 = 1 + LOG2<N / 2>;
template <> constexpr u32 LOG2<1> = 0;

// The kept and reduced axes. A column is the outputs that one thread group computes.
template <int ARRAY_COUNT = 2, int RANK = DEFAULT_RANK> struct ReduceAxes {
  i64 input_offset, column_count;
  StridedIndexer<ARRAY_COUNT, RANK> kept;  // column -> offsets in x, the results and the partials
  i64 reduced_size;
  StridedIndexer<1, RANK> reduced;  // reduced index -> offset in x

  // `items` is the address of the output's item 0.
  template <class Reducer, class Out, bool IS_LINEAR = false>
  DEVICE auto get_result(StateOf<Reducer> state, const ItemOf<Reducer>* items) const {
    return ReduceResult<Reducer, Out>::from_state(state, reduced_size, [&](u64 index) {
      return *make_cursor<IS_LINEAR, 1>(reduced, items, index, 0)[0];
    });
  }
};

// A split is `runs_per_split` whole runs, or `split_size` items of one run.
struct RowParams {
  ReduceAxes<> axes;
  i64 run_count, run_length, index_stride;
  StridedIndexer<2> runs;  // run -> offset in x and first reduced index
  i64 runs_per_split, splits_per_run, split_size;
  i64 log2_group_size, log2_threads_per_run;
};

// For outputs whose items lie in contiguous runs.
//   LANES          the lanes that read consecutive vectors of a run, at most WARP_SIZE
//   HAS_MANY_RUNS  whether an output has more than one run
// Grid: x covers the outputs, with one group of consecutive threads each; (y, z) is the split.
template <class Reducer, class Out, int LANES, bool HAS_MANY_RUNS>
__global__ void __launch_bounds__(MAX_BLOCK_THREADS,
                                  get_row_launch_bound(sizeof(ItemOf<Reducer>), HAS_MANY_RUNS))
    reduce_rows(const ItemOf<Reducer>* __restrict__ x, Out* first,
                SecondResult<Reducer, Out>* second, StateOf<Reducer>* partials, RowParams params) {
  // Short rows are never split, and a constant group size matters most to them.
  constexpr bool IS_SHORT = LANES < WARP_SIZE && !HAS_MANY_RUNS;
  const auto& axes = params.axes;
  const u32 log2_group_size = IS_SHORT ? LOG2<LANES> : params.log2_group_size;
  const u32 log2_threads_per_run = !HAS_MANY_RUNS      ? log2_group_size
                                   : LANES < WARP_SIZE ? LOG2<LANES>
                                                       : params.log2_threads_per_run;
  const u32 group_size = 1 << log2_group_size;
  const u32 thread_rank = threadIdx.x & (group_size - 1);
  const u32 rank_in_run = thread_rank & ((1 << log2_threads_per_run) - 1);
  const u32 threads_per_run = 1u << log2_threads_per_run;
  const i64 output = u64(blockIdx.x) * u32(MAX_BLOCK_THREADS >> log2_group_size) +
                     (threadIdx.x >> log2_group_size);
  const bool is_active = output < axes.column_count;
  const bool is_split = !IS_SHORT && partials;
  const auto offsets = axes.kept.get_offsets(output);
  x += axes.input_offset + offsets[0];

  Run<ItemOf<Reducer>> run = {x, is_active ? u32(params.run_length) : 0, 0, params.index_stride};
  if (is_split) {
    const i64 split_start =
        (HAS_MANY_RUNS ? get_split_index() % u32(params.splits_per_run) : get_split_index()) *
        params.split_size;
    run.items += split_start;
    run.length =
        is_active ? clamp_split_size(split_start, params.split_size, params.run_length) : 0;
    run.first_index = split_start * params.index_stride;
  }

  StateOf<Reducer> states[1] = {Reducer::get_identity()};
  auto& state = states[0];
  if constexpr (HAS_MANY_RUNS) {
    // runs_per_split is a multiple of the loop's stride, so a warp does not diverge.
    const i64 first_run = get_split_index() / u32(params.splits_per_run) * params.runs_per_split;
#pragma unroll 1
    for (u32 k = thread_rank >> log2_threads_per_run; k < u32(params.runs_per_split);
         k += group_size >> log2_threads_per_run) {
      const auto run_offsets = params.runs.get_offsets(first_run + k);
      const auto run_state = reduce_run<Reducer, LANES>(
          {run.items + run_offsets[0], first_run + k < params.run_count ? run.length : 0,
           run.first_index + run_offsets[1], run.index_stride},
          rank_in_run, threads_per_run);
      state = Reducer::merge_states(state, run_state);
    }
  } else {
    state = reduce_run<Reducer, LANES>(run, rank_in_run, threads_per_run);
  }
  state = reduce_warp<Reducer>(state, HAS_MANY_RUNS ? group_size : LANES);
  reduce_group<Reducer>(states,
                        {threadIdx.x, thread_rank / WARP_SIZE, group_size / WARP_SIZE, WARP_SIZE});

  if (thread_rank || !is_active) return;
  if (is_split) partials[get_split_index() * axes.column_count + output] = state;
  else store_results({axes.get_result<Reducer, Out>(state, x)}, first, second, offsets[1]);
}

struct ColumnParams {
  ReduceAxes<> axes;
  i64 split_size;
  i64 result_stride;  // between the outputs of a column
};

// For outputs that are contiguous in x, and with WIDTH = 1 for any strides.
//   WIDTH       the outputs of a column, which one vector load covers
//   BATCH_SIZE  the loads in flight per thread
//   IS_LINEAR   whether the reduced axes merge into one
// Grid: x covers the columns with column blocks (thread_group.cuh); (y, z) is the split.
template <class Reducer, class Out, int WIDTH, int BATCH_SIZE, bool IS_LINEAR>
__global__ void __launch_bounds__(MAX_BLOCK_THREADS, MIN_RESIDENT_BLOCKS)
    reduce_columns(const ItemOf<Reducer>* __restrict__ x, Out* first,
                   SecondResult<Reducer, Out>* second, StateOf<Reducer>* partials,
                   ColumnParams params) {
  const auto& [axes, split_size, result_stride] = params;
  const ThreadGroup group = get_column_group();
  const i64 column = get_column_index();
  const i64 split_start = get_split_index() * split_size;
  const i64 first_index = split_start + group.thread_rank;
  const bool is_active = column < axes.column_count;
  const u32 vector_count =
      is_active ? clamp_split_size(split_start, split_size, axes.reduced_size) : 0;
  const auto offsets = axes.kept.get_offsets(column);
  x += axes.input_offset + offsets[0];

  ThreadAccumulator<Reducer, WIDTH> accumulator;
  Vector<ItemOf<Reducer>, WIDTH> batch[BATCH_SIZE];
  u32 iteration = 0;
  visit_batches<decltype(accumulator)::IS_IDEMPOTENT>(
      batch, make_cursor<IS_LINEAR, BATCH_SIZE>(axes.reduced, x, first_index, group.size),
      group.get_range(BATCH_SIZE, vector_count), [&](ThreadRange) {
        accumulator.accumulate_batch(batch, iteration);
        iteration += BATCH_SIZE;
      });

  auto states = make_vector<WIDTH>([&](int k) {
    return group.thread_rank < vector_count ? accumulator.get_state(k, first_index, group.size)
                                            : Reducer::get_identity();
  });
  reduce_group<Reducer>(states.items, group);

  if (group.thread_rank || !is_active) return;
  if (partials) {
    store_vector(partials + (get_split_index() * axes.column_count + column) * WIDTH, states);
    return;
  }
  ReduceResult<Reducer, Out> results[WIDTH];
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) {
    results[k] = axes.get_result<Reducer, Out, IS_LINEAR>(states[k], x + k);
  }
  store_results(results, first, second, offsets[1], WIDTH == 1 ? 1 : result_stride);
}

template <int WIDTH> struct StridedOutputParams {
  ReduceAxes<> axes;
  // From a column to each of its outputs, in x and in the results. Columns may overlap.
  i64 item_offsets[WIDTH], result_offsets[WIDTH];
};

// For many outputs that are not vector-aligned. A thread amortizes its address arithmetic over
// WIDTH distant outputs, so that a warp's scalar loads still coalesce.
// Grid: one thread per column. There are no splits.
template <class Reducer, class Out, int WIDTH, bool IS_LINEAR>
__global__ void __launch_bounds__(MAX_BLOCK_THREADS, MIN_RESIDENT_BLOCKS)
    reduce_strided_outputs(const ItemOf<Reducer>* __restrict__ x, Out* first,
                           SecondResult<Reducer, Out>* second, StateOf<Reducer>*,
                           StridedOutputParams<WIDTH> params) {
  const ReduceAxes<>& axes = params.axes;
  const i64 column = u64(blockIdx.x) * MAX_BLOCK_THREADS + threadIdx.x;
  if (column >= axes.column_count) return;
  const auto offsets = axes.kept.get_offsets(column);
  x += axes.input_offset + offsets[0];

  ThreadAccumulator<Reducer, WIDTH> accumulator;
  auto cursor = make_cursor<IS_LINEAR, 1>(axes.reduced, x, 0, 1);
  accumulate_vectors(accumulator, axes.reduced_size, [&](int) {
    const auto items = cursor[0];
    cursor.advance_batch();
    return make_vector<WIDTH>([&](int k) { return items[params.item_offsets[k]]; });
  });
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) {
    store_results({axes.get_result<Reducer, Out, IS_LINEAR>(accumulator.get_state(k, 0, 1),
                                                            x + params.item_offsets[k])},
                  first, second, offsets[1] + params.result_offsets[k]);
  }
}

struct TileParams {
  TileShape shape;
  i64 input_offset;
  // An output's item k is at item_offset + k * item_stride from its lowest address.
  i64 item_offset, item_stride;
};

// For inner axes that are too short, misaligned or reversed for vector loads. A block loads a tile
// into shared memory and reduces it there.
//   IS_ROWS  whether item_stride is 1; one thread then reduces each row
// Grid: one block per `outer_per_tile` outer indices. There are no splits.
template <class Reducer, class Out, bool IS_ROWS>
__global__ void __launch_bounds__(TILE_THREADS)
    reduce_tiles(const ItemOf<Reducer>* __restrict__ x, Out* first,
                 SecondResult<Reducer, Out>* second, StateOf<Reducer>*, TileParams params) {
  const TileShape& shape = params.shape;
  const u32 outer_stride = shape.outer_stride;
  const u32 inner_size = IS_ROWS ? 1 : shape.inner_size;
  const i32 item_stride = IS_ROWS ? 1 : params.item_stride;
  const i64 first_outer = blockIdx.x * shape.outer_per_tile;
  const u32 outer_count = clamp_split_size(first_outer, shape.outer_per_tile, shape.outer_size);
  const u32 output_count = outer_count * inner_size;
  const auto tile =
      load_tile(x + params.input_offset + first_outer * outer_stride,
                (outer_count - 1) * outer_stride + u32(shape.reduced_size) * inner_size)
          .skip_items(IS_ROWS ? 0 : params.item_offset);

  const auto reduce_outputs = [&](u32 length, u32 log2_lanes) {
    // Shuffles need whole warps, so excess lanes recompute the last output.
    const u32 end = log2_lanes ? (output_count << log2_lanes) + get_lane_id() : output_count;
#pragma unroll 1
    for (u32 k = threadIdx.x; k < end; k += TILE_THREADS) {
      const u32 output = log2_lanes ? min(k >> log2_lanes, output_count - 1) : k;
      const auto items =
          tile.skip_items(IS_ROWS ? output * outer_stride : shape.get_column_start(output));
      const auto state = IS_ROWS
                             ? reduce_tile_row<Reducer>(items, length)
                             : reduce_tile_column<Reducer>(items, length, item_stride, log2_lanes);
      if (k != output << log2_lanes) continue;
      const auto load_item = [=](u32 index) { return items[index * item_stride]; };
      store_results({ReduceResult<Reducer, Out>::from_state(state, length, load_item)}, first,
                    second, first_outer * inner_size + output);
    }
  };
  // The shortest lengths are common, and constants spare them a length test per output.
  if (shape.reduced_size == 2) reduce_outputs(2, 0);
  else if (shape.reduced_size == 3) reduce_outputs(3, 0);
  else if (shape.reduced_size == 4) reduce_outputs(4, 0);
  else if (IS_ROWS || !shape.log2_lanes_per_output) reduce_outputs(shape.reduced_size, 0);
  else reduce_outputs(shape.reduced_size, shape.log2_lanes_per_output);
}

// A short reduced axis that the first kernel treated as kept, so that each split has `extent`
// states per output. Index i in the state at coordinate c means i * index_scale + c * index_stride.
struct DeferredAxis {
  i64 extent, state_stride, index_scale, index_stride;
  i64 remainder;  // the trailing items that the first kernel did not read
};

template <int RANK> struct PartialParams {
  ReduceAxes<3, RANK> axes;
  i64 state_count;  // per output
  DeferredAxis deferred;
};

template <class Reducer> constexpr bool is_arg_reduce = false;
template <class T, bool LARGEST, class Index>
constexpr bool is_arg_reduce<ArgReduce<T, LARGEST, Index>> = true;

// Merges `partials` into the results. RANK bounds the number of kept and of reduced axes.
// Grid: x covers the outputs with column blocks.
template <class Reducer, class Out, int RANK>
__global__ void __launch_bounds__(MAX_BLOCK_THREADS, MIN_RESIDENT_BLOCKS)
    reduce_partials(const ItemOf<Reducer>* __restrict__ x, Out* first,
                    SecondResult<Reducer, Out>* second,
                    const StateOf<Reducer>* __restrict__ partials, PartialParams<RANK> params) {
  const auto& [axes, state_count, deferred] = params;
  const ThreadGroup group = get_column_group();
  const bool is_active = get_column_index() < axes.column_count;
  const auto offsets = axes.kept.get_offsets(get_column_index());
  x += axes.input_offset + offsets[0];

  StateOf<Reducer> states[1] = {Reducer::get_identity()};
  auto& state = states[0];
  const u32 end = is_active ? state_count : 0;
#pragma unroll 4
  for (u32 k = group.thread_rank; k < end; k += group.size) {
    const u32 coordinate = k % u32(deferred.extent);
    auto partial = partials[(k - coordinate) * axes.column_count + offsets[2] +
                            coordinate * deferred.state_stride];
    if constexpr (is_arg_reduce<Reducer>) {
      using Index = decltype(partial.index);
      if (partial.index != ALL_BITS<Index>) {
        partial.index = partial.index * Index(deferred.index_scale) +
                        Index(coordinate * deferred.index_stride);
      }
    }
    state = Reducer::merge_states(state, partial);
  }
#pragma unroll 1
  for (i64 index = axes.reduced_size - deferred.remainder + group.thread_rank;
       is_active && index < axes.reduced_size; index += group.size) {
    state = Reducer::merge_states(
        state, Reducer::make_state(x[axes.reduced.get_offsets(index)[0]], index));
  }
  reduce_group<Reducer>(states, group);

  if (group.thread_rank || !is_active) return;
  store_results({axes.template get_result<Reducer, Out>(state, x)}, first, second, offsets[1]);
}

}  // namespace cuops::reduce
