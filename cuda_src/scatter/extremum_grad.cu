// The gradient of a scatter minimum or maximum, divided equally among ties, in three launches.
// The first stores one bit per item, so that the last reads no items and only the indices of ties.
//
// T is the element type and Count the type of a tie count. A thread takes WIDTH adjacent slices
// that share their indices. Target holds an index along the axis, and a stride of `tie_counts`.
#include "scatter/block_aggregator.cuh"
#include "scatter/item_stream.cuh"
#include "scatter/target_map.cuh"

namespace cuops::scatter {

// TARGET_ARRAY is `extrema`. DENSE_ARRAY is any C-ordered array of targets, with element strides.
enum { DENSE_ARRAY = COMMON_ARRAY_COUNT, TIE_MASK_ARRAY, ARRAY_COUNT };

// Bit j * WIDTH + k tells whether item j of a batch ties in slice k.
template <int WIDTH> using TieMask = If<WIDTH == 1, u8, u32>;

// TIE_MASK_ARRAY has one element for each batch.
template <int WIDTH, class Tiling, class Range>
DEVICE BatchIterator<TieMask<WIDTH>> make_mask_iterator(const char* tie_masks, const Tiling& tiling,
                                                        const Range& range) {
  const i64 stride = tiling.axis_strides[TIE_MASK_ARRAY];
  const i64 offset =
      range.slice_offsets[TIE_MASK_ARRAY] + (range.chunk_start / BATCH_SIZE + range.lane) * stride;
  return {tie_masks + offset, stride, stride * tiling.lane_count};
}

// Adds each target's tied items to the zeroed `tie_counts`, and writes `tie_masks` unless null.
// Grid: that of `tiling`, with `table` in dynamic shared memory.
template <class T, class Index, class Count, int WIDTH, class Target, int RANK>
__global__ void count_ties(SliceTilingParams<RANK, ARRAY_COUNT> tiling, SharedTableParams table,
                           u64 extent, u64 vector_mask, const char* __restrict__ index,
                           const char* __restrict__ src, const char* __restrict__ extrema,
                           char* tie_counts, char* __restrict__ tie_masks) {
  using Run = TargetRun<AtomicSum<Count>, WIDTH, Target>;
  using Items = Vector<T, WIDTH>;
  const auto range = tiling.get_thread_range();
  BlockAggregator<AtomicSum<Count>, WIDTH, Target, SHARED_CACHE, false> aggregator(
      table, range.slice, range.lane);
  extrema += range.slice_offsets[TARGET_ARRAY];
  tie_counts += range.slice_offsets[DENSE_ARRAY] * sizeof(Count);
  const Target count_stride = tiling.axis_strides[DENSE_ARRAY] * sizeof(Count);

  const auto spill_run = [&](const Run& run) {
    Count* counts = get_address<Count>(tie_counts, run.target, count_stride);
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      if (run.states[k]) add_atomically(counts + k, run.states[k]);
    }
  };

  auto index_iterator = make_batch_iterator<Index>(index, INDEX_ARRAY, tiling, range, vector_mask);
  auto item_iterator = make_batch_iterator<Items>(src, SOURCE_ARRAY, tiling, range, vector_mask);
  auto mask_iterator = make_mask_iterator<WIDTH>(tie_masks, tiling, range);
  const auto count_batch = [&](u32 valid_count) {
    const auto indices = index_iterator.load_batch(valid_count);
    const auto items = item_iterator.load_batch(valid_count);
    const auto targets = resolve_indices<Target>(indices, valid_count, extent, nullptr);
    Items target_extrema[BATCH_SIZE] = {};
#pragma unroll
    for (int j = 0; j < BATCH_SIZE; ++j) {
      if (targets[j] == INVALID_INDEX<Target>) continue;
      target_extrema[j] = load_vector<WIDTH>(
          &get_element<T>(extrema, targets[j] * tiling.axis_strides[TARGET_ARRAY]));
    }
    u32 batch_mask = 0;
#pragma unroll
    for (int j = 0; j < BATCH_SIZE; ++j) {
      Run item = {targets[j]};
      u32 item_mask = 0;
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) {
        item.states[k] = is_tied(items[j][k], target_extrema[j][k]);
        item_mask |= u32(item.states[k]) << k;
      }
      if (!item_mask || targets[j] == INVALID_INDEX<Target>) continue;
      batch_mask |= item_mask << j * WIDTH;
      aggregator.add_item(item, spill_run);
    }
    if (tie_masks) get_element<TieMask<WIDTH>>(mask_iterator.address) = batch_mask;
  };
  for_each_batch(range, tiling.lane_count, count_batch, index_iterator, item_iterator,
                 mask_iterator);
  aggregator.emit_table(tiling.lane_count, spill_run, spill_run);
}

// Writes the gradient of each tie of a target to `tie_grads`, and that of x to `x_grad`.
// `indexer` gives the offsets in x, `extrema` and `grad`. Grid: that of `map_targets`.
template <class T, class Count, int RANK>
__global__ void divide_target_grads(StridedIndexer<3, RANK> indexer, u64 target_count,
                                    u64 include_self, const char* __restrict__ x,
                                    const char* __restrict__ extrema, const char* __restrict__ grad,
                                    const Count* __restrict__ tie_counts, T* __restrict__ tie_grads,
                                    T* __restrict__ x_grad) {
  struct Inputs {
    Count tie_count;
    T grad;
    T old_value;
    T extremum;
  };
  const auto load_inputs = [&](u64 target) {
    const auto offsets = indexer.get_offsets(target);
    Inputs inputs = {tie_counts[target], get_element<T>(grad, offsets[2])};
    if (include_self) {
      inputs.old_value = get_element<T>(x, offsets[0]);
      inputs.extremum = get_element<T>(extrema, offsets[1]);
    }
    return inputs;
  };
  map_targets(target_count, load_inputs, [&](u64 target, Inputs inputs) {
    // Without include_self, the old value is the result only if the target had no items.
    const bool is_old_tied =
        include_self ? is_tied(inputs.old_value, inputs.extremum) : !inputs.tie_count;
    const Count tie_count = inputs.tie_count + (is_old_tied ? 1 : 0);
    T tie_grad = inputs.grad;
    if (tie_count > 1) {
      tie_grad = convert<T>(divide(convert<Accumulate<T>>(tie_grad), Accumulate<T>(tie_count)));
    }
    tie_grads[target] = tie_grad;
    x_grad[target] = is_old_tied ? tie_grad : T{};
  });
}

// Writes `src_grad`, which is SOURCE_ARRAY: `tie_grads` for tied items, and 0 for the others.
// Word is the unsigned integer as wide as T. Grid: that of `tiling`.
template <class Word, class Index, int WIDTH, int RANK>
__global__ void gather_tie_grads(SliceTilingParams<RANK, ARRAY_COUNT> tiling, u64 extent,
                                 u64 vector_mask, const char* __restrict__ index,
                                 const char* __restrict__ tie_masks,
                                 const Word* __restrict__ tie_grads, char* __restrict__ src_grad) {
  using Items = Vector<Word, WIDTH>;
  const auto range = tiling.get_thread_range();
  tie_grads += range.slice_offsets[DENSE_ARRAY];
  auto index_iterator = make_batch_iterator<Index>(index, INDEX_ARRAY, tiling, range, vector_mask);
  auto grad_iterator =
      make_batch_iterator<Items>(src_grad, SOURCE_ARRAY, tiling, range, vector_mask);
  auto mask_iterator = make_mask_iterator<WIDTH>(tie_masks, tiling, range);
  const auto gather_batch = [&](u32 valid_count) {
    const u32 batch_mask = mask_iterator.load_item();
    Vector<Items, BATCH_SIZE> item_grads = {};
    if (batch_mask) {
      const auto indices = index_iterator.load_batch(valid_count);
#pragma unroll
      for (int j = 0; j < BATCH_SIZE; ++j) {
        const u32 item_mask = batch_mask >> j * WIDTH & ((1 << WIDTH) - 1);
        if (!item_mask) continue;
        visit_valid_index(indices[j], extent, nullptr, [&](u64 target) {
          const Items grads =
              load_vector<WIDTH>(tie_grads + target * tiling.axis_strides[DENSE_ARRAY]);
#pragma unroll
          for (int k = 0; k < WIDTH; ++k) item_grads[j][k] = item_mask >> k & 1 ? grads[k] : 0;
        });
      }
    }
    grad_iterator.store_batch(valid_count, item_grads);
  };
  for_each_batch(range, tiling.lane_count, gather_batch, index_iterator, grad_iterator,
                 mask_iterator);
}

}  // namespace cuops::scatter
