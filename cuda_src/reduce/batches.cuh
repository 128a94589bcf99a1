// Batched vector loads, which keep several loads per thread in flight.
#pragma once
#include "thread/strided_indexer.cuh"
#include "thread/vector.cuh"

namespace cuops::reduce {

// A cursor's element k is the address of vector k of the current batch.
template <class T> struct LinearCursor {
  T* address;
  i64 vector_stride, batch_stride;
  DEVICE T* operator[](int k) const { return address + k * vector_stride; }
  DEVICE void advance_batch() { address += batch_stride; }
};

template <class T, int RANK> struct IndexerCursor {
  const StridedIndexer<1, RANK>& indexer;
  T* base;
  i64 index, vector_stride, batch_stride;
  DEVICE T* operator[](int k) const {
    return base + indexer.get_offsets(index + k * vector_stride)[0];
  }
  DEVICE void advance_batch() { index += batch_stride; }
};

// A cursor over the indices first_index + k * index_stride. IS_LINEAR: `indexer` has one axis.
template <bool IS_LINEAR, int BATCH_SIZE, class T, int RANK>
DEVICE auto make_cursor(const StridedIndexer<1, RANK>& indexer, T* base, i64 first_index,
                        i64 index_stride) {
  if constexpr (IS_LINEAR) {
    const i64 stride = indexer.axes[0].strides[0];
    return LinearCursor<T>{base + first_index * stride, index_stride * stride,
                           BATCH_SIZE * index_stride * stride};
  } else {
    return IndexerCursor<T, RANK>{indexer, base, first_index, index_stride,
                                  BATCH_SIZE * index_stride};
  }
}

// The vectors that one thread reads. Its current batch has the indices
// first_vector + k * vector_stride that are below `end`.
struct ThreadRange {
  u32 first_vector;
  u32 lane;  // among the `vector_stride` threads whose batches interleave
  u32 vector_stride, batch_stride, end;

  DEVICE bool has_vector(int k) const { return first_vector + k * vector_stride < end; }
  // Uniform over the interleaved threads, because divergence would serialize their loads.
  DEVICE bool has_full_batch(int batch_size) const {
    return first_vector < end - min(end, batch_size * vector_stride - lane - 1);
  }
};

// Requires range.has_vector(0). Vectors past the end are copies of vector 0 if IS_IDEMPOTENT, and
// otherwise zeros.
template <bool IS_IDEMPOTENT, bool IS_FULL = false, class Items, int BATCH_SIZE, class Cursor>
DEVICE void load_batch(Items (&batch)[BATCH_SIZE], const Cursor& cursor, ThreadRange range) {
  using RawVector = Words<sizeof(Items)>;
#pragma unroll
  for (int k = 0; k < BATCH_SIZE; ++k) {
    const bool is_valid = IS_FULL || k == 0 || range.has_vector(k);
    RawVector words = {};
    if (is_valid || IS_IDEMPOTENT) {
      words = *reinterpret_cast<const RawVector*>(is_valid ? cursor[k] : cursor[0]);
    }
    batch[k] = bit_cast<Items>(words);
  }
}

// Loads each batch of `range` into `batch` and calls visit(range). The last one stays in `batch`.
template <bool IS_IDEMPOTENT, class Items, int BATCH_SIZE, class Cursor, class Visitor>
DEVICE void visit_batches(Items (&batch)[BATCH_SIZE], Cursor cursor, ThreadRange range,
                          Visitor visit) {
#pragma unroll 1
  while (range.has_full_batch(BATCH_SIZE)) {
    load_batch<IS_IDEMPOTENT, true>(batch, cursor, range);
    visit(range);
    range.first_vector += range.batch_stride;
    cursor.advance_batch();
  }
  if (range.has_vector(0)) {
    load_batch<IS_IDEMPOTENT>(batch, cursor, range);
    visit(range);
  }
}

// Accumulates the results of `count` calls to load_next(int), in unpadded batches of up to 4.
template <class Accumulator, class Loader>
DEVICE void accumulate_vectors(Accumulator& accumulator, u32 count, Loader load_next) {
  if (count & 1) accumulator.accumulate_batch(make_vector<1>(load_next).items, 0);
  if (count & 2) accumulator.accumulate_batch(make_vector<2>(load_next).items, count & 1);
#pragma unroll 1
  for (u32 iteration = count & 3; iteration < count; iteration += 4) {
    accumulator.accumulate_batch(make_vector<4>(load_next).items, iteration);
  }
}

}  // namespace cuops::reduce
