// Summaries of long rows for long_rows.cu: the extremum of each chunk, and of each tile of chunks.
// This is the only full pass over such a row, and it uses the whole GPU.
#include "block/reduce.cuh"
#include "topk/params.cuh"
#include "topk/range_keys.cuh"

namespace cuops::topk {

constexpr int SUMMARY_THREADS = 128;
constexpr int MAX_CHUNKS_PER_TILE = 8 * SUMMARY_THREADS;

// Writes both summary levels to the workspace. The blocks of any grid stride over the tiles.
template <class T>
__global__ void __launch_bounds__(SUMMARY_THREADS)
    summarize_rows(const T* x, const i64* offsets, char* workspace, T*, i64*,
                   const TopkParams params) {
  using K = Key<T>;
  __shared__ alignas(16) K keys[MAX_CHUNKS_PER_TILE];
  __shared__ u32 parent_start;  // the tile is the only parent range
  const RowSource<T> rows{x, offsets, workspace, params};
  const KeyOrder<T> order(params.largest);
  const int log2_fan_out = params.log2_tile_size - params.log2_chunk_size;
  const i64 tile_count =
      offsets ? rows.get_counters().tile_count : params.row_count * params.tiles_per_row;
  if (threadIdx.x == 0) parent_start = 0;
  __syncthreads();

  for (i64 tile = blockIdx.x; tile < tile_count; tile += gridDim.x) {
    const ListEntry entry = offsets
                                ? rows.template get_array<ListEntry>(params.tile_rows_offset)[tile]
                                : rows.get_entry(ALL_ROWS, u64(tile) / params.tiles_per_row);
    const Row<T> row = rows[entry.row];
    const i64 start =
        ((tile - entry.first_tile) << params.log2_tile_size) - rows.get_misalignment(row);
    if (start >= row.length) continue;  // dense rows have tiles for the largest misalignment
    const u32 begin = max(-start, 0ll);
    const u32 end = min(row.length - start, 1ll << params.log2_tile_size);
    const SummaryLevel<T, u32> items{row.items + start * params.stride, params.stride, begin, end};
    const CandidateRanges<u32> chunks(&parent_start, 1, log2_fan_out, params.log2_chunk_size, begin,
                                      end);
    load_range_keys<SUMMARY_THREADS>(items, chunks, order, keys);

    T* chunk_extrema =
        rows.template get_array<T>(params.chunk_extrema_offset) + (tile << log2_fan_out);
    K min_key = MAX_KEY<T>;
    for (u32 chunk = threadIdx.x; chunk < chunks.count; chunk += SUMMARY_THREADS) {
      chunk_extrema[chunk] = order.to_value(keys[chunk]);
      min_key = select_min(min_key, keys[chunk]);
    }
    min_key = reduce_block<MinOp<K>, SUMMARY_THREADS>(min_key);
    if (threadIdx.x == 0) {
      rows.template get_array<T>(params.tile_extrema_offset)[tile] = order.to_value(min_key);
    }
  }
}

// Writes the chunk summary of dense rows that are interleaved in memory. The threads of any grid
// stride over the chunks, and consecutive threads take the same chunk of consecutive rows.
template <class T>
__global__ void __launch_bounds__(SUMMARY_THREADS)
    summarize_columns(const T* x, const i64*, char* workspace, T*, i64*, const TopkParams params) {
  constexpr int BATCH = 8;
  const RowSource<T> rows{x, nullptr, workspace, params};
  const KeyOrder<T> order(params.largest);
  const u64 chunk_count = (((params.length - 1) >> params.log2_chunk_size) + 1) * params.row_count;
  for (u64 id = u64(blockIdx.x) * SUMMARY_THREADS + threadIdx.x; id < chunk_count;
       id += u64(gridDim.x) * SUMMARY_THREADS) {
    const i64 chunk = id / params.row_count;
    const i64 start = chunk << params.log2_chunk_size;
    const ListEntry entry = rows.get_entry(ALL_ROWS, id - chunk * params.row_count);
    const T* items = rows[entry.row].items + start * params.stride;
    i32 remaining = min(params.length - start, 1ll << params.log2_chunk_size);
    Key<T> min_key = MAX_KEY<T>;
    const auto accumulate_item = [&] {
      min_key = select_min(min_key, order.to_key(*items));
      items += params.stride;
    };
#pragma unroll 1
    for (; remaining >= BATCH; remaining -= BATCH) {
#pragma unroll
      for (int k = 0; k < BATCH; ++k) accumulate_item();
    }
#pragma unroll 1
    for (; remaining; --remaining) accumulate_item();
    const i64 first_chunk = entry.first_tile << (params.log2_tile_size - params.log2_chunk_size);
    rows.template get_array<T>(params.chunk_extrema_offset)[first_chunk + chunk] =
        order.to_value(min_key);
  }
}

}  // namespace cuops::topk
