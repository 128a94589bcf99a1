// The fix-up launch, which completes the segments that cross partitions.
#pragma once
#include "block/reduce.cuh"
#include "segment/merge_path.cuh"

namespace cuops::segment {

constexpr int FIXUP_THREADS = 256;

// Calls `finish(carry_index, segment, vector, states)` for each head partial, with the states of
// its whole segment. Reducer is a VectorReducer.
//
// A thread takes one carry index. Its segment consists of its head partial and the run of
// carry-outs just before it. At most one run starts in an earlier block, and the whole block
// reduces that part, so the work is linear and balanced. Blocks need no ordering: they share only
// the carry-outs, which the previous launch wrote.
template <class Reducer, class Policy, class Finish>
DEVICE void merge_carries(Problem<Policy> problem, Finish finish) {
  using States = typename Reducer::State;
  __shared__ States windows[FIXUP_THREADS];
  __shared__ i64 prefix_length;
  const MergePath& path = problem.params.path;
  const States* carry_outs = problem.template get_carry_outs<States>();
  const int thread = threadIdx.x;
  const i64 block_start = i64(blockIdx.x) * FIXUP_THREADS;
  const i64 carry_index = block_start + thread;
  const i64 vector = carry_index / path.partition_count;
  const i64 partition = carry_index % path.partition_count;

  i64 segment = 0;
  i64 run_length = 0;
  States total = {};
  States window = {};
  if (vector < path.vectors_per_row) {
    window = carry_outs[carry_index];
    total = problem.template get_head_partials<States>()[carry_index];
    segment = problem.first_segments[partition];
    if (segment < problem.first_segments[partition + 1]) {
      const i64 first_partition = path.get_partition(segment, problem.offsets[segment]);
      run_length = partition - select_max(first_partition, 0ll);
    }
  }
  windows[thread] = window;
  const bool starts_before_block = run_length > thread;
  if (starts_before_block) prefix_length = run_length - thread;

  if (__syncthreads_or(starts_before_block)) {
    const i64 count = prefix_length;
    States prefix = Reducer::get_identity();
#pragma unroll 8
    for (i64 k = thread; k < count; k += FIXUP_THREADS) {
      prefix = Reducer::merge_states(prefix, carry_outs[block_start - count + k]);
    }
    prefix = reduce_block<Reducer, FIXUP_THREADS>(prefix);
    if (starts_before_block) total = Reducer::merge_states(prefix, total);
  }

  // In each iteration a window covers `width` carry-outs, and a run takes one window if its length
  // in this block has that bit. A window that covers two segments is never taken.
  const int length = starts_before_block ? thread : select_max(run_length, 0ll);
  for (int width = 1; __syncthreads_or(length >= width); width *= 2) {
    if (length & width) {
      total = Reducer::merge_states(windows[thread - 1 - (length & width - 1)], total);
    }
    window = Reducer::merge_states(windows[select_max(thread - width, 0)], window);
    __syncthreads();
    windows[thread] = window;
  }
  if (run_length > 0) finish(carry_index, segment, vector, total);
}

}  // namespace cuops::segment
