// The first launch of a segmented top-k whose k is too large for long_rows.cu.
#include "block/stable_sort.cuh"
#include "sort/row_tiles.cuh"

namespace cuops::topk {

using namespace sort;

// One block per tile of each segment's k results pads that tile. A segment's first block also sorts
// it into `values` and `indices` if it fits in a tile, and otherwise enqueues it in `sort_rows` for
// the radix sort. If that sort's input is preloaded, it is enqueued in `select_rows` for
// radix_select.cu too. BLOCKS fit on a multiprocessor.
template <class T, int THREADS, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    prepare_segments(const T* x, const i64* offsets, T* values, i64* indices,
                     const SortWorkspace workspace, i64 stride, i64 padding_bits,
                     const TiledRowsParams sort_rows, const TiledRowsParams select_rows) {
  auto& sorter = get_dynamic_storage<BlockSort<T, THREADS>>();
  const i64 k = sort_rows.output_length;
  const u32 blocks_per_segment = (k - 1) / sorter.SLOTS + 1;
  const u32 segment = blockIdx.x / blocks_per_segment;
  const i64 start = offsets[segment];
  const i64 length = offsets[segment + 1] - start;
  const i64 output_offset = segment * k;
  const i64 first_rank = i64(blockIdx.x % blocks_per_segment) * sorter.SLOTS;
  const i64 end_rank = min(first_rank + sorter.SLOTS, k);
  for (i64 rank = max(first_rank, length) + threadIdx.x; rank < end_rank; rank += THREADS) {
    values[output_offset + rank] = from_bits<T>(padding_bits);
    indices[output_offset + rank] = -1;
  }
  if (first_rank || !length) return;

  if (length > sorter.SLOTS) {
    RowExtent row = {start, threadIdx.x ? 0 : length, output_offset};
    if (sort_rows.is_preloaded) {
      enqueue_rows(workspace, select_rows, row);
      row = {output_offset, min(row.length, k), output_offset};
    }
    return enqueue_rows(workspace, sort_rows, row);
  }
  const auto rows = PaddedRows::make_single(length);
  load_tile(sorter.values, rows.length, [&](i64 slot) { return x[(start + slot) * stride]; });
  sorter.sort_rows(rows, sort_rows.descending);
  sorter.for_each_rank(rows, min(length, k), [&](i64 rank, u32 slot) {
    values[output_offset + rank] = sorter.values[slot];
    indices[output_offset + rank] = start + slot;
  });
}

}  // namespace cuops::topk
