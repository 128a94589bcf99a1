// The gradient of a scatter product: each target's extended product is accumulated with atomics,
// and then each factor is divided out of it. Only launch order synchronizes blocks.
//
// T is the element type. Target holds an index along the axis. `products` is C-ordered.
#include "scatter/block_aggregator.cuh"
#include "scatter/item_stream.cuh"
#include "scatter/target_map.cuh"
#include "segment/operators.cuh"

namespace cuops::scatter {

using segment::ExtendedProduct;
using ProductState = ExtendedProduct::State;

// TARGET_ARRAY is `grad`. PRODUCT_ARRAY has element strides.
enum { PRODUCT_ARRAY = COMMON_ARRAY_COUNT, SOURCE_GRAD_ARRAY, ARRAY_COUNT };

// A ProductState in two words. Each count takes two bits in unary, so an atomic OR saturates it.
struct alignas(16) PackedProduct {
  static constexpr int ZERO_SHIFT = 0;
  static constexpr int INFINITY_SHIFT = 2;
  static constexpr int EXPONENT_SHIFT = 4;
  u64 fraction_bits;
  u64 exponent_and_counts;

  PackedProduct() = default;
  DEVICE PackedProduct(ProductState state)
      : fraction_bits(to_bits(state.fraction)),
        exponent_and_counts(u64(state.exponent) << EXPONENT_SHIFT |
                            to_unary(state.infinity_count) << INFINITY_SHIFT |
                            to_unary(state.zero_count) << ZERO_SHIFT) {}

  DEVICE operator ProductState() const {
    return {from_bits<f64>(fraction_bits), i64(exponent_and_counts) >> EXPONENT_SHIFT,
            get_count(ZERO_SHIFT), get_count(INFINITY_SHIFT)};
  }

  // The thread that renormalizes the fraction adds the compensation to the exponent, so the two
  // words are consistent once all threads have finished.
  DEVICE void multiply_atomically(ProductState factor) {
    i64 exponent;
    update_word(&fraction_bits, load_volatile(&fraction_bits), [&](u64 bits) {
      const ProductState merged = ExtendedProduct::merge_states({from_bits<f64>(bits)}, factor);
      exponent = merged.exponent;
      return to_bits(merged.fraction);
    });
    if (exponent) atomicAdd(&exponent_and_counts, u64(exponent) << EXPONENT_SHIFT);
    add_count(ZERO_SHIFT, factor.zero_count);
    add_count(INFINITY_SHIFT, factor.infinity_count);
  }

 private:
  static DEVICE u64 to_unary(u32 count) { return (1 << count) - 1; }
  DEVICE u32 get_count(int shift) const { return __popc(exponent_and_counts >> shift & 3); }

  DEVICE void add_count(int shift, u32 count) {
    if (count && (atomicOr(&exponent_and_counts, to_unary(count) << shift) >> shift & 3) == 1) {
      atomicOr(&exponent_and_counts, to_unary(2) << shift);
    }
  }
};

// The part of a reducer of `atomic_reducers.cuh` that BlockAggregator uses.
struct AtomicExtendedProduct : ExtendedProduct {
  using Shared = PackedProduct;
  static constexpr bool FILTERS_ATOMICS = false;

  static DEVICE void merge_shared(Shared* accumulator, State factor) {
    accumulator->multiply_atomically(factor);
  }
};

template <class T> DEVICE ProductState make_factor(T value) {
  return ExtendedProduct::make_state(convert<f64>(value), 0);
}

template <class T> DEVICE T compute_factor_grad(T factor, PackedProduct product, T grad) {
  using Op = segment::ProdGrad<T>;
  return Op::map_item(factor, T{}, Op::make_summary(product, grad, T{}));
}

// Starts each product from its element of x, or from 1 if x is null. `indexer` gives the offsets in
// x and `grad`. Grid: that of `map_targets`.
template <class T, int RANK>
__global__ void initialize_products(StridedIndexer<2, RANK> indexer, u64 target_count,
                                    const char* __restrict__ x,
                                    PackedProduct* __restrict__ products) {
  map_targets(
      target_count,
      [&](u64 target) {
        return x ? get_element<T>(x, indexer.get_offsets(target)[0]) : convert<T>(1.0f);
      },
      [&](u64 target, T old_value) { products[target] = make_factor(old_value); });
}

// Multiplies `src` into `products`. Grid: that of `tiling`, with `table` in dynamic shared memory.
template <class T, class Index, class Target, int RANK>
__global__ void multiply_items(SliceTilingParams<RANK, ARRAY_COUNT> tiling, SharedTableParams table,
                               u64 extent, u64 vector_mask, const char* __restrict__ index,
                               const char* __restrict__ src, PackedProduct* products) {
  using Run = TargetRun<AtomicExtendedProduct, 1, Target>;
  const auto range = tiling.get_thread_range();
  BlockAggregator<AtomicExtendedProduct, 1, Target, SHARED_CACHE, false> aggregator(
      table, range.slice, range.lane);
  products += range.slice_offsets[PRODUCT_ARRAY];
  const auto spill_run = [&](const Run& run) {
    products[run.target * tiling.axis_strides[PRODUCT_ARRAY]].multiply_atomically(run.states[0]);
  };
  auto index_iterator = make_batch_iterator<Index>(index, INDEX_ARRAY, tiling, range, vector_mask);
  auto item_iterator = make_batch_iterator<T>(src, SOURCE_ARRAY, tiling, range, vector_mask);
  const auto multiply_batch = [&](u32 valid_count) {
    const auto indices = index_iterator.load_batch(valid_count);
    const auto items = item_iterator.load_batch(valid_count);
    const auto targets = resolve_indices<Target>(indices, valid_count, extent, nullptr);
#pragma unroll
    for (int j = 0; j < BATCH_SIZE; ++j) {
      aggregator.add_item({targets[j], 1, {make_factor(items[j])}}, spill_run);
    }
  };
  for_each_batch(range, tiling.lane_count, multiply_batch, index_iterator, item_iterator);
  aggregator.emit_table(tiling.lane_count, spill_run, spill_run);
}

// Writes `src_grad`, with 0 for an item that is out of range. Grid: that of `tiling`.
template <class T, class Index, class Target, int RANK>
__global__ void write_item_grads(SliceTilingParams<RANK, ARRAY_COUNT> tiling, u64 extent,
                                 u64 vector_mask, const char* __restrict__ index,
                                 const char* __restrict__ src, const char* __restrict__ grad,
                                 const PackedProduct* __restrict__ products,
                                 char* __restrict__ src_grad) {
  const auto range = tiling.get_thread_range();
  grad += range.slice_offsets[TARGET_ARRAY];
  products += range.slice_offsets[PRODUCT_ARRAY];
  auto index_iterator = make_batch_iterator<Index>(index, INDEX_ARRAY, tiling, range, vector_mask);
  auto item_iterator = make_batch_iterator<T>(src, SOURCE_ARRAY, tiling, range, vector_mask);
  auto grad_iterator =
      make_batch_iterator<T>(src_grad, SOURCE_GRAD_ARRAY, tiling, range, vector_mask);
  const auto write_batch = [&](u32 valid_count) {
    const auto indices = index_iterator.load_batch(valid_count);
    const auto items = item_iterator.load_batch(valid_count);
    const auto targets = resolve_indices<Target>(indices, valid_count, extent, nullptr);
    Vector<T, BATCH_SIZE> item_grads = {};
#pragma unroll
    for (int j = 0; j < BATCH_SIZE; ++j) {
      if (targets[j] == INVALID_INDEX<Target>) continue;
      item_grads[j] = compute_factor_grad(
          items[j], products[targets[j] * tiling.axis_strides[PRODUCT_ARRAY]],
          get_element<T>(grad, targets[j] * tiling.axis_strides[TARGET_ARRAY]));
    }
    grad_iterator.store_batch(valid_count, item_grads);
  };
  for_each_batch(range, tiling.lane_count, write_batch, index_iterator, item_iterator,
                 grad_iterator);
}

// Writes the C-ordered `x_grad`. `indexer` and grid: those of `initialize_products`.
template <class T, int RANK>
__global__ void write_old_grads(StridedIndexer<2, RANK> indexer, u64 target_count,
                                const char* __restrict__ x, const char* __restrict__ grad,
                                const PackedProduct* __restrict__ products,
                                T* __restrict__ x_grad) {
  const auto load_old_grad = [&](u64 target) {
    const auto offsets = indexer.get_offsets(target);
    return compute_factor_grad(get_element<T>(x, offsets[0]), products[target],
                               get_element<T>(grad, offsets[1]));
  };
  map_targets(target_count, load_old_grad, [&](u64 target, T value) { x_grad[target] = value; });
}

}  // namespace cuops::scatter
