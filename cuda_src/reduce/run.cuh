// Reduces a run of contiguous items with a group of consecutive threads and 16-byte loads.
#pragma once
#include "reduce/batches.cuh"
#include "thread/accumulators.cuh"
#include "warp/reduce.cuh"

namespace cuops::reduce {

constexpr int RUN_BATCH_SIZE = 4;  // loads in flight per thread

// Item k has the reduced index first_index + k * index_stride.
template <class T> struct Run {
  const T* items;
  u32 length;
  i64 first_index, index_stride;

  DEVICE LinearCursor<const Vector<T>> get_cursor(ThreadRange range) const {
    return {reinterpret_cast<const Vector<T>*>(items) + range.first_vector, range.vector_stride,
            range.batch_stride};
  }
};

// A ThreadAccumulator that sums four bytes per instruction.
template <class T> struct ByteSum {
  using Word = If<is_signed_integer<T>, i32, u32>;
  Word total = 0;

  DEVICE void accumulate_batch(const Vector<T> (&batch)[RUN_BATCH_SIZE], u32) {
#pragma unroll
    for (int k = 0; k < 4 * RUN_BATCH_SIZE; ++k) {
      Word word = bit_cast<Vector<Word>>(batch[k / 4])[k % 4];
      if constexpr (is_same<T, bool>) {
        // Each nonzero byte becomes 1: its high bit is set already, or by the addition.
        word = ((word & 0x7F7F7F7F) + 0x7F7F7F7F | word) >> 7 & 0x01010101;
      }
      total = __dp4a(word, Word(0x01010101), total);
    }
  }
  DEVICE i64 get_merged_state() const { return total; }
};

// Reduces a thread's range of a run that consists of aligned vectors.
template <class Reducer, int LANES> struct AlignedRunReducer {
  using T = typename Reducer::Item;
  using Accumulator = ThreadAccumulator<Reducer, FULL_WIDTH<T>>;

  static DEVICE typename Reducer::State reduce_range(Run<T> run, ThreadRange range) {
    If<sizeof(T) == 1 && !Accumulator::IS_IDEMPOTENT, ByteSum<T>, Accumulator> accumulator;
    Vector<T> batch[RUN_BATCH_SIZE];
    visit_batches<Accumulator::IS_IDEMPOTENT>(
        batch, run.get_cursor(range), range,
        [&](ThreadRange) { accumulator.accumulate_batch(batch, 0); });
    return accumulator.get_merged_state();
  }
};

// The main loop records only the batch in which the thread's extremum last changed. The lanes that
// tie with the extremum of all LANES then search that batch for the index.
template <class T, bool LARGEST, class Index, int LANES>
struct AlignedRunReducer<ArgReduce<T, LARGEST, Index>, LANES> {
  using Reducer = ArgReduce<T, LARGEST, Index>;
  using MinMaxOp = PackedMinMax<T, LARGEST>;
  using Word = typename MinMaxOp::Word;
  using Batch = Words<16>[RUN_BATCH_SIZE];  // as Vector<T>, each byte would occupy a register
  static constexpr int WIDTH = FULL_WIDTH<T>;
  static constexpr int WORD_COUNT = MinMaxOp::template WORD_COUNT<WIDTH>;  // per vector

  struct WordReducer {
    using State = Word;
    static DEVICE Word merge_states(Word a, Word b) { return MinMaxOp::combine_words(a, b); }
  };

  static DEVICE typename Reducer::State reduce_range(Run<T> run, ThreadRange range) {
    Batch batch;
    Word thread_extremum = MinMaxOp::get_identity();
    u32 batch_start = range.first_vector;
    visit_batches<true>(batch, run.get_cursor(range), range, [&](ThreadRange current) {
      const Word previous = thread_extremum;
#pragma unroll
      for (int w = 0; w < RUN_BATCH_SIZE * WORD_COUNT; ++w) {
        thread_extremum = MinMaxOp::combine_words(thread_extremum, get_word(batch, w));
      }
      thread_extremum = MinMaxOp::combine_elements(thread_extremum);
      batch_start =
          MinMaxOp::select_if_tied(previous, thread_extremum, batch_start, current.first_vector);
    });

    const Word extremum = reduce_warp<WordReducer>(thread_extremum, LANES);
    range.first_vector = batch_start;
    if (!range.has_vector(0) || MinMaxOp::select_if_tied(thread_extremum, extremum, 0u, 1u)) {
      return Reducer::get_identity();
    }
    // The last batch is still in registers; any other is reloaded.
    if (batch_start + range.batch_stride < range.end) {
      load_batch<true, true>(batch, run.get_cursor(range), range);
    }
    const u32 batch_item =
        MinMaxOp::HOLDS_NAN && MinMaxOp::select_if_equal(extremum, extremum, 0u, 1u)
            ? find_first_tie<true>(batch, extremum)
            : find_first_tie<false>(batch, extremum);
    const u32 run_item = (batch_start + batch_item / WIDTH * LANES) * WIDTH + batch_item % WIDTH;
    return {MinMaxOp::get_key(extremum),
            Index(run.first_index) + run_item * Index(run.index_stride)};
  }

  static DEVICE Word get_word(const Batch& batch, int w) {
    return MinMaxOp::get_word(bit_cast<Vector<T>>(batch[w / WORD_COUNT]), w % WORD_COUNT);
  }

  // The index in `batch` of the first item that equals `extremum`, or of the first NaN if IS_NAN.
  template <bool IS_NAN> static DEVICE u32 find_first_tie(const Batch& batch, Word extremum) {
    u32 packed_indices = MinMaxOp::pack_count(u32(RUN_BATCH_SIZE * WIDTH));
#pragma unroll
    for (int w = RUN_BATCH_SIZE * WORD_COUNT - 1; w >= 0; --w) {
      const Word word = get_word(batch, w);
      const u32 index = MinMaxOp::pack_count(u32(w * MinMaxOp::ELEMENTS_PER_WORD));
      packed_indices = IS_NAN ? MinMaxOp::select_if_equal(word, word, packed_indices, index)
                              : MinMaxOp::select_if_equal(word, extremum, index, packed_indices);
    }
    if constexpr (!MinMaxOp::IS_PACKED) return packed_indices;
    return min(MinMaxOp::unpack_count(packed_indices, 0),
               MinMaxOp::unpack_count(packed_indices, 1) + 1);
  }
};

// The number of the `length` items that precede the first 16-byte boundary.
template <class T> DEVICE u32 count_head_items(const T* items, u32 length) {
  return min(length, (0 - u32(reinterpret_cast<u64>(items))) % 16 / u32(sizeof(T)));
}

// One thread's partial state for a run of any alignment. `thread_count`, a power of two, is LANES
// or a number of whole warps, which alternate over the batches. All 32 lanes must make each call.
template <class Reducer, int LANES, class T = typename Reducer::Item>
DEVICE auto reduce_run(Run<T> run, u32 thread_rank, u32 thread_count) {
  const auto [items, length, first_index, index_stride] = run;
  const u32 head_size = count_head_items(items, length);
  const u32 vector_count = (length - head_size) / FULL_WIDTH<T>;
  const u32 body_size = vector_count * FULL_WIDTH<T>;
  const u32 lane = thread_rank % LANES;
  auto state = AlignedRunReducer<Reducer, LANES>::reduce_range(
      {items + head_size, body_size, first_index + head_size * index_stride, index_stride},
      {(thread_rank - lane) * RUN_BATCH_SIZE + lane, lane, LANES, RUN_BATCH_SIZE * thread_count,
       vector_count});
  // The unaligned head and tail.
#pragma unroll 1
  for (u32 k = thread_rank; k < length - body_size; k += thread_count) {
    const u32 item = k < head_size ? k : k + body_size;
    state = Reducer::merge_states(
        state, Reducer::make_state(items[item], first_index + item * index_stride));
  }
  return state;
}

}  // namespace cuops::reduce
