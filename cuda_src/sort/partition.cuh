// One stable 256-way partition of long rows, with one tile per block and one read (Onesweep).
#pragma once
#include "block/scan.cuh"
#include "sort/look_back.cuh"

namespace cuops::sort {

// The Index type of a keys-only sort.
struct NoIndex {};

// A row to read. If `indices` is null, its elements are numbered from 0.
template <class T, class Index> struct PassInput {
  const T* values;
  i64 stride;
  const Index* indices;
};

// A row to write: a pass buffer if `indices` is set, and otherwise the results, where `values` may
// be null.
template <class T, class Index> struct PassOutput {
  T* values;
  i64 stride;
  Index* indices;
  i64* result_indices;
  i64 index_base;
};

// A double buffer, as byte offsets in the workspace.
struct PassBufferParams {
  i64 values[2], indices[2];

  template <class T, class Index>
  DEVICE PassOutput<T, Index> get_output(u32 pass, SortWorkspace workspace, i64 start) const {
    return {workspace.get_array<T>(pass % 2 ? values[1] : values[0]) + start, 1,
            workspace.get_array<Index>(pass % 2 ? indices[1] : indices[0]) + start};
  }

  template <class T, class Index>
  DEVICE PassInput<T, Index> get_input(u32 pass, SortWorkspace workspace, const T* x,
                                       const TiledRowsParams& rows, const LocatedRow& row) const {
    if (!pass && !rows.is_preloaded) return {x + row.input_offset, rows.input.stride};
    const auto previous = get_output<T, Index>(pass - 1, workspace, row.start);
    return {previous.values, 1, previous.indices};
  }
};

// One tile's work in a pass.
template <class T, class Index, class Count> struct PassTile {
  PassInput<T, Index> input;
  PassOutput<T, Index> output;
  RowTile tile;
  const Count* histogram;  // of the whole row
  LookBack<Count> look_back;
};

// The lanes whose `bit` is zero or nonzero as this lane's is. C++ takes 3 times the instructions.
DEVICE u32 match_bit(u32 bit) {
  u32 lanes;
  asm volatile(
      "{ .reg .pred set; setp.ne.u32 set, %1, 0;"
      "  vote.sync.ballot.b32 %0, set, 0xFFFFFFFF; @!set not.b32 %0, %0; }"
      : "=r"(lanes)
      : "r"(bit));
  return lanes;
}

// The lanes that hold this lane's bin. Unlike match.any, ballots take constant time.
DEVICE u32 match_bin(u32 bin) {
  u32 lanes = FULL_WARP_MASK;
#pragma unroll
  for (int bit = 1; bit < BINS; bit *= 4) {
    const u32 low = match_bit(bin & bit);
    const u32 high = match_bit(bin & 2 * bit);
    asm("lop3.b32 %0, %0, %1, %2, 0x80;" : "+r"(lanes) : "r"(low), "r"(high));  // three-way AND
  }
  return lanes;
}

// The shared memory of a pass, and its steps. A Classifier assigns elements to bins:
//   get_item_bin(k, value)     the bin of the thread's item k
//   record_bin(slot, bin)      is called when an item of `bin` moves to `slot`
//   get_slot_bin(slot, value)  the bin of the value in `slot`
//   get_unordered_mask(work)   bit k: whether the warp's items k may enter a bin in any order
//   get_ranked_bin(rank)       the bin that has `rank` bins before it in the output
template <class T, class Index, class Count, int ITEMS> struct BlockPartition {
  using Tile = WarpStripedTile<ITEMS>;
  static constexpr int SIZE = Tile::SIZE;
  static constexpr bool HAS_INDICES = !is_same<Index, NoIndex>;

  alignas(16) int store_count;          // how many slots are written to the output
  Count scatter_offsets[BINS];          // from a slot to its index in the output row
  u32 cursors[BINS / WARP_SIZE][BINS];  // each warp's count per bin, and then its last slot there
  T values[SIZE];                       // grouped by bin, so that stores are coalesced
  Index indices[HAS_INDICES ? SIZE : 1];

  // From the output index `limit` on, nothing of this thread's bin or a later one is written. Two
  // calls must be separated by a barrier.
  template <class Classifier>
  DEVICE void partition_tile(const PassTile<T, Index, Count>& work, Count limit,
                             const Classifier& classifier) {
    const auto& [input, output, shared_tile, histogram, look_back] = work;
    const RowTile tile = shared_tile;
    if (threadIdx.x == 0) store_count = tile.size;
    T items[ITEMS];
    u32 bins[ITEMS];
    Tile::load(items, input.values, input.stride, tile);
    const u32 unordered_mask =
        !HAS_INDICES && tile.size == SIZE ? classifier.get_unordered_mask(work) : 0;
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) bins[k] = classifier.get_item_bin(k, items[k]);
    if (tile.size < SIZE) {  // a row's last tile: padding sorts last, and no tile reads its count
      const u32 last_bin = classifier.get_ranked_bin(BINS - 1);
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) bins[k] = Tile::is_valid(tile, k) ? bins[k] : last_bin;
    }
    const bool is_active = __any_sync(FULL_WARP_MASK, Tile::is_valid(tile, 0));

    // Counts are published before the slower ranking, so that later tiles seldom wait.
    const u32 thread_bin = classifier.get_ranked_bin(threadIdx.x);
    const u32 count = count_bins(bins, is_active, thread_bin);
    if (tile.index) look_back.publish_count(look_back.AGGREGATE, count);
    const u32 first_slot = scan_cursors(thread_bin, count);

    u32(&slots)[ITEMS] = bins;
    if (is_active) {
      u32* warp_cursors = cursors[get_warp_id()];
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        const u32 bin = bins[k];
        slots[k] = unordered_mask & 1 << k ? atomicAdd(&warp_cursors[bin], 1) + 1
                                           : rank_item(warp_cursors[bin], bin);
        __syncwarp();
        classifier.record_bin(slots[k], bin);
      }
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) values[slots[k]] = items[k];
    }
    Index item_indices[ITEMS];
    load_indices(item_indices, input.indices, tile);  // in flight during the look-back
    const Count prefix = tile.index ? look_back.sum_predecessors()
                                    : scan_block_exclusive<BINS>(histogram[thread_bin]).prefix;
    look_back.publish_count(look_back.PREFIX, prefix + count);
    scatter_offsets[thread_bin] = prefix - first_slot;
    if (prefix + count > limit) {
      atomicMin(&store_count, int(first_slot + max(limit, prefix) - prefix));
    }
    if (HAS_INDICES && is_active) {
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) indices[slots[k]] = item_indices[k];
    }
    __syncthreads();
    store_tile(output, store_count, classifier);
  }

 private:
  // Returns the tile's count for `thread_bin`.
  DEVICE u32 count_bins(const u32 (&bins)[ITEMS], bool is_active, u32 thread_bin) {
    u32* counts = cursors[get_warp_id()];
#pragma unroll
    for (int k = 0; k < BINS; k += WARP_SIZE) counts[k + get_lane_id()] = 0;
    __syncwarp();
    if (is_active) {
#pragma unroll
      for (const u32 bin : bins) atomicAdd(&counts[bin], 1);
    }
    __syncthreads();
    u32 count = 0;
#pragma unroll
    for (const auto& warp_counts : cursors) count += warp_counts[thread_bin];
    return count;
  }

  // Turns the counts into cursors, and returns the first slot of `thread_bin`.
  DEVICE u32 scan_cursors(u32 thread_bin, u32 count) {
    const u32 first_slot = scan_block_exclusive<BINS>(count).prefix;
    u32 last_slot = first_slot - 1;
#pragma unroll
    for (auto& warp_cursors : cursors) {
      const u32 warp_count = warp_cursors[thread_bin];
      warp_cursors[thread_bin] = last_slot;
      last_slot += warp_count;
    }
    __syncthreads();
    return first_slot;
  }

  // Returns the slot of this lane's item, in lane order within its bin.
  static DEVICE u32 rank_item(u32& cursor, u32 bin) {
    const u32 peers = match_bin(bin);
    const u32 inclusive_peers = peers & (2 * get_lower_lanes_mask() + 1);
    const u32 slot = cursor + __popc(inclusive_peers);
    __syncwarp();
    if (inclusive_peers == peers) cursor = slot;
    return slot;
  }

  static DEVICE void load_indices(Index (&items)[ITEMS], const Index* row, RowTile tile) {
    if constexpr (HAS_INDICES) {
      if (row) return Tile::load(items, row, 1, tile);
      const Index first_index = Tile::get_first_index(tile);
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) items[k] = first_index + k * WARP_SIZE;
    }
  }

  template <class Classifier>
  DEVICE void store_tile(PassOutput<T, Index> output, int size, const Classifier& classifier) {
    // At most one iteration. The loop keeps the compiler from holding the slots in registers.
#pragma unroll 1
    for (int start = 0; start < size; start += SIZE) {
      const int first_slot = start + threadIdx.x;
      T items[ITEMS];
      Count targets[ITEMS];
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        const int slot = first_slot + k * BINS;
        items[k] = values[slot];
        targets[k] = scatter_offsets[classifier.get_slot_bin(slot, items[k])] + slot;
      }
      const auto scatter_items = [&](auto* row, auto get_item) {
        __builtin_assume(__isGlobal(row));
        if (output.stride == 1 && size == SIZE) {
#pragma unroll
          for (int k = 0; k < ITEMS; ++k) row[targets[k]] = get_item(k);
        } else {
#pragma unroll
          for (int k = 0; k < ITEMS; ++k) {
            if (k * BINS < size - first_slot) row[targets[k] * output.stride] = get_item(k);
          }
        }
      };
      if (output.values) scatter_items(output.values, [&](int k) { return items[k]; });
      if constexpr (HAS_INDICES) {
        const auto get_index = [&](int k) { return indices[first_slot + k * BINS]; };
        const auto get_result_index = [&](int k) { return output.index_base + get_index(k); };
        if (output.indices) scatter_items(output.indices, get_index);
        else scatter_items(output.result_indices, get_result_index);
      }
    }
  }
};

}  // namespace cuops::sort
