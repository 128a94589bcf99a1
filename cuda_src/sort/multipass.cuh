// The rows of a multi-pass sort, divided into tiles, and the workspace that its kernels share.
#pragma once
#include "sort/row_layout.cuh"

namespace cuops::sort {

constexpr int MAX_LISTS = 8;

// The start of the workspace, zeroed before each sort.
struct SortCounters {
  u64 is_sample_sort;            // which of the two algorithms sorts these rows
  u64 varying_bits;              // of the keys, in any row
  u64 list_sizes[MAX_LISTS];     // row_count << 32 | tile_count
  u32 next_tile_ids[MAX_LISTS];  // one for each pass
  u32 next_select_tile_id;       // for the radix select
};

// An entry of a work list. A row's tiles have consecutive numbers.
struct RowExtent {
  i64 start;  // in the pass buffers
  i64 length;
  i64 output_offset;
  i64 first_rank;  // of its first result; nonzero only for a bucket of a longer row
  i64 first_tile;
};

struct LocatedRow : RowExtent {
  i64 index, input_offset;
  i64 index_base;  // added to the indices that are written
};

struct RowTile {
  i64 index;  // within the row
  int size;
};

struct TiledRowsParams {
  i64 count;  // of rows with one `length`; 0 if a kernel appends the rows to a work list
  i64 length, tiles_per_row, tile_size;
  i64 log2_interleaved_rows;  // rows that share sectors along a leading axis alternate tiles
  i64 output_length;          // only results of a lower rank are written
  i64 is_preloaded;           // whether the input and its indices are in the second pass buffer
  i64 descending, is_in_place, is_sample_sort, list_index;
  i64 column_length;  // if nonzero, a listed row starts at column * column_length + its first index
  RowLayout input, output;
  i64 summary_bytes;  // of each row's histograms or splitters
  // In bytes, from the start of the workspace.
  i64 summaries_offset, look_back_offset, list_offset, tile_rows_offset;
};

struct SortWorkspace {
  char* base;

  template <class T> DEVICE T* get_array(i64 offset) const {
    return reinterpret_cast<T*>(base + offset);
  }

  DEVICE SortCounters& get_counters() const { return *get_array<SortCounters>(0); }

  template <class Summary>
  DEVICE Summary& get_summary(const TiledRowsParams& rows, i64 row_index) const {
    return *get_array<Summary>(rows.summaries_offset + row_index * rows.summary_bytes);
  }

  DEVICE i64 count_rows(const TiledRowsParams& rows) const {
    return rows.count ? rows.count : get_counters().list_sizes[rows.list_index] >> 32;
  }

  // 0 if the other algorithm was chosen.
  DEVICE u32 count_tiles(const TiledRowsParams& rows) const {
    if (get_counters().is_sample_sort != rows.is_sample_sort) return 0;
    if (!rows.count) return get_counters().list_sizes[rows.list_index];
    const i64 shift = rows.log2_interleaved_rows;
    return ((((rows.count - 1) >> shift) + 1) << shift) * rows.tiles_per_row;
  }

  DEVICE LocatedRow locate_row(const TiledRowsParams& rows, i64 index) const {
    if (rows.count) {
      const RowExtent extent = {index * rows.length, rows.length, rows.output.get_row_offset(index),
                                0, index * rows.tiles_per_row};
      return {extent, index, rows.input.get_row_offset(index), 0};
    }
    const RowExtent extent = get_array<RowExtent>(rows.list_offset)[index];
    if (rows.column_length) {
      const i64 column = extent.start / rows.column_length;
      const i64 first = extent.start - column * rows.column_length;
      return {extent, index, rows.input.get_row_offset(column) + first * rows.input.stride, first};
    }
    return {extent, index, extent.start * rows.input.stride, rows.is_preloaded ? 0 : extent.start};
  }

  // Returns false for the tile ids that only pad the last group of interleaved rows.
  DEVICE bool locate_tile(const TiledRowsParams& rows, u32 tile_id, LocatedRow& row,
                          RowTile& tile) const {
    if (rows.count) {
      const u32 shift = rows.log2_interleaved_rows;
      const u32 tiles_per_row = rows.tiles_per_row;
      const u32 group_tile = tile_id >> shift;
      row = locate_row(rows, (group_tile / tiles_per_row << shift) + tile_id % (1 << shift));
      tile.index = group_tile % tiles_per_row;
    } else {
      row = locate_row(rows, get_array<u32>(rows.tile_rows_offset)[tile_id]);
      tile.index = tile_id - row.first_tile;
    }
    tile.size = min(rows.tile_size, row.length - tile.index * rows.tile_size);
    return !rows.count || row.index < rows.count;
  }

  // Locates the next unclaimed tile of `pass`. Returns false if there is none.
  DEVICE bool claim_tile(const TiledRowsParams& rows, i64 pass, LocatedRow& row,
                         RowTile& tile) const {
    const u32 tile_count = count_tiles(rows);
    while (tile_count) {
      const u32 tile_id = atomicAdd(&get_counters().next_tile_ids[pass], 1);
      if (tile_id >= tile_count) break;
      if (locate_tile(rows, tile_id, row, tile)) return true;
    }
    return false;
  }

  // Appends a row to the work list, and returns its index << 32 | its first tile.
  DEVICE u64 append_row(const TiledRowsParams& rows, RowExtent extent, u32 tile_count) const {
    const u64 entry =
        atomicAdd(&get_counters().list_sizes[rows.list_index], 1ull << 32 | tile_count);
    extent.first_tile = u32(entry);
    get_array<RowExtent>(rows.list_offset)[entry >> 32] = extent;
    return entry;
  }
};

}  // namespace cuops::sort
