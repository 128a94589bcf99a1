// Top-k of short rows, with a group of lanes per row. Longer segments are enqueued.
#include "topk/group_select.cuh"
#include "warp/fill.cuh"

namespace cuops::topk {

constexpr int SHORT_ROW_THREADS = 128;

// If `is_enqueued`, appends the segment to a work list and reserves its summary tiles. The order of
// a list varies between runs, but the results do not. All 32 lanes must make the call.
template <class T>
DEVICE void enqueue_segments(const RowSource<T>& rows, bool is_enqueued, i64 segment, Row<T> row) {
  const auto& params = rows.params;
  i64 tile_count = 0;
  ListEntry entry = {segment, 0};
  if (is_enqueued && row.length >= params.min_summarized_length) {
    tile_count = ((rows.get_misalignment(row) + row.length - 1) >> params.log2_tile_size) + 1;
    entry.first_tile = atomicAdd(&rows.get_counters().tile_count, tile_count);
  }
#pragma unroll
  for (i64 row_set = MEDIUM_SEGMENTS; row_set <= LONG_SEGMENTS; ++row_set) {
    const bool is_in_set =
        is_enqueued && (row.length > params.max_medium_length) == (row_set == LONG_SEGMENTS);
    const u32 lanes = __ballot_sync(FULL_WARP_MASK, is_in_set);
    if (!lanes) continue;
    const u64 first =
        shuffle_from(get_lane_id() ? 0 : atomicAdd(&rows.get_list_size(row_set), __popc(lanes)), 0);
    if (is_in_set) rows.get_list(row_set)[first + __popc(lanes & get_lower_lanes_mask())] = entry;
  }
  fill_ranges(rows.template get_array<ListEntry>(params.tile_rows_offset) + entry.first_tile,
              tile_count, entry);
}

// Writes the results of a warp's 2^log2_rows rows in vectors of N. To coalesce the stores,
// consecutive lanes take consecutive ranks of one row, or else one rank of consecutive rows.
template <int N, int K, class T>
DEVICE void store_results(const Row<T>* rows, const u16* selected, u32 log2_rows,
                          const TopkParams& params, T* values, i64* indices) {
  const u32 k = params.k;
  const u32 log2_vectors = 32 - __clz(k / N - 1);  // per row
  const bool is_row_major = N > 1 || params.output_stride == 1;
  const u32 row_shift = is_row_major ? log2_vectors : 0;
  const u32 rank_shift = is_row_major ? 0 : log2_rows;
#pragma unroll(N > 1 ? 1 : 2)
  for (u32 id = get_lane_id(); id < 1 << (log2_rows + log2_vectors); id += WARP_SIZE) {
    const u32 group = id >> row_shift & ((1 << log2_rows) - 1);
    const u32 rank = (id >> rank_shift & ((1 << log2_vectors) - 1)) * N;
    const Row<T> row = rows[group];
    if (rank >= k || row.output_offset < 0) continue;
    const u16* row_selected = selected + (group << (5 - log2_rows)) * K;
    const auto sources = load_vector<N>(row_selected + (rank < u32(row.length) ? rank : 0));
    Vector<T, N> result_values;
    Vector<i64, N> result_indices;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const bool is_valid = rank + j < u32(row.length);
      result_values[j] =
          is_valid ? row.items[sources[j] * params.stride] : from_bits<T>(params.padding_bits);
      result_indices[j] = is_valid ? row.index_base + sources[j] : -1;
    }
    const i64 offset = row.output_offset + rank * (N > 1 ? 1 : params.output_stride);
    store_vector(values + offset, result_values);
    store_vector(indices + offset, result_indices);
  }
}

// Writes `values` and `indices` for the rows of `row_set`, over which the lane groups of any grid
// stride. K, a power of two, is at least min(k, MAX_THREAD_K).
template <class T, int K>
__global__ void __launch_bounds__(SHORT_ROW_THREADS)
    select_short_rows(const T* x, const i64* offsets, char* workspace, T* values, i64* indices,
                      const TopkParams params, i64 row_set) {
  constexpr int WARP_COUNT = SHORT_ROW_THREADS / WARP_SIZE;
  __shared__ Row<T> block_rows[SHORT_ROW_THREADS];
  __shared__ alignas(16) u16 block_selected[SHORT_ROW_THREADS * K];
  Row<T>* warp_rows = block_rows + get_warp_id() * WARP_SIZE;
  u16* warp_selected = block_selected + get_warp_id() * WARP_SIZE * K;

  const RowSource<T> rows{x, offsets, workspace, params};
  const u32 log2_rows = 5 - params.log2_lanes;  // per warp
  const u32 group = get_lane_id() >> params.log2_lanes;
  const bool is_first_lane = get_lane_id() == group << params.log2_lanes;
  const i64 row_count = rows.count_rows(row_set);
  const i64 grid_rows = i64(gridDim.x) * WARP_COUNT << log2_rows;

  for (i64 first = (i64(blockIdx.x) * WARP_COUNT + get_warp_id()) << log2_rows; first < row_count;
       first += grid_rows) {
    bool is_active = first + group < row_count;
    const i64 row_index = is_active ? rows.get_entry(row_set, first + group).row : 0;
    Row<T> row = rows[row_index];
    if (offsets && row_set == ALL_ROWS) {
      const bool is_long = is_active && row.length > params.max_short_length;
      if (__any_sync(FULL_WARP_MASK, is_long)) {
        enqueue_segments(rows, is_long && is_first_lane, row_index, row);
      }
      is_active &= !is_long;
    }
    if (!is_active) {
      row.length = 0;
      row.output_offset = -1;
    }
    if (is_first_lane) warp_rows[group] = row;
    store_vector(warp_selected + get_lane_id() * K, select_indices<K>(row, params));
    __syncwarp();

    if (K >= 4 && params.output_stride == 1 && params.k % 4 == 0) {
      store_results<4, K>(warp_rows, warp_selected, log2_rows, params, values, indices);
    } else {
      store_results<1, K>(warp_rows, warp_selected, log2_rows, params, values, indices);
    }
    __syncwarp();
  }
}

}  // namespace cuops::topk
