// Sorts rows that fit in shared memory, as many per block as its tile holds.
#include "sort/row_access.cuh"

namespace cuops::sort {

template <class T> constexpr int LOAD_WIDTH = sizeof(T) == 8 ? 2 : 4;
constexpr int STORE_WIDTH = 2;  // 16 bytes of indices

struct ShortRowsParams {
  i64 count, length, log2_padded_length, try_bucket_sort, descending;
  RowAccessParams input, output;
};

template <class T, int THREADS, class Pattern>
DEVICE void load_rows(PaddedTile<T, THREADS>& tile, const T* x, Pattern pattern) {
  constexpr int BATCH = Pattern::BATCH;
  x += pattern.origin;
#pragma unroll 1
  for (int first = 0; first < pattern.count_accesses(); first += BATCH) {
    Vector<T, Pattern::WIDTH> vectors[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; ++k) vectors[k] = pattern.load(x, pattern[first + k]);
#pragma unroll
    for (int k = 0; k < BATCH; ++k) {
      const Access access = pattern[first + k];
      if (access.count) store_vector(&tile[access.slot], vectors[k]);
    }
  }
}

template <class T, int THREADS, class Pattern>
DEVICE void store_rows(BlockSort<T, THREADS>& sorter, T* values, i64* indices, PaddedRows rows,
                       Pattern pattern) {
  constexpr int WIDTH = Pattern::WIDTH;
  constexpr int BATCH = WIDTH < 4 ? 4 : 2;
#pragma unroll 1
  for (int first = 0; first < pattern.count_accesses(); first += BATCH) {
    Access accesses[BATCH];
    Vector<T, WIDTH> sorted_values[BATCH];
    Vector<i64, WIDTH> sorted_indices[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; ++k) {
      accesses[k] = pattern[first + k];
      const u32 slot = accesses[k].count ? accesses[k].slot : 0;
      const auto words = load_vector<WIDTH>(&sorter.words[slot]);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) {
        sorted_values[k][j] = sorter.values[rows.get_source_slot(words[j], slot)];
        sorted_indices[k][j] = words[j] & get_low_mask(rows.log2_size);
      }
    }
    const auto store_batch = [&](auto* output, const auto& vectors) {
      if (!output) return;
      output += pattern.origin;
#pragma unroll
      for (int k = 0; k < BATCH; ++k) pattern.store(output, accesses[k], vectors[k]);
    };
    store_batch(values, sorted_values);
    store_batch(indices, sorted_indices);
  }
}

// One block per tile of 32 * THREADS slots; BLOCKS fit on a multiprocessor. Writes `values` and
// `indices`, either of which may be null.
template <class T, int THREADS, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    sort_short_rows(const T* x, T* values, i64* indices, const ShortRowsParams params) {
  auto& sorter = get_dynamic_storage<BlockSort<T, THREADS>>();
  const i64 rows_per_tile = sorter.SLOTS >> params.log2_padded_length;
  const i64 first_row = blockIdx.x * rows_per_tile;
  const int row_count = min(rows_per_tile, params.count - first_row);
  const PaddedRows rows = {int(params.log2_padded_length), int(params.length), row_count,
                           bool(params.try_bucket_sort)};

  dispatch_pattern<THREADS, LOAD_WIDTH<T>>(params.input, first_row, rows, [&](auto pattern) {
    load_rows(sorter.values, x, pattern);
  });
  sorter.sort_rows(rows, params.descending);
  dispatch_pattern<THREADS, STORE_WIDTH>(params.output, first_row, rows, [&](auto pattern) {
    store_rows(sorter, values, indices, rows, pattern);
  });
}

}  // namespace cuops::sort
