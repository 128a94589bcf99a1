// How blocks claim and load the tiles of a multi-pass sort, and how warps add rows to its lists.
#pragma once
#include "sort/multipass.cuh"
#include "warp/fill.cuh"

namespace cuops::sort {

constexpr int BINS = 256;  // a block has one thread for each

// Thread 0 calls `claim(work)` to describe the block's next tile, so that the other warps need not
// repeat its divisions. Returns null if `claim` returns false. This is also a barrier.
template <class Work, class Claim> DEVICE const Work* claim_block_work(Claim claim) {
  __shared__ Work work;
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && claim(work)) ? &work : nullptr;
}

// Appends each lane's `row` to the work list, unless it is empty, and zeroes its summary. All 32
// lanes must make the call.
DEVICE void enqueue_rows(SortWorkspace workspace, const TiledRowsParams& rows, RowExtent row) {
  if (!__any_sync(FULL_WARP_MASK, row.length > 0)) return;
  const u32 tile_count = row.length ? (row.length - 1) / rows.tile_size + 1 : 0;
  const u64 entry = row.length ? workspace.append_row(rows, row, tile_count) : 0;
  const u32 row_index = entry >> 32;
  fill_ranges(workspace.get_array<u32>(rows.tile_rows_offset) + u32(entry), tile_count, row_index);
  fill_ranges(&workspace.get_summary<u64>(rows, row_index), tile_count ? rows.summary_bytes / 8 : 0,
              0ull);
}

// A tile in a warp-striped layout, with ITEMS elements per thread.
template <int ITEMS> struct WarpStripedTile {
  static constexpr int SIZE = BINS * ITEMS;

  static DEVICE int get_first_slot() { return get_warp_id() * ITEMS * WARP_SIZE + get_lane_id(); }
  static DEVICE i64 get_first_index(RowTile tile) { return tile.index * SIZE + get_first_slot(); }
  static DEVICE bool is_valid(RowTile tile, int k) {
    return k * WARP_SIZE < tile.size - get_first_slot();
  }

  template <class T>
  static DEVICE void load(T (&items)[ITEMS], const T* row, i64 stride, RowTile tile,
                          T padding = T()) {
    __builtin_assume(__isGlobal(row));  // or the compiler would test each access's address space
    const T* input = row + get_first_index(tile) * stride;
    if (stride == 1 && tile.size == SIZE) {
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) items[k] = input[k * WARP_SIZE];
    } else {
#pragma unroll
      for (int k = 0; k < ITEMS; ++k, input += WARP_SIZE * stride) {
        items[k] = is_valid(tile, k) ? *input : padding;
      }
    }
  }
};

}  // namespace cuops::sort
