// Segmented reductions. Policy is a TilePolicy; ResultWriter describes the other arguments.
#include "segment/carry_fixup.cuh"
#include "segment/result_writer.cuh"

namespace cuops::segment {

// One warp per partition and column tile. `workspace` is null if there are no carries: with one
// partition, or without per-row inputs.
template <class Policy, class Op, class Out>
__global__ void __launch_bounds__(PARTITION_THREADS, Policy::MIN_BLOCKS)
    reduce_segments(const SegmentParams<Policy::RANK> params, const i64* offsets, const i64* order,
                    i64* workspace, const typename Op::Item* x, Out* values, i64* indices,
                    Vector<Out, 2> fill) {
  Partition<Policy> partition({params, offsets, order, workspace});
  if (!partition.is_valid()) return;
  partition.search_diagonals();
  const auto loader = RowLoader<Policy, typename Op::Item>::make_loader(partition, 0, x);
  reduce_partition(partition, loader,
                   ResultWriter<Policy, Op, Out>{partition, x, values, indices, fill});
}

// One thread per partition and vector. It writes the results of segments that cross partitions.
template <class Policy, class Op, class Out>
__global__ void __launch_bounds__(FIXUP_THREADS, 2)
    fix_up_reduce(const SegmentParams<Policy::RANK> params, const i64* offsets, const i64* order,
                  i64* workspace, const typename Op::Item* x, Out* values, i64* indices,
                  Vector<Out, 2> fill) {
  const Problem<Policy> problem{params, offsets, order, workspace};
  const ResultWriter<Policy, Op, Out> writer{problem, x, values, indices, fill};
  merge_carries<VectorReducer<typename Op::Reducer, Policy::WIDTH>>(
      problem, [&](i64, i64 segment, i64 vector, auto states) {
        writer.write_result(segment, vector, states, offsets[segment + 1] - offsets[segment]);
      });
}

}  // namespace cuops::segment
