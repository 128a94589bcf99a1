// Stores results that have one row per input row.
#pragma once
#include "segment/merge_path.cuh"

namespace cuops::segment {

// Stores one lane's columns of `out`, which is contiguous. With IS_MIRRORED, its rows are numbered
// from the last. Storage is a WarpStorage whose entries have a member `results`.
template <class Policy, class T, bool IS_MIRRORED = false> struct RowWriter {
  using Index = typename Policy::Index;
  using Items = Vector<T, Policy::WIDTH>;
  static constexpr int ROWS_PER_LANE = Policy::ROWS_PER_LANE;

  const Partition<Policy>& partition;
  T* out;

  DEVICE void store_row(Index source_row, Items results) const {
    if constexpr (IS_MIRRORED) source_row = Index(partition.path.row_count - 1) - source_row;
    if constexpr (Policy::IS_NARROW) store_vector(out + i64(source_row) * Policy::WIDTH, results);
    else partition.store_result(out, source_row, partition.vector, results);
  }

  // Stores the rows of [start, end) that are in the tile at `tile_start`. `get_results(k)` is
  // called for each of this lane's rows, from the first, or with IS_DESCENDING from the last. It
  // may read the storage entry of row k.
  template <bool IS_DESCENDING, class Storage, class Generator>
  DEVICE void store_tile(Storage& storage, Index tile_start, Index start, Index end,
                         Generator get_results) const {
    const u32 lane = get_lane_id();
    const auto store_if_in_range = [&](Index row, const Items& results) {
      if (partition.is_active && Bits<Index>(row - start) < end - start) {
        store_row(partition.get_source_row(row), results);
      }
    };
#pragma unroll
    for (int step = 0; step < ROWS_PER_LANE; ++step) {
      const int k = IS_DESCENDING ? ROWS_PER_LANE - 1 - step : step;
      const Items results = get_results(k);
      if constexpr (Policy::IS_NARROW) storage.entries[k][lane].results = results;
      else store_if_in_range(tile_start + partition.get_group() * ROWS_PER_LANE + k, results);
    }
    if constexpr (Policy::IS_NARROW) {  // a transposition in shared memory coalesces the stores
      __syncwarp();
      const auto* entries = &storage.get_entry(partition, lane);
#pragma unroll
      for (int k = 0; k < ROWS_PER_LANE; ++k) {
        store_if_in_range(tile_start + lane + k * WARP_SIZE,
                          entries[k * WARP_SIZE / ROWS_PER_LANE].results);
      }
    }
  }

  // Stores `fill` in this partition's share of the rows that belong to no segment.
  DEVICE void fill_dropped_rows(Items fill) const {
    const Index segment = partition.last_segment;
    if (Policy::ACCESS == INDIRECT && segment == partition.path.segment_count &&
        partition.is_active) {
      const Index start = select_max(partition.last_row, partition.get_diagonal_row(0, segment));
      const Index end = partition.get_diagonal_row(1, segment);
      const int stride = partition.get_group_count();
      for (Index row = start + partition.get_group(); row < end; row += stride) {
        store_row(partition.get_source_row(row), fill);
      }
    }
  }
};

}  // namespace cuops::segment
