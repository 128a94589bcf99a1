// Reductions of the terms of edges, which exist only in registers. Terms is an EdgeTerms.
#include "segment/edge_terms.cuh"
#include "segment/result_writer.cuh"
#include "warp/reduce.cuh"

namespace cuops::segment {

constexpr int EDGE_DOT_THREADS = 256;

// `reduce_segments` for the terms of edges. `fix_up_reduce` completes it.
template <class Policy, class Op, class Out, class Terms, class T = typename Terms::T>
__global__ void __launch_bounds__(PARTITION_THREADS, Policy::MIN_BLOCKS)
    reduce_edges(const SegmentParams<Policy::RANK> params, const i64* offsets, const i64* order,
                 i64* workspace, Out* values, Vector<Out, 2> fill,
                 const typename Terms::Params edge_params, const T* x, const T* weights,
                 const T* grad, const T* mask_x, const T* mask_weights, const T* extrema,
                 const typename Terms::Id* sources, const i64* targets) {
  Partition<Policy> partition({params, offsets, order, workspace});
  if (!partition.is_valid()) return;
  partition.search_diagonals();
  const Terms terms{
      edge_params, {x, weights, grad, mask_x, mask_weights, extrema}, sources, targets};
  const EdgeLoader<Policy, Terms> loader{{}, terms.skip_columns(partition.vector * Policy::WIDTH)};
  reduce_partition(partition, loader,
                   ResultWriter<Policy, Op, Out>{partition, nullptr, values, nullptr, fill});
}

// Sums the terms of each weight, which covers `columns_per_weight` adjacent columns of its edge.
// A group of adjacent lanes takes one weight.
template <class Terms, int WIDTH, class T = typename Terms::T>
__global__ void __launch_bounds__(EDGE_DOT_THREADS)
    sum_edge_columns(T* out, i64 weight_count, i64 weights_per_edge, i64 columns_per_weight,
                     i64 log2_group_size, const typename Terms::Params edge_params, const T* x,
                     const T* weights, const T* grad, const T* mask_x, const T* mask_weights,
                     const T* extrema, const typename Terms::Id* sources, const i64* targets) {
  using Reducer = Sum<typename Terms::Term>;
  const Terms terms{
      edge_params, {x, weights, grad, mask_x, mask_weights, extrema}, sources, targets};
  const int group_size = 1 << log2_group_size;
  const int lane = threadIdx.x & group_size - 1;
  const i64 weight = i64(blockIdx.x) * EDGE_DOT_THREADS + threadIdx.x >> log2_group_size;
  auto total = Reducer::get_identity();
  if (weight < weight_count) {
    const i64 edge = weight / weights_per_edge;
    const i64 first_column = (weight - edge * weights_per_edge) * columns_per_weight;
    for (i64 column = lane * WIDTH; column < columns_per_weight; column += group_size * WIDTH) {
      const auto items =
          terms.skip_columns(first_column + column).template compute_terms<WIDTH>(edge);
      total = Reducer::merge_states(total, reduce_vector(Reducer(), items));
    }
  }
  total = reduce_warp<Reducer>(total, group_size);
  if (weight < weight_count && lane == 0) out[weight] = convert<T>(total);
}

}  // namespace cuops::segment
