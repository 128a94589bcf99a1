// Top-k of a row of any length by one block, by hierarchical selection.
//
// If a row is divided into ranges that are ranked by their smallest key, and then by index, the k
// smallest keys are in the first k ranges. So the block selects those ranges, subdivides them, and
// repeats until they are single items, which it sorts. Nothing is sampled, so constant or sorted
// rows cost no more reads than random ones. For a very long row, the keys of coarse ranges come
// from the output of summaries.cu. Shorter aligned rows try two cheaper steps first,
// `select_vectors` and `filter_candidates`, which fail on many ties or clustered keys.
#include "block/padded_tile.cuh"
#include "block/partial_sort.cuh"
#include "topk/bisection.cuh"
#include "topk/params.cuh"
#include "topk/range_keys.cuh"

namespace cuops::topk {

DEVICE int ceil_log2(u32 n) { return 32 - __clz(n - 1); }
DEVICE int ceil_log2(u64 n) { return 64 - __clzll(n - 1); }

// Each thread ranks SLOTS ranges per step and sorts ITEMS candidates. k is at most CAPACITY.
template <class T, class Index, int THREADS, int SLOTS> struct HierarchicalSelect {
  using K = Key<T>;
  using Bisection = BlockBisection<THREADS, SLOTS, K>;
  static constexpr int ITEMS = THREADS == WARP_SIZE ? 2 : 4;
  static constexpr int WIDTH = FULL_WIDTH<T>;
  static constexpr int LOG2_WIDTH = LOG2_FULL_WIDTH<T>;
  static constexpr u32 BLOCK_SLOTS = THREADS * SLOTS;
  static constexpr u32 CAPACITY = THREADS * ITEMS;

  struct alignas(16) Storage {
    K keys[BLOCK_SLOTS];
    Index range_starts[CAPACITY];  // of the selected ranges, ascending
    u16 selected_slots[CAPACITY];
  };

  Storage& storage;
  const RowSource<T>& rows;
  const Row<T>& row;
  const i64& first_tile;

  const TopkParams& params = rows.params;
  const KeyOrder<T> order{bool(params.largest)};
  const Index begin = rows.get_misalignment(row);
  const Index end = begin + row.length;
  const u32 k = min(params.k, row.length);
  u32 count = 1;                   // of selected ranges
  int log2_size = ceil_log2(end);  // of a selected range
  KeyBounds<K> bounds = {};
  // Of the last step, whose selected slots are single items within `range_starts`.
  int log2_fan_out;
  u32 skipped_count;

  DEVICE void select_row(T* values, i64* indices) {
    bool is_selected = false;
    if constexpr (sizeof(T) >= 4) {  // narrower types tie too often for the fast path
      is_selected = params.stride == 1 && (begin | end) % WIDTH == 0 && select_vectors() &&
                    filter_candidates();
    }
    if (!is_selected) {
      do refine_ranges();
      while (log2_size);
    }

    // The candidates' offsets from the lower bound often fit in a 32-bit word with their index.
    const NarrowPair narrow_pair{ceil_log2(count + 1)};
    if constexpr (sizeof(T) <= 2) {
      sort_and_store(narrow_pair, values, indices);
    } else if ((bounds.upper - bounds.lower) >> (32 - narrow_pair.index_bits) == 0) {
      sort_and_store(narrow_pair, values, indices);
    } else {
      sort_and_store(WidePair<K>{}, values, indices);
    }
    for (u32 rank = k + threadIdx.x; rank < params.k; rank += THREADS) {
      values[row.output_offset + rank] = from_bits<T>(params.padding_bits);
      indices[row.output_offset + rank] = -1;
    }
    __syncthreads();
  }

  // The first step for a row with at most one vector per slot, whose keys stay in registers. Slots
  // are then not in index order, so it returns false if ties would have to be broken.
  DEVICE bool select_vectors() {
    const u32 max_count = min(k + k / 4 + 8, get_max_selected(LOG2_WIDTH));
    const u32 vector_count = end / WIDTH;
    if (end > BLOCK_SLOTS * WIDTH || vector_count <= max_count) return false;
    const u32 first_vector = get_warp_id() * WARP_SIZE * SLOTS + get_lane_id();
    const auto* input = reinterpret_cast<const Vector<u32>*>(row.items) + first_vector;
    __builtin_assume(__isGlobal(input));
    Bisection bisection;
    const int remaining = vector_count - first_vector;
#pragma unroll
    for (int batch = 0; batch < SLOTS; batch += 8) {
      Vector<u32> vectors[8] = {};
#pragma unroll
      for (int s = 0; s < 8; ++s) {
        if ((batch + s) * WARP_SIZE < remaining) vectors[s] = input[(batch + s) * WARP_SIZE];
      }
      order.dispatch_direction([&](auto constant_order) {
#pragma unroll
        for (int s = 0; s < 8; ++s) {
          bisection.keys[batch + s] = find_min_key(constant_order, vectors[s]);
        }
      });
    }
    if (remaining <= (SLOTS - 1) * WARP_SIZE) {
#pragma unroll
      for (int s = 0; s < SLOTS; ++s) {
        if (s * WARP_SIZE >= remaining) bisection.keys[s] = MAX_KEY<T>;
      }
    }
    const auto result = bisection.bisect_bounds(k, max_count, bounds);
    if (result.count > max_count) {
      bounds = {};
      return false;
    }
    const u32 first_rank =
        THREADS == WARP_SIZE ? 0 : shuffle_from(Bisection::count_preceding(result.flags), 0);
    rank_flagged_warp<SLOTS>(result.flags, first_rank, [&](int s, u32 rank) {
      storage.range_starts[rank] = (first_vector + s * WARP_SIZE) * WIDTH;
    });
    count = result.count;
    log2_size = LOG2_WIDTH;
    __syncthreads();
    return true;
  }

  // Selects the items of those vectors that are within the bounds. Returns false if too many are.
  DEVICE bool filter_candidates() {
    if (count == CAPACITY || count * WIDTH > BLOCK_SLOTS) return false;
    const T* items = row.items;
    __builtin_assume(__isGlobal(items));
    const u32 first = threadIdx.x * ITEMS;
    u32 flags = 0;
    if (first < count) {
      Vector<T> vectors[ITEMS];
#pragma unroll
      for (int v = 0; v < ITEMS; ++v) {
        vectors[v] = load_vector<WIDTH>(items + storage.range_starts[min(first + v, count - 1)]);
      }
#pragma unroll
      for (int v = 0; v < ITEMS; ++v) {
        Vector<K, WIDTH> keys;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
          keys[j] = order.to_key(vectors[v][j]);
          flag_if_at_most(flags, 1u << (v * WIDTH + j), keys[j], bounds.upper);
        }
        store_vector(storage.keys + (first + v) * WIDTH, keys);
      }
      if (count - first < ITEMS) flags &= (1u << (count - first) * WIDTH) - 1;
    }
    const auto [prefix, total] = scan_block_exclusive<THREADS>(__popc(flags));
    if (total <= CAPACITY) {
      store_flagged_slots(flags, first * WIDTH, storage.selected_slots + prefix);
      count = total;
      log2_fan_out = LOG2_WIDTH;
      skipped_count = 0;
    }
    __syncthreads();
    return total <= CAPACITY;
  }

  // The coarsest level that is finer than the selected ranges.
  DEVICE SummaryLevel<T, Index> choose_level() const {
    if (row.length < params.min_summarized_length || log2_size <= params.log2_chunk_size) {
      return {row.items - begin, params.stride, begin, end, 0};
    }
    // A step over tiles is worthwhile only if it avoids reading many chunks.
    const bool uses_tiles = params.tile_extrema_offset >= 0 && log2_size > params.log2_tile_size &&
                            u64(count) << (log2_size - params.log2_chunk_size) > 4 * BLOCK_SLOTS;
    const int shift = uses_tiles ? params.log2_tile_size : params.log2_chunk_size;
    const T* extrema = rows.template get_array<T>(uses_tiles ? params.tile_extrema_offset
                                                             : params.chunk_extrema_offset);
    return {extrema + (first_tile << (params.log2_tile_size - shift)), 1, 0,
            ((end - 1) >> shift) + 1, shift};
  }

  // The most ranges to select. Selecting more than k ends the bisection sooner, but must not add a
  // step, many reads, or much to the final sort.
  DEVICE u32 get_max_selected(int log2_range) const {
    if (!log2_range) return min(((k + k / 4 - 1) | (WARP_SIZE * ITEMS - 1)) + 1, CAPACITY);
    const u32 same_fan_out_count = max(BLOCK_SLOTS >> min(log2_range, 16), 1u << ceil_log2(k));
    return min(min(2 * k, CAPACITY), same_fan_out_count);
  }

  // The finest ranges that the slots allow, but with a step at whole vectors to keep loads wide.
  DEVICE int choose_log2_size(int log2_entry_size) const {
    const int finest = log2_size - (ceil_log2(BLOCK_SLOTS) - ceil_log2(count));
    if (finest <= log2_entry_size) return log2_entry_size;
    const int log2_vector_size = log2_entry_size + LOG2_WIDTH;
    return log2_size > log2_vector_size ? max(finest, log2_vector_size) : finest;
  }

  // Subdivides the selected ranges, and selects among the parts.
  DEVICE void refine_ranges() {
    const auto level = choose_level();
    log2_fan_out = log2_size - choose_log2_size(level.log2_entry_size);
    log2_size -= log2_fan_out;
    const CandidateRanges<Index> ranges(storage.range_starts, count, log2_fan_out, log2_size, begin,
                                        end);
    load_range_keys<THREADS>(level, ranges, order, storage.keys);

    const u32 max_count = get_max_selected(log2_size);
    u16* slots = storage.selected_slots;
    if (ranges.count <= max_count) {
      count = ranges.count;
      bounds = {};
      for (u32 slot = threadIdx.x; slot < count; slot += THREADS) slots[slot] = slot;
    } else {
      count = Bisection(storage.keys, ranges.count).select_slots(k, max_count, bounds, slots);
    }
    __syncthreads();
    skipped_count = ranges.skipped_count;
    if (!log2_size) return;

    Index starts[ITEMS];
#pragma unroll
    for (u32 j = 0, rank = threadIdx.x; j < ITEMS; ++j, rank += THREADS) {
      if (rank < count) starts[j] = ranges.get_start(slots[rank]);
    }
    __syncthreads();
#pragma unroll
    for (u32 j = 0, rank = threadIdx.x; j < ITEMS; ++j, rank += THREADS) {
      if (rank < count) storage.range_starts[rank] = starts[j];
    }
    __syncthreads();
  }

  // Keys whose range exceeds a 32-bit word are mostly distinct, which suits a bucket sort.
  template <class Pair>
  DEVICE bool try_bucket_sort(Pair pair, const typename Pair::Word (&words)[ITEMS]) const {
    using Sorter = PartialBucketSort<THREADS, typename Pair::Word, ITEMS, SLOTS / 2>;
    if constexpr (is_same<Pair, NarrowPair> || sizeof(Sorter) > sizeof(Storage::keys)) {
      return false;
    } else {
      if (!bounds.is_known()) return false;
      const int shift =
          max(ceil_log2(bounds.upper - bounds.lower + 1) - ceil_log2(Sorter::BUCKET_COUNT), 0);
      const auto get_bucket = [=](auto word) { return u32(pair.get_key(word) >> shift); };
      return reinterpret_cast<Sorter*>(storage.keys)->sort_words(words, count, get_bucket);
    }
  }

  // Sorts the selected items by key and then by slot, and writes the first k.
  template <class Pair> DEVICE void sort_and_store(Pair pair, T* values, i64* indices) const {
    using Word = typename Pair::Word;
    const u16* slots = storage.selected_slots;
    Word words[ITEMS];
#pragma unroll
    for (u32 j = 0, index = threadIdx.x * ITEMS; j < ITEMS; ++j, ++index) {
      words[j] = Pair::get_sentinel();
      if (index < count) words[j] = pair.pack(storage.keys[slots[index]] - bounds.lower, index);
    }
    __syncthreads();
    Word* sorted = reinterpret_cast<Word*>(storage.keys);
    static_assert(CAPACITY * sizeof(Word) <= sizeof(storage.keys));
    if (!try_bucket_sort(pair, words)) {
      sort_partial_bitonic<THREADS>(words, count, sorted);
      // A transpose through shared memory coalesces the stores.
      if (threadIdx.x * ITEMS < k) {
#pragma unroll
        for (int j = 0; j < ITEMS; ++j) sorted[threadIdx.x * ITEMS + j] = words[j];
      }
    }
    __syncthreads();
#pragma unroll 1
    for (u32 rank = threadIdx.x; rank < k; rank += THREADS) {
      const K key = bounds.lower + pair.get_key(sorted[rank]);
      const u32 slot = slots[pair.get_index(sorted[rank])] + skipped_count;
      const i64 index =
          storage.range_starts[slot >> log2_fan_out] + (slot & ((1u << log2_fan_out) - 1)) - begin;
      const i64 offset = row.output_offset + rank * params.output_stride;
      values[offset] =
          order.is_canonicalized(key) ? row.items[index * params.stride] : order.to_value(key);
      indices[offset] = row.index_base + index;
    }
  }
};

// Enough threads per multiprocessor to hide the latency of each step. 64-bit keys need more
// registers, and not every architecture holds 32 one-warp blocks.
template <class T, int THREADS>
constexpr int RESIDENT_THREADS =
    sizeof(T) == 8 || (THREADS == WARP_SIZE && __CUDA_ARCH__ != 900) ? 512 : 1024;

// Writes `values` and `indices` for the rows of `row_set`, none of which is empty. The blocks of
// any grid stride over them. Index is u32 or u64, and holds four times the longest row's length.
template <class T, class Index, int THREADS, int SLOTS>
__global__ void __launch_bounds__(THREADS, (RESIDENT_THREADS<T, THREADS> - 1) / THREADS + 1)
    select_long_rows(const T* x, const i64* offsets, char* workspace, T* values, i64* indices,
                     const TopkParams params, i64 row_set) {
  using Select = HierarchicalSelect<T, Index, THREADS, SLOTS>;
  auto& storage = get_dynamic_storage<typename Select::Storage>();
  __shared__ Row<T> row;  // seldom read, so not worth registers
  __shared__ i64 first_tile;
  const RowSource<T> rows{x, offsets, workspace, params};
  for (i64 index = blockIdx.x; index < rows.count_rows(row_set); index += gridDim.x) {
    if (threadIdx.x == 0) {
      const ListEntry entry = rows.get_entry(row_set, index);
      row = rows[entry.row];
      first_tile = entry.first_tile;
      storage.range_starts[0] = 0;
    }
    __syncthreads();
    Select{storage, rows, row, first_tile}.select_row(values, indices);
  }
}

}  // namespace cuops::topk
