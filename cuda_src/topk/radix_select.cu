// For a k too large for one block and far below the row's length: an MSD radix select finds the
// k-th key and compacts the selected elements in index order, for a stable sort to finish.
//
// Each tile of a row goes through one histogram phase per digit, and then a compaction phase. A
// phase needs the previous phase's results from all of the row's tiles. Blocks claim tiles from an
// atomic counter, phase by phase, so they wait only for running blocks. The first phase records the
// smallest key of each warp's batch, and later phases skip batches above the threshold.
#include "block/histogram.cuh"
#include "sort/row_tiles.cuh"
#include "topk/compaction.cuh"
#include "topk/keys.cuh"
#include "warp/reduce.cuh"

namespace cuops::topk {

using namespace sort;

constexpr int DIGIT_BITS = 11;
constexpr int RADIX = 1 << DIGIT_BITS;
constexpr int THREAD_DIGITS = RADIX / BINS;
constexpr int BATCH_ITEMS = 16;  // per thread
template <class T> constexpr int PASSES = (8 * sizeof(T) - 1) / DIGIT_BITS + 1;

// A row's summary, initially zero. A row has fewer than 2^32 items, including its padding.
template <class T> struct alignas(16) RowHistogram {
  u32 counts[PASSES<T>][RADIX];  // of the keys that share the k-th key's earlier digits
  u32 finished_tiles;            // summed over the phases
};

// How many of a tile's keys are below each digit of the latest pass, and below the next prefix.
struct alignas(16) TilePrefixes {
  u32 counts[RADIX + 1];
};

// The k-th key is in the 2^bits keys from `low`, and `quota` elements in that range are selected.
template <class T> struct Threshold {
  Key<T> low;
  u32 bits, quota;
  u32 digit;  // of `low`, in the latest pass
  bool selects_whole_range;

  DEVICE bool is_final() const { return !bits || selects_whole_range; }
  DEVICE Key<T> get_high() const { return low + ((Key<T>(1) << bits) - 1); }  // after one pass
  DEVICE u32 get_next_bits() const { return max(int(bits) - DIGIT_BITS, 0); }
};

template <class T> struct SelectTile {
  using Batch = WarpStripedTile<BATCH_ITEMS>;

  const T* items;
  i64 stride;
  RowTile tile;
  KeyOrder<T> order;
  RowHistogram<T>& row_histogram;
  TilePrefixes* row_prefixes;  // starting with the row's first tile
  Key<T>* batch_minima;        // starting with this warp's first batch

  // The fence pairs with the one in `signal_finished`.
  DEVICE void wait_for_tiles(u32 tile_count) const {
    if (threadIdx.x == 0) {
      const volatile u32& finished_tiles = row_histogram.finished_tiles;
      while (finished_tiles < tile_count) __nanosleep(100);
      __threadfence();
    }
    __syncthreads();
  }

  DEVICE void signal_finished() const {
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence();
    atomicAdd(&row_histogram.finished_tiles, 1);
  }

  DEVICE Threshold<T> find_threshold(int pass_count, u32 k) const {
    __shared__ Threshold<T> next_threshold;
    Threshold<T> threshold = {0, 8 * sizeof(T), k};
#pragma unroll 1
    for (int pass = 0; pass < pass_count && !threshold.is_final(); ++pass) {
      const u32 quota = threshold.quota;
      u32 end;
      const auto prefixes = scan_histogram<BINS, THREAD_DIGITS>(row_histogram.counts[pass], 0, end);
      if (prefixes[0] < quota && quota <= end) {
        u32 digit = threadIdx.x * THREAD_DIGITS - 1;
        u32 start = 0;
#pragma unroll
        for (const u32 prefix : prefixes.items) {
          if (prefix < quota) {
            ++digit;
            start = prefix;
          } else {
            end = min(end, prefix);
          }
        }
        const u32 bits = threshold.get_next_bits();
        next_threshold = {threshold.low + (Key<T>(digit) << bits), bits, quota - start, digit,
                          quota == end};
      }
      __syncthreads();
      threshold = next_threshold;
    }
    return threshold;
  }

  DEVICE void count_digits(Threshold<T> threshold, int pass) const {
    __shared__ alignas(16) u32 histogram[RADIX];
    store_vector(histogram + threadIdx.x * THREAD_DIGITS, Vector<u32, THREAD_DIGITS>());
    __syncthreads();
    const u32 shift = threshold.get_next_bits();
    u32 below_count = 0;
#pragma unroll 1
    for (u32 start = 0; start < tile.size; start += Batch::SIZE) {
      if (pass && get_batch_min(start) > threshold.get_high()) continue;
      T batch[BATCH_ITEMS];
      load_batch(batch, start);
      if (pass) {
#pragma unroll
        for (const T item : batch) {
          const Key<T> key = order.to_key(item);
          if (key < threshold.low) ++below_count;
          if (key - threshold.low <= threshold.get_high() - threshold.low) {
            atomicAdd(&histogram[(key - threshold.low) >> shift], 1);
          }
        }
      } else {
        Key<T> min_key = MAX_KEY<T>;
#pragma unroll
        for (const T item : batch) {
          min_key = select_min(min_key, order.to_key(item));
          atomicAdd(&histogram[order.to_key(item) >> shift], 1);
        }
        min_key = reduce_warp<MinOp<Key<T>>>(min_key);
        if (get_lane_id() == 0) get_batch_min(start) = min_key;
      }
    }
    below_count = scan_block_exclusive<BINS>(below_count).total;
    for (int digit = threadIdx.x; digit < RADIX; digit += BINS) {
      if (histogram[digit]) atomicAdd(&row_histogram.counts[pass][digit], histogram[digit]);
    }
    u32* prefixes = row_prefixes[tile.index].counts;
    u32 end;
    store_vector(prefixes + threadIdx.x * THREAD_DIGITS,
                 scan_histogram<BINS, THREAD_DIGITS>(histogram, below_count, end));
    if (threadIdx.x == BINS - 1) prefixes[RADIX] = end;
  }

  DEVICE void compact_selected(Threshold<T> threshold, T* values, u32* indices,
                               u32 first_index) const {
    u64 counts = 0;  // of earlier tiles' keys: within the threshold range << 32 | below it
    for (u32 earlier = threadIdx.x; earlier < tile.index; earlier += BINS) {
      const u32* prefixes = row_prefixes[earlier].counts + threshold.digit;
      counts += u64(prefixes[1] - prefixes[0]) << 32 | prefixes[0];
    }
    counts = scan_block_exclusive<BINS>(counts).total;
    u32 tie_count = counts >> 32;
    u32 selected_count = u32(counts) + min(tie_count, threshold.quota);

#pragma unroll 1
    for (u32 start = 0; start < tile.size; start += Batch::SIZE) {
      const bool has_candidates = get_batch_min(start) <= threshold.get_high();
      if (!__syncthreads_or(has_candidates)) continue;
      T batch[BATCH_ITEMS] = {};
      u32 selected_flags = 0;
      u32 tie_flags = 0;
      if (has_candidates) {
        load_batch(batch, start);
#pragma unroll
        for (int k = 0; k < BATCH_ITEMS; ++k) {
          flag_if_at_most(selected_flags, 1 << k, order.to_key(batch[k]), threshold.get_high());
        }
#pragma unroll
        for (int k = 0; k < BATCH_ITEMS && !threshold.selects_whole_range; ++k) {
          if (order.to_key(batch[k]) == threshold.low) tie_flags |= 1 << k;
        }
      }
      if (!threshold.selects_whole_range && __syncthreads_or(tie_flags)) {
        rank_flagged_block(tie_flags, tie_count, [&](int k, u32 rank) {
          if (rank >= threshold.quota) selected_flags ^= 1 << k;
        });
      }
      rank_flagged_block(selected_flags, selected_count, [&](int k, u32 rank) {
        values[rank] = batch[k];
        indices[rank] = first_index + start + Batch::get_first_slot() + k * WARP_SIZE;
      });
    }
  }

 private:
  DEVICE Key<T>& get_batch_min(u32 start) const {
    return batch_minima[start / (WARP_SIZE * BATCH_ITEMS)];
  }

  // The row's last batch is padded with the value that sorts last, which loses ties by its index.
  DEVICE void load_batch(T (&batch)[BATCH_ITEMS], u32 start) const {
    T padding = order.to_value(ALL_BITS<T>);
    if (is_float<T> && order.mask) padding = from_bits<T>(SIGN_BIT<T> | INFINITY_BITS<T>);
    const RowTile rest = {0, min(tile.size - int(start), Batch::SIZE)};
    Batch::load(batch, items + start * stride, stride, rest, padding);
  }

  // Like rank_flagged_warp for the whole block, from `count`, to which it adds the flagged items.
  template <class Visit> static DEVICE void rank_flagged_block(u32 flags, u32& count, Visit visit) {
    const auto [prefix, total] = scan_block_exclusive<BINS, u32>(__popc(flags));
    const u32 rank = count + shuffle_from(prefix, 0);
    count += total;
    if (__any_sync(FULL_WARP_MASK, flags)) rank_flagged_warp<BATCH_ITEMS>(flags, rank, visit);
  }
};

// Writes each row's selected values and their indices at its output offset in the workspace arrays
// at `values_offset` and `indices_offset`. Blocks are persistent.
template <class T>
__global__ void __launch_bounds__(BINS, sizeof(T) < 8 ? 3 : 2)
    select_by_radix(const T* x, const SortWorkspace workspace, const TiledRowsParams rows,
                    i64 prefixes_offset, i64 minima_offset, i64 values_offset, i64 indices_offset) {
  struct Work {
    LocatedRow row;
    RowTile tile;
    u32 phase;
  };
  const auto claim_work = [&](Work& work) {
    const u32 tile_count = workspace.count_tiles(rows);
    while (tile_count) {
      const u32 id = atomicAdd(&workspace.get_counters().next_select_tile_id, 1);
      work.phase = id / tile_count;
      if (work.phase > PASSES<T>) break;
      if (workspace.locate_tile(rows, id % tile_count, work.row, work.tile)) return true;
    }
    return false;
  };
  while (const Work* work = claim_block_work<Work>(claim_work)) {
    const auto& [row, tile, phase] = *work;
    const u32 start = tile.index * rows.tile_size;
    const i64 batch = (row.first_tile + tile.index) * (rows.tile_size / (WARP_SIZE * BATCH_ITEMS));
    const SelectTile<T> select = {
        x + row.input_offset + start * rows.input.stride,
        rows.input.stride,
        tile,
        KeyOrder<T>(rows.descending),
        workspace.get_summary<RowHistogram<T>>(rows, row.index),
        workspace.get_array<TilePrefixes>(prefixes_offset) + row.first_tile,
        workspace.get_array<Key<T>>(minima_offset) + batch + get_warp_id()};
    select.wait_for_tiles(phase * (u32(row.length - 1) / u32(rows.tile_size) + 1));
    const auto threshold = select.find_threshold(phase, min(rows.output_length, row.length));
    if (phase == PASSES<T>) {
      select.compact_selected(threshold, workspace.get_array<T>(values_offset) + row.output_offset,
                              workspace.get_array<u32>(indices_offset) + row.output_offset,
                              row.index_base + start);
    } else {
      if (!threshold.is_final()) select.count_digits(threshold, phase);
      select.signal_finished();
    }
  }
}

}  // namespace cuops::topk
