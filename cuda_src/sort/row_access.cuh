// Access patterns between the padded rows of a block's tile and global memory. Each has
//   origin            this thread's base offset in global memory
//   count_accesses()  how many accesses each thread makes, BATCH of them at a time
//   operator[](k)     this thread's access k, to WIDTH consecutive elements of one row
//   load, store       which perform an access
#pragma once
#include "block/stable_sort.cuh"
#include "sort/row_layout.cuh"

namespace cuops::sort {

constexpr int LOG2_STRIDED_WIDTH = 2;

// The rows of the input or of the results. The period is the extent of the inner row axis.
struct RowAccessParams {
  RowLayout layout;
  i64 length;                 // shorter in results that keep only the start of each sorted row
  i64 width;                  // elements per access if the rows are contiguous, and otherwise 0
  i64 log2_interleaved_rows;  // across consecutive lanes
  i64 period;
  i64 clamped_period;  // small enough for a 32-bit FastDivisor, and at least a tile's row count
  FastDivisor<u32> length_divisor, period_divisor;
};

struct Access {
  int count;  // of valid elements; it may exceed WIDTH
  u32 slot;
  i64 offset;  // from the pattern's `origin`
};

// Aligned accesses that are either whole or empty.
template <int ELEMENTS> struct VectorPattern {
  static constexpr int WIDTH = ELEMENTS;

  template <class T> static DEVICE Vector<T, WIDTH> load(const T* x, Access access) {
    return access.count ? load_vector<WIDTH>(x + access.offset) : Vector<T, WIDTH>();
  }

  template <class T> static DEVICE void store(T* x, Access access, Vector<T, WIDTH> items) {
    if (access.count) store_vector(x + access.offset, items);
  }
};

// For contiguous rows that fill every slot.
template <int THREADS, int N> struct FullTilePattern : VectorPattern<N> {
  static constexpr int BATCH = THREAD_SLOTS / N;
  i64 origin = i64(blockIdx.x) * THREADS * THREAD_SLOTS + threadIdx.x * N;

  DEVICE int count_accesses() const { return BATCH; }

  DEVICE Access operator[](int k) const {
    return {N, (k * THREADS + threadIdx.x) * N, i64(k) * THREADS * N};
  }
};

// For any contiguous rows.
template <int THREADS, int N> struct ContiguousPattern : VectorPattern<N> {
  static constexpr int BATCH = N > 1 ? THREAD_SLOTS / N : 16;
  i64 origin;
  u32 size, row_padding;
  FastDivisor<u32> length_divisor;

  DEVICE ContiguousPattern(const RowAccessParams& params, i64 first_row, PaddedRows rows)
      : origin(first_row * params.length + threadIdx.x * N),
        size(rows.count * params.length),
        row_padding((1 << rows.log2_size) - params.length),
        length_divisor(params.length_divisor) {}

  DEVICE int count_accesses() const { return (size + THREADS * N - 1) / (THREADS * N); }

  DEVICE Access operator[](int k) const {
    const u32 element = (k * THREADS + threadIdx.x) * N;
    const u32 slot = element + length_divisor.divide(element) * row_padding;
    return {element < size ? N : 0, slot, i64(k) * THREADS * N};
  }
};

// For any strides. WIDTH elements share one row lookup, so a padded row has at least WIDTH slots.
template <int THREADS> struct StridedPattern {
  static constexpr int WIDTH = 1 << LOG2_STRIDED_WIDTH;
  static constexpr int BATCH = 4;
  const RowAccessParams& params;
  PaddedRows rows;
  i64 origin;
  u32 phase = 0;  // row + phase is a multiple of clamped_period where the outer row axis advances

  DEVICE StridedPattern(const RowAccessParams& params, i64 first_row, PaddedRows rows)
      : params(params), rows(rows), origin(params.layout.get_row_offset(first_row)) {
    if (params.period > 1) {
      phase = max(params.clamped_period - (params.period - first_row % params.period), 0ll);
    }
  }

  DEVICE int count_accesses() const { return THREAD_SLOTS / WIDTH; }

  // The indexer's arithmetic, on 32-bit indices within the tile.
  DEVICE Access operator[](int k) const {
    const u32 id = k * THREADS + threadIdx.x;
    const u32 row_mask = get_low_mask(params.log2_interleaved_rows);
    const u32 row = (id >> (rows.log2_size - LOG2_STRIDED_WIDTH) & ~row_mask) | (id & row_mask);
    const u32 index = (id >> params.log2_interleaved_rows) * WIDTH & get_low_mask(rows.log2_size);
    const auto& axes = params.layout.indexer.axes;
    const i64 offset = index * params.layout.stride + row * axes[0].strides[0] +
                       params.period_divisor.divide(row + phase) * axes[1].strides[0];
    const int count = row < rows.count ? max(int(params.length) - int(index), 0) : 0;
    return {count, row << rows.log2_size | index, offset};
  }

  template <class T> DEVICE Vector<T, WIDTH> load(const T* x, Access access) const {
    Vector<T, WIDTH> items;
    x += access.offset;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j, x += params.layout.stride) {
      items[j] = j < access.count ? *x : T();
    }
    return items;
  }

  template <class T> DEVICE void store(T* x, Access access, Vector<T, WIDTH> items) const {
    x += access.offset;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j, x += params.layout.stride) {
      if (j < access.count) *x = items[j];
    }
  }
};

// Calls `visit` with the cheapest pattern for `params`.
template <int THREADS, int WIDTH, class Visit>
DEVICE void dispatch_pattern(const RowAccessParams& params, i64 first_row, PaddedRows rows,
                             Visit visit) {
  const bool is_full = rows.count * int(params.length) == THREADS * THREAD_SLOTS;
  if (params.width == WIDTH && is_full) visit(FullTilePattern<THREADS, WIDTH>());
  else if (params.width == WIDTH) visit(ContiguousPattern<THREADS, WIDTH>(params, first_row, rows));
  else if (params.width) visit(ContiguousPattern<THREADS, 1>(params, first_row, rows));
  else visit(StridedPattern<THREADS>(params, first_row, rows));
}

}  // namespace cuops::sort
