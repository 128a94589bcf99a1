// Sorts the segments that fit in a tile, many at once, and enqueues the others for radix_sort.cu.
#include "sort/row_tiles.cuh"
#include "sort/segment_heads.cuh"
#include "thread/fast_divisor.cuh"

namespace cuops::sort {

// The columns of an N-D operand, whose axis 0 has `row_count` elements. A group of `group_size`
// short columns shares one tile, as if they were concatenated. The results are contiguous.
// RowLayout, PaddedRows and `enqueue_rows` call any sorted sequence a row, so a row of `input` is
// a column here.
struct ColumnParams {
  RowLayout input;
  i64 row_count, column_count, group_size, group_count;
  FastDivisor<u32> row_divisor;  // divides by `row_count`, or gives 0 if `group_size` is 1
};

// One thread per offset sets its bit in the zeroed `head_bitmap`, so that empty segments cost
// nothing later, and enqueues its segment if that is longer than `max_short_length`. The grid's y
// axis runs over the columns, and has at least `group_size` blocks.
__global__ void classify_segments(const i64* offsets, u32* head_bitmap,
                                  const SortWorkspace workspace, i64 segment_count,
                                  i64 max_short_length, const ColumnParams columns,
                                  const TiledRowsParams rows) {
  const i64 segment = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 start = offsets[min(segment, segment_count)];
  const i64 length = offsets[min(segment + 1, segment_count)] - start;
  // The last offset is a head too: it terminates the last segment.
  if ((length || segment == segment_count) && blockIdx.y < columns.group_size) {
    const u64 bit = blockIdx.y * columns.row_count + start;
    atomicOr(&head_bitmap[bit / 32], 1u << bit % 32);
  }
  const i64 long_length = length > max_short_length ? length : 0;
  // `enqueue_rows` needs the whole warp, so a lane without a long segment passes the length 0.
  if (!__any_sync(FULL_WARP_MASK, long_length > 0)) return;
  for (i64 column = blockIdx.y; column < columns.column_count; column += gridDim.y) {
    const i64 output_offset = start * columns.column_count + column;
    enqueue_rows(workspace, rows, {column * columns.row_count + start, long_length, output_offset});
  }
}

// Each block sorts the short segments that begin in its `items_per_block` elements, a multiple of
// 32 below the tile size, into `values` and `indices`. The rest of the tile is for the last
// segment, which usually ends after those elements. BLOCKS blocks fit on a multiprocessor.
template <class T, int THREADS, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    sort_short_segments(const T* x, T* values, i64* indices, const u32* head_bitmap, i64 stride,
                        i64 items_per_block, i64 descending) {
  __shared__ SegmentHeads<THREADS> heads;
  auto& sorter = get_dynamic_storage<BlockSort<T, THREADS>>();
  heads.load_bitmap(head_bitmap + blockIdx.x * (items_per_block / 32));
  heads.for_each_batch(items_per_block, [&](int begin, int end) {
    const i64 start = blockIdx.x * items_per_block + begin;
    const auto rows = PaddedRows::make_single(end - begin);
    load_tile(sorter.values, rows.length, [&](i64 slot) { return x[(start + slot) * stride]; });
    sorter.sort_rows(rows, descending, SegmentBatch<THREADS>{heads, begin});
    sorter.for_each_rank(rows, rows.length, [&](i64 rank, u32 slot) {
      values[start + rank] = sorter.values[slot];
      indices[start + rank] = start + slot;
    });
    __syncthreads();
  });
}

// `sort_short_segments` for one tile of one column group; `indices` may be null. Consecutive blocks
// take the same rows, so that they share sectors while those are cached.
template <class T, int THREADS, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    sort_short_columns(const T* x, T* values, i64* indices, const u32* head_bitmap,
                       const ColumnParams columns, i64 items_per_block, i64 descending) {
  __shared__ SegmentHeads<THREADS> heads;
  auto& sorter = get_dynamic_storage<BlockSort<T, THREADS>>();
  const u32 tile = blockIdx.x / u32(columns.group_count);
  const i64 first_column = blockIdx.x % u32(columns.group_count) * columns.group_size;
  const i64 first_row = tile * items_per_block;
  const i64 group_size = min(columns.group_size, columns.column_count - first_column);
  const int item_count = min(items_per_block, group_size * columns.row_count - first_row);
  const i64 first_offset = columns.input.get_row_offset(first_column);
  heads.load_bitmap(head_bitmap + first_row / 32);
  heads.for_each_batch(item_count, [&](int begin, int end) {
    const auto rows = PaddedRows::make_single(end - begin);
    // The column is relative to the group. A group of several columns has one tile.
    const auto get_column = [&](u32 slot) { return columns.row_divisor.divide(begin + slot); };
    const auto get_row = [&](u32 slot, u32 column) {
      return first_row + (begin + slot - column * u32(columns.row_count));
    };
    if (group_size == 1) {
      const T* items = x + first_offset + (first_row + begin) * columns.input.stride;
      const auto load_item = [&](i64 slot) { return items[slot * columns.input.stride]; };
      load_tile(sorter.values, rows.length, load_item);
    } else {
      load_tile(sorter.values, rows.length, [&](u32 slot) {
        const u32 column = get_column(slot);
        const i64 offset = columns.input.get_row_offset(first_column + column);
        return x[offset + get_row(slot, column) * columns.input.stride];
      });
    }
    sorter.sort_rows(rows, descending, SegmentBatch<THREADS>{heads, begin});
    sorter.for_each_rank(rows, rows.length, [&](u32 rank, u32 slot) {
      const u32 column = get_column(rank);
      const i64 target = get_row(rank, column) * columns.column_count + first_column + column;
      values[target] = sorter.values[slot];
      if (indices) indices[target] = get_row(slot, column);
    });
    __syncthreads();
  });
}

}  // namespace cuops::sort
