// An LSD radix sort of long rows (Onesweep): one read builds the histogram of every 8-bit digit,
// and each digit that varies takes one pass. Values move with their own bits, and keys are
// recomputed in each pass.
#include "block/padded_tile.cuh"
#include "block/reduce.cuh"
#include "sort/digits.cuh"
#include "sort/partition.cuh"

namespace cuops::sort {

// A row's summary, initially zero.
template <class T, class Count> struct DigitSummary {
  u64 varying_bits;
  Count histograms[sizeof(T)][BINS];
};

// Adds a tile to `counts`, and to `varying_bits` the bits in which the warp's keys differ from the
// row's first key. That key also pads the row's last tile, and the padding is then subtracted.
template <class T, int ITEMS>
DEVICE void count_tile(u32 (&counts)[sizeof(T)][BINS], Key<T>& varying_bits, const T* row,
                       i64 stride, RowTile tile) {
  using Varying = VaryingBits<T>;
  constexpr u32 ALL_DIGITS = (1 << sizeof(T)) - 1;
  constexpr int WARP_ITEMS = ITEMS * WARP_SIZE;
  T items[ITEMS];
  Key<T> keys[ITEMS];
  WarpStripedTile<ITEMS>::load(items, row, stride, tile, *row);
  const Key<T> first_key = to_sort_key(*row);
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) keys[k] = to_sort_key(items[k]);
  if (Varying::to_digit_mask(varying_bits) != ALL_DIGITS) {
#pragma unroll
    for (const Key<T> key : keys) varying_bits |= Varying::compare_keys(key, first_key);
    varying_bits = reduce_warp<Varying>(varying_bits);
  }

  // A digit that all keys share takes one atomic, instead of one per key on the same address.
  const u32 digit_mask =
      varying_bits & SIGN_BIT<T> ? ALL_DIGITS : Varying::to_digit_mask(varying_bits);
#pragma unroll
  for (int digit_index = 0; digit_index < sizeof(T); ++digit_index) {
    if (!(digit_mask >> digit_index & 1)) continue;
#pragma unroll
    for (const Key<T> key : keys) atomicAdd(&counts[digit_index][get_digit(key, digit_index)], 1);
  }
  if (const u32 digit_index = get_lane_id(); digit_index < sizeof(T)) {
    const int valid_count = min(max(tile.size - int(get_warp_id()) * WARP_ITEMS, 0), WARP_ITEMS);
    const int counted = digit_mask >> digit_index & 1 ? WARP_ITEMS : 0;
    atomicAdd(&counts[digit_index][get_digit(first_key, digit_index)], valid_count - counted);
  }
}

// Builds each row's DigitSummary and clears the look-back words. Count is u32 or u64, and a tile
// has BINS * ITEMS elements. Each block of any grid takes a contiguous range of tiles.
template <class T, class Count, int ITEMS>
__global__ void __launch_bounds__(BINS, 4)
    count_digits(const T* x, const SortWorkspace workspace, const TiledRowsParams rows) {
  __shared__ u32 counts[sizeof(T)][BINS];
  const u32 tile_count = workspace.count_tiles(rows);
  const u32 tiles_per_block = (tile_count + gridDim.x - 1) / gridDim.x;
  const u32 begin = blockIdx.x * tiles_per_block;
  const u32 end = min(begin + tiles_per_block, tile_count);
  Key<T> varying_bits = 0;
  for (auto& digit_counts : counts) digit_counts[threadIdx.x] = 0;

  for (u32 tile_id = begin; tile_id < end; ++tile_id) {
    LocatedRow row;
    RowTile tile;
    if (!workspace.locate_tile(rows, tile_id, row, tile)) continue;
    LookBack<Count>::locate_tile(workspace, rows, row.first_tile + tile.index).clear_status();
    __syncthreads();
    count_tile<T, ITEMS>(counts, varying_bits, x + row.input_offset, rows.input.stride, tile);
    const bool row_continues = (tile.index + 1) * rows.tile_size < row.length;
    if (tile_id + 1 < end && !rows.log2_interleaved_rows && row_continues) continue;

    // An in-place sort takes at least two passes, so that none reads what it writes.
    if (rows.is_in_place) varying_bits |= Key<T>(0x0101);
    varying_bits = reduce_block<VaryingBits<T>, BINS>(varying_bits);
    auto& summary = workspace.get_summary<DigitSummary<T, Count>>(rows, row.index);
#pragma unroll
    for (int digit_index = 0; digit_index < sizeof(T); ++digit_index) {
      u32& count = counts[digit_index][threadIdx.x];
      if (count) atomicAdd(&summary.histograms[digit_index][threadIdx.x], Count(count));
      count = 0;
    }
    if (threadIdx.x == 0) {
      atomicOr(&summary.varying_bits, u64(varying_bits));
      atomicOr(&workspace.get_counters().varying_bits, u64(varying_bits));
    }
    varying_bits = 0;
  }
}

template <class T, int ITEMS> struct DigitClassifier {
  u32 digit_index;
  u32 bin_mask;        // all ones if descending
  Key<T> sorted_bits;  // the digits of earlier passes

  DEVICE u32 get_ranked_bin(u32 rank) const { return rank ^ bin_mask; }
  DEVICE u32 get_item_bin(int, T value) const { return get_digit(to_sort_key(value), digit_index); }
  DEVICE u32 get_slot_bin(int, T value) const { return get_item_bin(0, value); }
  DEVICE void record_bin(u32, u32) const {}

  // A keys-only sort must preserve only the order of `sorted_bits`. In a long row, those are equal
  // across most groups of 32 items, which the first and last item show. Zeros and NaNs have equal
  // keys but different bits, so a group that could hold one stays ordered. So does a group whose
  // ends are in one bin: that suggests repeated values, whose atomics would serialize.
  template <class Work> DEVICE u32 get_unordered_mask(const Work& work) const {
    const u32 group = get_warp_id() * ITEMS + min(get_lane_id(), ITEMS - 1);
    const i64 stride = work.input.stride;
    const T* items =
        work.input.values + (work.tile.index * (BINS * ITEMS) + group * WARP_SIZE) * stride;
    const Key<T> key = to_sort_key(*items);
    const Key<T> change = key ^ to_sort_key(items[(WARP_SIZE - 1) * stride]);
    const bool may_be_canonicalized =
        is_float<T> && (!(key & sorted_bits) || !(~key & sorted_bits));
    return __ballot_sync(FULL_WARP_MASK, !(change & sorted_bits) &&
                                             get_digit(change, digit_index) &&
                                             !may_be_canonicalized);
  }
};

// The pass for `digit_index`, by persistent blocks, BLOCKS per multiprocessor. Index is u32, u64
// or NoIndex. A row's first pass reads `x`, and its last writes `values` and `indices`.
template <class T, class Index, class Count, int ITEMS, int BLOCKS>
__global__ void __launch_bounds__(BINS, BLOCKS)
    sort_by_digit(const T* x, T* values, i64* indices, const SortWorkspace workspace,
                  const TiledRowsParams rows, const PassBufferParams buffers, i64 digit_index) {
  auto& partition = get_dynamic_storage<BlockPartition<T, Index, Count, ITEMS>>();
  if (digit_index && !get_digit(workspace.get_counters().varying_bits, digit_index)) return;

  struct Work : PassTile<T, Index, Count> {
    Key<T> sorted_bits;
    Count limit;
  };
  const auto claim_work = [&](Work& work) {
    LocatedRow row;
    while (workspace.claim_tile(rows, digit_index, row, work.tile)) {
      const auto& summary = workspace.get_summary<DigitSummary<T, Count>>(rows, row.index);
      // A row of equal keys takes one pass, which copies it.
      const u32 digit_mask = max(VaryingBits<T>::to_digit_mask(summary.varying_bits), 1u);
      if (!(digit_mask >> digit_index & 1)) continue;

      const u32 sorted_digits = digit_mask & ((1 << digit_index) - 1);
      const u32 pass = __popc(sorted_digits);
      work.input = buffers.get_input<T, Index>(pass, workspace, x, rows, row);
      work.output = buffers.get_output<T, Index>(pass, workspace, row.start);
      work.histogram = summary.histograms[digit_index];
      work.look_back =
          LookBack<Count>::locate_tile(workspace, rows, row.first_tile + work.tile.index, pass);
      work.sorted_bits = VaryingBits<T>::from_digit_mask(sorted_digits);
      work.limit = ALL_BITS<Count>;
      if (digit_mask >> digit_index == 1) {
        work.output = {values ? values + row.output_offset : nullptr, rows.output.stride, nullptr,
                       indices + row.output_offset, row.index_base};
        work.limit = min(rows.output_length, row.length);
      }
      return true;
    }
    return false;
  };
  while (const Work* work = claim_block_work<Work>(claim_work)) {
    const u32 bin_mask = rows.descending ? BINS - 1 : 0;
    const DigitClassifier<T, ITEMS> classifier = {u32(digit_index), bin_mask, work->sorted_bits};
    partition.partition_tile(*work, work->limit, classifier);
  }
}

}  // namespace cuops::sort
