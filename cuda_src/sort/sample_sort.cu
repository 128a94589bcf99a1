// A sample sort of long rows, which takes fewer passes than the keys have bytes. Each level samples
// each row, finds every element's bucket among the sample's splitters, and partitions the row
// stably. The buckets are the next level's rows, and the last level's are sorted in shared memory.
#include "block/merge_sort.cuh"
#include "block/stable_sort.cuh"
#include "sort/digits.cuh"
#include "sort/partition.cuh"
#include "sort/splitters.cuh"

namespace cuops::sort {

constexpr int FIND_BUCKETS_BLOCKS = 3;  // per multiprocessor

struct LevelParams {
  TiledRowsParams rows, buckets;
  PassBufferParams buffers;
  i64 bucket_size, max_splitters, log2_oversampling;
  i64 min_radix_passes;   // if every row needs fewer, the radix sort runs instead
  i64 bucket_ids_offset;  // in the workspace, of one byte per element
  i64 max_tile_items;     // on the last level, the most elements sorted at once; otherwise 0
};

// Writes each row's splitters and clears its histogram, with one block per row. The sample affects
// only the running time. With a fixed seed, some input would always produce one huge bucket, on
// which `merge_chunks` takes quadratic time.
template <class T>
__global__ void __launch_bounds__(BlockMergeSort<Key<T>>::MAX_THREADS)
    choose_splitters(const T* x, const SortWorkspace workspace, const LevelParams level) {
  __shared__ BlockMergeSort<Key<T>> sample;
  __shared__ u32 seed;
  __shared__ u32 digit_mask;  // the digits in which the splitters differ
  const auto& rows = level.rows;
  if (blockIdx.x >= workspace.count_rows(rows)) return;
  const LocatedRow row = workspace.locate_row(rows, blockIdx.x);
  const auto input = level.buffers.get_input<T, u32>(rows.list_index, workspace, x, rows, row);
  const u32 splitter_count =
      min(u32(row.length - 1) / u32(level.bucket_size), u32(level.max_splitters));
  const u32 depth = 32 - __clz(splitter_count);
  const u32 oversampling = 1 << level.log2_oversampling;
  if (threadIdx.x == 0) {
    seed = clock();
    digit_mask = 0;
  }
  __syncthreads();

  const SampleIndices indices = {seed, u32(row.length), depth + u32(level.log2_oversampling)};
  const KeyOrder<T> order(rows.descending);
  sample.sort_keys(oversampling << depth,
                   [&](u32 k) { return order.to_key(input.values[indices[k] * input.stride]); });

  auto& [histogram, splitters] = workspace.get_summary<BucketSummary<T>>(rows, row.index);
  Key<T> varying_bits = 0;
  bool has_frequent_key = false;
#pragma unroll 1
  for (u32 bucket = threadIdx.x; bucket < BINS; bucket += blockDim.x) {
    histogram[bucket] = 0;
    if (!bucket || bucket >> depth) continue;
    const u32 rank = bucket * oversampling - 1;
    const u32 node = SplitterTree<T>::get_node(bucket, depth);
    const Key<T> key = sample.keys[rank];
    splitters.keys[node] = key;
    splitters.indices[node] = indices[sample.indices[rank]];
    has_frequent_key |= key == sample.keys[rank + 1 + oversampling / 8];
    varying_bits |= VaryingBits<T>::compare_keys(key, sample.keys[0]);
  }
  if (varying_bits) atomicOr(&digit_mask, VaryingBits<T>::to_digit_mask(varying_bits));
  has_frequent_key = __syncthreads_or(has_frequent_key);
  if (threadIdx.x == 0) {
    splitters.depth = depth;
    splitters.has_frequent_key = has_frequent_key;
    if (__popc(digit_mask) >= level.min_radix_passes) {
      workspace.get_counters().is_sample_sort = true;
    }
  }
}

// This thread's first word of bucket ids. A tile's ids are striped across threads, four per word.
template <int ITEMS>
DEVICE u32* get_bucket_ids(SortWorkspace workspace, const LevelParams& level, i64 tile) {
  return workspace.get_array<u32>(level.bucket_ids_offset) + tile * (BINS * ITEMS / 4) +
         threadIdx.x;
}

// Writes each element's bucket id and each row's histogram, and clears the look-back words. Any
// grid strides over the tiles, of BINS * ITEMS elements each.
template <class T, int ITEMS>
__global__ void __launch_bounds__(BINS, FIND_BUCKETS_BLOCKS)
    find_buckets(const T* x, const SortWorkspace workspace, const LevelParams level) {
  using Tile = WarpStripedTile<ITEMS>;
  __shared__ SplitterTree<T> tree;
  __shared__ u32 counts[BINS];
  const auto& rows = level.rows;
  const KeyOrder<T> order(rows.descending);
  const u32 tile_count = workspace.count_tiles(rows);
  for (u32 tile_id = blockIdx.x; tile_id < tile_count; tile_id += gridDim.x) {
    LocatedRow row;
    RowTile tile;
    if (!workspace.locate_tile(rows, tile_id, row, tile)) continue;
    const auto input = level.buffers.get_input<T, u32>(rows.list_index, workspace, x, rows, row);
    T items[ITEMS];
    Tile::load(items, input.values, input.stride, tile);
    auto& [histogram, splitters] = workspace.get_summary<BucketSummary<T>>(rows, row.index);
    tree.keys[threadIdx.x] = splitters.keys[threadIdx.x];
    tree.indices[threadIdx.x] = splitters.indices[threadIdx.x];
    if (threadIdx.x == 0) tree.depth = splitters.depth;
    const bool breaks_ties = splitters.has_frequent_key;
    counts[threadIdx.x] = 0;
    LookBack<u32>::locate_tile(workspace, rows, row.first_tile + tile.index).clear_status();
    __syncthreads();

    if (Tile::is_valid(tile, 0)) {
      Key<T> keys[ITEMS];
      u32 buckets[ITEMS];
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) keys[k] = order.to_key(items[k]);
      if (breaks_ties) tree.template search_keys<true>(buckets, keys, Tile::get_first_index(tile));
      else tree.template search_keys<false>(buckets, keys, 0);
      u32* ids = get_bucket_ids<ITEMS>(workspace, level, row.first_tile + tile.index);
#pragma unroll
      for (int k = 0; k < ITEMS; k += 4) {
        ids[k / 4 * BINS] =
            buckets[k] + (buckets[k + 1] << 8) + (buckets[k + 2] << 16) + (buckets[k + 3] << 24);
      }
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        if (Tile::is_valid(tile, k)) atomicAdd(&counts[buckets[k]], 1);
      }
    }
    __syncthreads();
    if (counts[threadIdx.x]) atomicAdd(&histogram[threadIdx.x], counts[threadIdx.x]);
  }
}

template <int ITEMS> struct BucketClassifier {
  u8* slot_bins;  // in shared memory
  u32 ids[ITEMS / 4];

  DEVICE u32 get_ranked_bin(u32 rank) const { return rank; }
  template <class T> DEVICE u32 get_item_bin(int k, T) const {
    return get_digit(ids[k / 4], k % 4);
  }
  template <class T> DEVICE u32 get_slot_bin(int slot, T) const { return slot_bins[slot]; }
  DEVICE void record_bin(u32 slot, u32 bin) const { slot_bins[slot] = bin; }
  template <class Work> DEVICE u32 get_unordered_mask(const Work&) const { return 0; }
};

// Appends a row's buckets to the next work list; `length` is that of this thread's bucket. On the
// last level, adjacent buckets that fit in one tile are merged.
DEVICE void enqueue_buckets(SortWorkspace workspace, const LevelParams& level, RowExtent row,
                            u32 length) {
  __shared__ u32 lengths[BINS];
  lengths[threadIdx.x] = length;
  const auto [prefix, total] = scan_block_exclusive<BINS>(length);
  RowExtent extent = {row.start + prefix, length,
                      row.output_offset + prefix * level.rows.output.stride,
                      row.first_rank + prefix};
  if (!level.max_tile_items) return enqueue_rows(workspace, level.buckets, extent);
  if (threadIdx.x == 0) {
    u32 head_bucket = 0;
    u32 remaining = total - length;
    for (u32 bucket = 1; remaining; ++bucket) {
      const u32 next_length = lengths[bucket];
      remaining -= next_length;
      if (length + next_length > level.max_tile_items) {
        head_bucket = bucket;
        length = next_length;
      } else {
        length += next_length;
        lengths[bucket] = 0;
        lengths[head_bucket] = length;
      }
    }
  }
  __syncthreads();
  extent.length = lengths[threadIdx.x];
  if (extent.length) workspace.append_row(level.buckets, extent, 0);
}

// Partitions each row into a pass buffer by bucket id, and enqueues the buckets that have results.
// T is any type of the values' size, and Index is u32 or NoIndex. Blocks are persistent, BLOCKS per
// multiprocessor.
template <class T, class Index, int ITEMS, int BLOCKS>
__global__ void __launch_bounds__(BINS, BLOCKS)
    partition_by_bucket(const T* x, const SortWorkspace workspace, const LevelParams level) {
  __shared__ u8 slot_bins[BINS * ITEMS];
  auto& partition = get_dynamic_storage<BlockPartition<T, Index, u32, ITEMS>>();
  const auto& rows = level.rows;
  struct Work : PassTile<T, Index, u32> {
    LocatedRow row;
  };
  const auto claim_work = [&](Work& work) {
    const u32 pass = rows.list_index;
    LocatedRow row;
    if (!workspace.claim_tile(rows, pass, row, work.tile)) return false;
    work.input = level.buffers.get_input<T, Index>(pass, workspace, x, rows, row);
    work.output = level.buffers.get_output<T, Index>(pass, workspace, row.start);
    work.histogram = workspace.get_summary<BucketSummary<T>>(rows, row.index).histogram;
    work.look_back = LookBack<u32>::locate_tile(workspace, rows, row.first_tile + work.tile.index);
    work.row = row;
    return true;
  };
  while (const Work* work = claim_block_work<Work>(claim_work)) {
    const LocatedRow& row = work->row;
    BucketClassifier<ITEMS> classifier = {slot_bins};
    const u32* ids = get_bucket_ids<ITEMS>(workspace, level, row.first_tile + work->tile.index);
#pragma unroll
    for (int k = 0; k < ITEMS / 4; ++k) classifier.ids[k] = ids[k * BINS];
    const u32* bucket_length = work->histogram + threadIdx.x;
    const i64 output_length = rows.output_length - row.first_rank;
    const bool is_dropped = output_length < row.length &&
                            scan_block_exclusive<BINS>(*bucket_length).prefix >= output_length;
    partition.partition_tile(*work, is_dropped ? 0 : ALL_BITS<u32>, classifier);
    if (!work->tile.index) enqueue_buckets(workspace, level, row, is_dropped ? 0 : *bucket_length);
  }
}

// A bucket whose chunk at `chunk_start` is being sorted. Its first `output_length` results go to
// `values` and `indices`, either of which may be null.
template <class T> struct Bucket {
  PassOutput<T, u32> buffer;
  u32 length, output_length, chunk_start;
  T* values;
  i64* indices;
};

// Merges the sorted chunks of a bucket that is larger than a tile, by a binary search in each.
template <class T>
DEVICE void merge_chunks(const Bucket<T>& bucket, u32 chunk_size, const TiledRowsParams& buckets) {
  const auto& [buffer, length, output_length, chunk_start, values, indices] = bucket;
  const KeyOrder<T> order(buckets.descending);
#pragma unroll 1
  for (u32 index = threadIdx.x; index < length; index += blockDim.x) {
    const Key<T> key = order.to_key(buffer.values[index]);
    u32 rank = 0;
#pragma unroll 1
    for (u32 start = 0; start < length; start += chunk_size) {
      u32 low = start;
      u32 high = min(start + chunk_size, length);
      if (low <= index && index < high) low = high = index;
      while (low < high) {
        const u32 middle = (low + high) / 2;
        const Key<T> other = order.to_key(buffer.values[middle]);
        if (other < key || (other == key && middle < index)) low = middle + 1;
        else high = middle;
      }
      rank += low - start;
    }
    if (rank >= output_length) continue;
    if (values) values[rank * buckets.output.stride] = buffer.values[index];
    if (indices) indices[rank * buckets.output.stride] = buffer.indices[index];
  }
}

// Sorts the last level's buckets, or preloaded rows, into `values` and `indices`; either may be
// null. Blocks are persistent, BLOCKS per multiprocessor, and `chunk_size` fits in their tile.
template <class T, int THREADS, int BLOCKS>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    sort_buckets(T* values, i64* indices, const SortWorkspace workspace,
                 const TiledRowsParams buckets, const PassBufferParams buffers, i64 chunk_size) {
  __shared__ Bucket<T> bucket;  // the sort needs all the registers
  auto& sorter = get_dynamic_storage<BlockSort<T, THREADS>>();
  const auto claim_bucket = [&]() -> Bucket<T> {
    const u32 pass = buckets.list_index;
    const u32 count = workspace.count_rows(buckets);
    const u32 index = count ? atomicAdd(&workspace.get_counters().next_tile_ids[pass], 1) : 0;
    if (index >= count) return {};
    const LocatedRow row = workspace.locate_row(buckets, index);
    return {buffers.get_output<T, u32>(pass - 1, workspace, row.start),
            u32(row.length),
            u32(min(buckets.output_length - row.first_rank, row.length)),
            0,
            values ? values + row.output_offset : nullptr,
            indices ? indices + row.output_offset : nullptr};
  };
  const auto get_chunk = [&] {
    return PaddedRows::make_single(min(bucket.length - bucket.chunk_start, u32(chunk_size)));
  };
  const auto load_chunk = [&](auto& tile, const auto* buffer) {
    buffer += bucket.chunk_start;
    __builtin_assume(__isGlobal(buffer));
    load_tile(tile, get_chunk().length, [=](i64 slot) { return buffer[slot]; });
  };
  // The chunks of an oversized bucket are sorted in place.
  const auto store_chunk = [&](auto& tile, auto* buffer, auto* results) {
    const auto store_ranks = [&](auto* output, i64 stride, int count) {
      __builtin_assume(__isGlobal(output));
      sorter.for_each_rank(get_chunk(), count,
                           [&](i64 rank, u32 slot) { output[rank * stride] = tile[slot]; });
    };
    if (bucket.length > chunk_size) store_ranks(buffer + bucket.chunk_start, 1, get_chunk().length);
    else if (results && buckets.output.stride == 1) store_ranks(results, 1, bucket.output_length);
    else if (results) store_ranks(results, buckets.output.stride, bucket.output_length);
    __syncthreads();
  };

  if (threadIdx.x == 0) bucket.chunk_start = bucket.length = 0;
  for (;; __syncthreads()) {
    if (threadIdx.x == 0) {
      bucket.chunk_start += chunk_size;
      if (bucket.chunk_start >= bucket.length) bucket = claim_bucket();
    }
    __syncthreads();
    if (!bucket.length) return;
    load_chunk(sorter.values, bucket.buffer.values);
    sorter.sort_rows(get_chunk(), buckets.descending);
    store_chunk(sorter.values, bucket.buffer.values, bucket.values);
    if constexpr (sizeof(T) < 4) {  // only preloaded rows, which are never oversized
      store_chunk(bucket.buffer.indices, bucket.buffer.indices, bucket.indices);
    } else if (indices) {  // a gather from global memory would load one sector per index
      auto& index_tile = reinterpret_cast<PaddedTile<u32, THREADS>&>(sorter.values);
      load_chunk(index_tile, bucket.buffer.indices);
      __syncthreads();
      store_chunk(index_tile, bucket.buffer.indices, bucket.indices);
    }
    if (bucket.chunk_start && bucket.chunk_start + chunk_size >= bucket.length) {
      merge_chunks(bucket, chunk_size, buckets);
    }
  }
}

}  // namespace cuops::sort
