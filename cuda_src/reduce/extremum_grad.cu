// The gradient of amin, amax and aminmax: the items tied with an extremum divide its gradient
// equally. EXTREMUM_COUNT is 2 for aminmax, and otherwise 1 with null second operands. Each
// extremum must be the true extremum of its items. `result` has the shape of x.
#include "reduce/thread_group.cuh"
#include "reduce/tiles.cuh"

namespace cuops::reduce {

// Bit flags. One launch does both if the reduced axes are not split.
enum Stage { COUNT = 1, WRITE = 2, COUNT_AND_WRITE = COUNT | WRITE };

template <int RANK> struct GradParams {
  i64 column_count, reduced_size, split_size;  // in vectors
  // column -> offsets in x, the result, and each extremum followed by its gradient
  StridedIndexer<6, RANK> kept;
  StridedIndexer<1, RANK> reduced_in_x, reduced_in_result;
  i64 operand_strides[4];  // between consecutive outputs, in each extremum and its gradient
};

// Counts one thread's ties. A vector of WIDTH items belongs to OUTPUT_COUNT outputs: WIDTH or 1.
template <class T, int WIDTH, int OUTPUT_COUNT> struct TieCounter {
  using MinMaxOp = PackedMinMax<T, true>;  // ties do not depend on the direction
  using Word = typename MinMaxOp::Word;
  using Items = Vector<T, WIDTH>;
  static constexpr int WORD_COUNT = MinMaxOp::template WORD_COUNT<WIDTH>;
  static constexpr int ELEMENTS_PER_WORD = WIDTH == 1 ? 1 : MinMaxOp::ELEMENTS_PER_WORD;
  Items extrema;
  u32 packed_counts[OUTPUT_COUNT == 1 ? 1 : WORD_COUNT] = {};

  DEVICE void load_extrema(const T* extremum, i64 stride) {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) extrema[k] = extremum[k % OUTPUT_COUNT * stride];
  }

  template <class Value>
  DEVICE Value select_word(Items items, int w, Value if_tied, Value otherwise) const {
    return MinMaxOp::select_if_tied(MinMaxOp::get_word(items, w), MinMaxOp::get_word(extrema, w),
                                    if_tied, otherwise);
  }

  DEVICE void count_ties(Items items) {
#pragma unroll
    for (int w = 0; w < WORD_COUNT; ++w) {
      packed_counts[OUTPUT_COUNT == 1 ? 0 : w] +=
          select_word(items, w, MinMaxOp::pack_count(1u), 0u);
    }
  }

  DEVICE i32 get_count(int output) const {
    const u32 word = packed_counts[output / ELEMENTS_PER_WORD];
    const u32 count = MinMaxOp::unpack_count(word, output % ELEMENTS_PER_WORD);
    return OUTPUT_COUNT == 1 && ELEMENTS_PER_WORD == 2 ? count + MinMaxOp::unpack_count(word, 1)
                                                       : count;
  }

  DEVICE Items select_if_tied(Items items, Items if_tied, Items otherwise) const {
    using PackedItems = Vector<Bits<Vector<T, ELEMENTS_PER_WORD>>, WORD_COUNT>;
    auto selected = bit_cast<PackedItems>(otherwise);
#pragma unroll
    for (int w = 0; w < WORD_COUNT; ++w) {
      selected[w] = select_word<Word>(items, w, bit_cast<PackedItems>(if_tied)[w], selected[w]);
    }
    return bit_cast<Items>(selected);
  }
};

// Counts the ties of each output, then writes the gradient. A thread without a tie writes zeros
// and does not reread x. With splits, a COUNT launch passes `total_counts` (initially zero) and
// one `tie_flags` entry per thread to a WRITE launch; integer atomics keep that deterministic.
//   WIDTH, OUTPUT_COUNT    as in TieCounter
//   BATCH_SIZE, IS_LINEAR  as in reduce_columns
//   RANK                   the bound on the number of kept and of reduced axes
// Grid: x covers the columns with column blocks (thread_group.cuh); (y, z) is the split.
template <class T, int EXTREMUM_COUNT, int WIDTH, int OUTPUT_COUNT, int BATCH_SIZE, bool IS_LINEAR,
          int RANK>
__global__ void __launch_bounds__(MAX_BLOCK_THREADS)
    compute_extremum_grad(const T* __restrict__ x, const T* extremum, const T* grad,
                          const T* second_extremum, const T* second_grad, T* __restrict__ result,
                          u64* total_counts, bool* tie_flags, i64 stage, GradParams<RANK> params) {
  using Items = Vector<T, WIDTH>;
  using Float = Accumulate<T>;
  constexpr int COUNTERS_PER_COLUMN = EXTREMUM_COUNT * OUTPUT_COUNT;
  constexpr int LAST = EXTREMUM_COUNT - 1;
  const ThreadGroup group = get_column_group();
  const i64 column = get_column_index();
  const i64 split_start = get_split_index() * params.split_size;
  const i64 first_index = split_start + group.thread_rank;
  const bool is_active = column < params.column_count;
  ThreadRange range = group.get_range(
      BATCH_SIZE,
      is_active ? clamp_split_size(split_start, params.split_size, params.reduced_size) : 0);
  const auto offsets = params.kept.get_offsets(is_active ? column : 0);
  auto source = make_cursor<IS_LINEAR, BATCH_SIZE>(params.reduced_in_x, x + offsets[0],
                                                   first_index, group.size);

  TieCounter<T, WIDTH, OUTPUT_COUNT> ties[EXTREMUM_COUNT];
  ties[0].load_extrema(extremum + offsets[2], params.operand_strides[0]);
  if (EXTREMUM_COUNT == 2) {
    ties[LAST].load_extrema(second_extremum + offsets[4], params.operand_strides[2]);
  }

  // Count the ties of the thread, and then of its group.
  Items batch[BATCH_SIZE];
  i32 counts[COUNTERS_PER_COLUMN] = {};
  bool has_tie = false;
  if (stage & COUNT) {
    visit_batches<false>(batch, source, range, [&](ThreadRange current) {
#pragma unroll
      for (int k = 0; k < BATCH_SIZE * EXTREMUM_COUNT; ++k) {
        if (current.has_vector(k / EXTREMUM_COUNT)) {
          ties[k % EXTREMUM_COUNT].count_ties(batch[k / EXTREMUM_COUNT]);
        }
      }
    });
#pragma unroll
    for (int k = 0; k < COUNTERS_PER_COLUMN; ++k) {
      counts[k] = ties[k / OUTPUT_COUNT].get_count(k % OUTPUT_COUNT);
      has_tie |= counts[k] != 0;
    }
    reduce_group<SumOp<i32>, true>(counts, group);
  }
  if (!is_active) return;

  // Pass the counts from one launch to the next.
  if (stage != COUNT_AND_WRITE) {
    total_counts += column * COUNTERS_PER_COLUMN;
    tie_flags +=
        (i64(get_split_index()) * group.size + group.thread_rank) * params.column_count + column;
    if (stage == COUNT) {
      *tie_flags = has_tie;
#pragma unroll
      for (int k = 0; k < COUNTERS_PER_COLUMN; ++k) {
        if (group.thread_rank == 0 && counts[k]) atomicAdd(total_counts + k, u64(counts[k]));
      }
      return;
    }
    has_tie = *tie_flags;
  }

  // Compute the gradient of an item that ties with the first extremum, the second, or both.
  Items if_first = {};
  Items if_second = {};
  Items if_both = {};
  if (has_tie) {
    const auto divide_by_count = [&](T value, int counter) {
      return divide(convert<Float>(value),
                    stage == WRITE ? Float(total_counts[counter]) : Float(counts[counter]));
    };
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      const int output = k % OUTPUT_COUNT;
      const Float first =
          divide_by_count(grad[offsets[3] + output * params.operand_strides[1]], output);
      if_first[k] = convert<T>(first);
      if (EXTREMUM_COUNT == 1) continue;
      const Float second =
          divide_by_count(second_grad[offsets[5] + output * params.operand_strides[3]],
                          LAST * OUTPUT_COUNT + output);
      if_second[k] = convert<T>(second);
      if_both[k] = convert<T>(add(first, second));
    }
  }

  // Write the thread's range of the result.
  auto destination = make_cursor<IS_LINEAR, BATCH_SIZE>(
      params.reduced_in_result, result + offsets[1], first_index, group.size);
#pragma unroll 1
  for (; range.has_vector(0); range.first_vector += range.batch_stride) {
    Items values[BATCH_SIZE] = {};
    if (has_tie) {
      load_batch<false>(batch, source, range);
#pragma unroll
      for (int k = 0; k < BATCH_SIZE; ++k) {
        values[k] = ties[0].select_if_tied(batch[k], if_first, {});
        if (EXTREMUM_COUNT == 1) continue;
        values[k] = ties[LAST].select_if_tied(
            batch[k], ties[0].select_if_tied(batch[k], if_both, if_second), values[k]);
      }
    }
#pragma unroll
    for (int k = 0; k < BATCH_SIZE; ++k) {
      if (range.has_vector(k)) store_vector(destination[k], values[k]);
    }
    source.advance_batch();
    destination.advance_batch();
  }
}

struct TiledGradParams {
  TileShape shape;
  i64 operand_strides[4];  // between consecutive outputs, in each extremum and its gradient
};

// For contiguous x whose inner axis is too short or misaligned for vector accesses. A block loads
// a tile, each output's lanes overwrite its items with their gradient, and the block stores it.
// Grid: one block per `outer_per_tile` outer indices.
template <class T, int EXTREMUM_COUNT>
__global__ void __launch_bounds__(TILE_THREADS)
    compute_extremum_grad_tiled(const T* __restrict__ x, const T* extremum, const T* grad,
                                const T* second_extremum, const T* second_grad,
                                T* __restrict__ result, TiledGradParams params) {
  using Float = Accumulate<T>;
  const TileShape& shape = params.shape;
  const i64 first_outer = blockIdx.x * shape.outer_per_tile;
  const u32 outer_count = clamp_split_size(first_outer, shape.outer_per_tile, shape.outer_size);
  const u32 output_count = outer_count * u32(shape.inner_size);
  const i64 tile_start = first_outer * shape.outer_stride;
  const u32 tile_size = outer_count * u32(shape.outer_stride);
  const auto tile = load_tile(x + tile_start, tile_size);

  const auto overwrite_outputs = [&](bool is_row, u32 log2_lanes) {
    const u32 inner_size = is_row ? 1 : shape.inner_size;
    // Shuffles need whole warps, so excess lanes take part with no items.
    const u32 end = log2_lanes ? (output_count << log2_lanes) + get_lane_id() : output_count;
#pragma unroll 1
    for (u32 k = threadIdx.x; k < end; k += TILE_THREADS) {
      const u32 output = log2_lanes ? min(k >> log2_lanes, output_count - 1) : k;
      const u32 start = is_row ? output * u32(shape.outer_stride) : shape.get_column_start(output);
      const TileColumn<T> column(tile.skip_items(start),
                                 output == k >> log2_lanes ? shape.reduced_size : 0, inner_size,
                                 log2_lanes);
      const auto load_operand = [&](const T* operand, int n) {
        const i64 index = first_outer * inner_size + output;
        return convert<Float>(operand[index * params.operand_strides[n]]);
      };
      TieCounter<Float, 1, 1> ties[EXTREMUM_COUNT];
      Float grads[EXTREMUM_COUNT];
#pragma unroll
      for (int e = 0; e < EXTREMUM_COUNT; ++e) {
        ties[e].extrema[0] = load_operand(e ? second_extremum : extremum, 2 * e);
        grads[e] = load_operand(e ? second_grad : grad, 2 * e + 1);
      }
      T* item = column.first_item;
#pragma unroll 4
      for (u32 n = 0; n < column.length; ++n, item += column.stride) {
        for (auto& counter : ties) counter.count_ties({convert<Float>(*item)});
      }
#pragma unroll
      for (int e = 0; e < EXTREMUM_COUNT; ++e) {
        const i32 count = reduce_warp<SumOp<i32>>(ties[e].get_count(0), 1 << log2_lanes);
        grads[e] = divide(grads[e], Float(count));
      }
      item = column.first_item;
#pragma unroll 4
      for (u32 n = 0; n < column.length; ++n, item += column.stride) {
        const auto select_grad = [&](int e) {
          return ties[e].select_if_tied({convert<Float>(*item)}, {grads[e]}, {})[0];
        };
        *item = convert<T>(EXTREMUM_COUNT == 1
                               ? select_grad(0)
                               : add(select_grad(0), select_grad(EXTREMUM_COUNT - 1)));
      }
    }
  };
  // Constant arguments spare short rows the lane and stride arithmetic.
  const u32 log2_lanes = shape.log2_lanes_per_output;
  if (log2_lanes) overwrite_outputs(false, log2_lanes);
  else if (shape.inner_size != 1) overwrite_outputs(false, 0);
  else overwrite_outputs(true, 0);
  store_tile(tile, result + tile_start, tile_size);
}

}  // namespace cuops::reduce
