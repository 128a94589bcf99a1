// Kernels that copy elements by index. Each has the grid of its SliceTilingParams<RANK>, whose
// TARGET_ARRAY is `result`. WORD_BYTES is the size of an element, or of several adjacent elements
// that share an index. `extent` is the length of the indexed axis, and `status` receives an index
// that is out of range (see `thread/index_check.cuh`).
#include "block/slice_tiling.cuh"
#include "thread/index_check.cuh"
#include "thread/vector.cuh"

namespace cuops::gather {

using Range = ThreadRange<COMMON_ARRAY_COUNT>;

// Iterates over a thread's elements of one array, which are `lane_count` indices apart.
struct LaneIterator {
  const char* address;
  i64 stride;

  template <class Tiling>
  DEVICE LaneIterator(const char* base, int array, const Tiling& tiling, const Range& range)
      : address(base + range.slice_offsets[array] +
                (range.chunk_start + range.lane) * tiling.axis_strides[array]),
        stride(tiling.axis_strides[array] * tiling.lane_count) {}

  template <class T> DEVICE T& get_next() {
    address += stride;
    return get_element<T>(address, -stride);
  }
};

// Calls `visit(batch_size)` until the thread's elements are consumed. Both values of `batch_size`
// are constants, so loops over a batch unroll.
template <class Visitor>
DEVICE void for_each_batch(const Range& range, u32 lane_count, Visitor visit) {
  u32 k = range.lane;
#pragma unroll 1
  while (k + (LOADS_PER_BATCH - 1) * lane_count < range.chunk_size) {
    visit(LOADS_PER_BATCH);
    k += LOADS_PER_BATCH * lane_count;
  }
#pragma unroll 1
  for (; k < range.chunk_size; k += lane_count) visit(1);
}

// result[i] = x[index[i]] in each slice, or 0 for an index that is out of range.
template <int WORD_BYTES, class Index, int RANK>
__global__ void gather_elements(SliceTilingParams<RANK> tiling, u64 extent,
                                const char* __restrict__ x, const char* __restrict__ index,
                                char* __restrict__ result, u64* status) {
  using Word = Words<WORD_BYTES>;
  const auto range = tiling.get_thread_range();
  LaneIterator index_iterator(index, INDEX_ARRAY, tiling, range);
  LaneIterator result_iterator(result, TARGET_ARRAY, tiling, range);
  x += range.slice_offsets[SOURCE_ARRAY];

  for_each_batch(range, tiling.lane_count, [&](int batch_size) {
    Index indices[LOADS_PER_BATCH];
    Word words[LOADS_PER_BATCH] = {};
#pragma unroll
    for (int j = 0; j < batch_size; ++j) indices[j] = index_iterator.get_next<Index>();
#pragma unroll
    for (int j = 0; j < batch_size; ++j) {
      visit_valid_index(indices[j], extent, status, [&](u64 source) {
        words[j] = get_element<Word>(x, source * tiling.axis_strides[SOURCE_ARRAY]);
      });
    }
#pragma unroll
    for (int j = 0; j < batch_size; ++j) result_iterator.get_next<Word>() = words[j];
  });
}

// Converts each index into a flat index of SOURCE_ARRAY, whose strides are in elements here. An
// index that is out of range gives `invalid_index`, as does a negative one unless WRAPS_NEGATIVE.
template <class FlatIndex, class Index, bool WRAPS_NEGATIVE, int RANK>
__global__ void flatten_indices(SliceTilingParams<RANK> tiling, u64 extent, u64 invalid_index,
                                const char* __restrict__ index, char* __restrict__ result,
                                u64* status) {
  const auto range = tiling.get_thread_range();
  LaneIterator index_iterator(index, INDEX_ARRAY, tiling, range);
  LaneIterator result_iterator(result, TARGET_ARRAY, tiling, range);
#pragma unroll LOADS_PER_BATCH
  for (u32 k = range.lane; k < range.chunk_size; k += tiling.lane_count) {
    FlatIndex flat_index = invalid_index;
    const If<WRAPS_NEGATIVE, Index, u64> given_index = index_iterator.get_next<Index>();
    visit_valid_index(given_index, extent, status, [&](u64 source) {
      flat_index = range.slice_offsets[SOURCE_ARRAY] + source * tiling.axis_strides[SOURCE_ARRAY];
    });
    result_iterator.get_next<FlatIndex>() = flat_index;
  }
}

using FullVector = Words<16>;

// The block copies the first `word_count` words of shared memory to `output`.
template <class Word> DEVICE void store_shared_tile(Word* output, u32 word_count) {
  const u32 vector_count =
      reinterpret_cast<u64>(output) % sizeof(FullVector) ? 0 : word_count / FULL_WIDTH<Word>;
#pragma unroll 1
  for (u32 k = threadIdx.x; k < vector_count; k += blockDim.x) {
    reinterpret_cast<FullVector*>(output)[k] = SharedArray<FullVector>()[k];
  }
#pragma unroll 1
  for (u32 k = vector_count * FULL_WIDTH<Word> + threadIdx.x; k < word_count; k += blockDim.x) {
    output[k] = SharedArray<Word>()[k];
  }
}

// result[index[i]] = values[i] in each slice, for distinct int64 indices; negative ones are
// skipped. If IS_STAGED, a block assembles whole slices in `table`, zeros included, and stores them
// coalesced. Otherwise it stores each value directly, and the caller zeroes `result`.
template <int WORD_BYTES, bool IS_STAGED, int RANK>
__global__ void scatter_unique(SliceTilingParams<RANK> tiling, SharedTableParams table, u64 extent,
                               const char* __restrict__ values, const char* __restrict__ index,
                               char* __restrict__ result) {
  using Word = Words<WORD_BYTES>;
  const SharedArray<Word> tile;
  const auto range = tiling.get_thread_range();
  LaneIterator index_iterator(index, INDEX_ARRAY, tiling, range);
  LaneIterator value_iterator(values, SOURCE_ARRAY, tiling, range);
  const auto store_result = [&](u64 target, Word word) {
    get_element<Word>(result, range.slice_offsets[TARGET_ARRAY] +
                                  target * tiling.axis_strides[TARGET_ARRAY]) = word;
  };

  if constexpr (IS_STAGED) {
#pragma unroll 1
    for (u32 k = threadIdx.x; k * u32(sizeof(FullVector)) < table.slot_count * WORD_BYTES;
         k += blockDim.x) {
      SharedArray<FullVector>()[k] = {};
    }
    __syncthreads();
  }
  for_each_batch(range, tiling.lane_count, [&](int batch_size) {
    u64 targets[LOADS_PER_BATCH];
    Word words[LOADS_PER_BATCH];
#pragma unroll
    for (int j = 0; j < batch_size; ++j) {
      targets[j] = index_iterator.get_next<u64>();
      words[j] = value_iterator.get_next<Word>();
    }
#pragma unroll
    for (int j = 0; j < batch_size; ++j) {
      if (targets[j] >= extent) continue;
      if constexpr (IS_STAGED) tile[table.get_slot(range.slice, targets[j])] = words[j];
      else store_result(targets[j], words[j]);
    }
  });
  if constexpr (IS_STAGED) {
    __syncthreads();
    if (tiling.has_adjacent_lanes) {  // the slices are contiguous in both `tile` and `result`
      const u64 first_slice = u64(blockIdx.x) * tiling.slices_per_block;
      const u32 slice_count = min(tiling.slice_count - first_slice, u64(tiling.slices_per_block));
      store_shared_tile(reinterpret_cast<Word*>(result) + first_slice * extent,
                        slice_count * u32(extent));
    } else if (range.chunk_size) {
#pragma unroll 1
      for (u32 k = range.lane; k < u32(extent); k += tiling.lane_count) {
        store_result(k, tile[table.get_slot(range.slice, k)]);
      }
    }
  }
}

}  // namespace cuops::gather
