// The rows that top-k kernels process: axis slices of a dense array, or segments.
#pragma once
#include "thread/strided_indexer.cuh"

namespace cuops::topk {

struct TopkParams {
  i64 row_count, k, largest;
  i64 padding_bits;   // of the value that pads the results of a segment shorter than k
  i64 stride;         // between the items of a row
  i64 length;         // of a dense row
  i64 output_stride;  // between the results of a row
  i64 log2_lanes;     // that process one short row
  // short_rows.cu appends a longer segment to the medium or the long work list.
  i64 max_short_length, max_medium_length;
  i64 min_summarized_length;  // summaries.cu stores the chunk and tile extrema of such a row
  i64 log2_chunk_size, log2_tile_size;  // items per entry of the two summary levels
  i64 tiles_per_row;                    // for dense rows
  // In bytes, from the start of the workspace. The two work lists hold a ListEntry per segment, and
  // `tile_rows` holds, for each summary tile, the ListEntry of its segment.
  i64 medium_list_offset, long_list_offset, tile_rows_offset, chunk_extrema_offset;
  i64 tile_extrema_offset;    // negative if there is no tile summary
  StridedIndexer<2> indexer;  // from a dense row's index to its items and its results
};

// The `row_set` that a launch processes: every row, or the segments in one work list.
enum : i64 { ALL_ROWS, MEDIUM_SEGMENTS, LONG_SEGMENTS };

// The start of the workspace for segments, zeroed before the first launch.
struct WorkCounters {
  u64 tile_count;     // the summary tiles reserved so far
  u64 list_sizes[2];  // of MEDIUM_SEGMENTS and LONG_SEGMENTS
};

// A row, and the index of its first summary tile.
struct ListEntry {
  i64 row, first_tile;
};

template <class T> struct alignas(16) Row {
  const T* items;
  i64 length;
  i64 output_offset;
  i64 index_base;  // the index that is reported for its first item
};

// Locates the rows and the workspace arrays, for dense rows and segments alike.
template <class T> struct RowSource {
  const T* x;
  const i64* offsets;  // null for a dense array
  char* workspace;
  const TopkParams& params;

  template <class Item> DEVICE Item* get_array(i64 offset) const {
    return reinterpret_cast<Item*>(workspace + offset);
  }
  DEVICE WorkCounters& get_counters() const { return *get_array<WorkCounters>(0); }
  DEVICE ListEntry* get_list(i64 row_set) const {
    return get_array<ListEntry>(row_set == MEDIUM_SEGMENTS ? params.medium_list_offset
                                                           : params.long_list_offset);
  }
  DEVICE u64& get_list_size(i64 row_set) const {
    return get_counters().list_sizes[row_set - MEDIUM_SEGMENTS];
  }

  DEVICE i64 count_rows(i64 row_set) const {
    return row_set == ALL_ROWS ? params.row_count : get_list_size(row_set);
  }
  DEVICE ListEntry get_entry(i64 row_set, i64 index) const {
    return row_set == ALL_ROWS ? ListEntry{index, index * params.tiles_per_row}
                               : get_list(row_set)[index];
  }

  DEVICE Row<T> operator[](i64 row) const {
    if (offsets) {
      const i64 start = offsets[row];
      return {x + start * params.stride, offsets[row + 1] - start, row * params.k, start};
    }
    const auto starts = params.indexer.get_offsets(row);
    return {x + starts[0], params.length, starts[1], 0};
  }

  // The number of items between the previous 16-byte boundary and the row. With indices counted
  // from that boundary, every multiple of the vector width is aligned. A strided row has no vector
  // loads, and gets 0.
  DEVICE u32 get_misalignment(const Row<T>& row) const {
    return params.stride == 1 ? u64(row.items) % 16 / sizeof(T) : 0;
  }
};

}  // namespace cuops::topk
