// The work decomposition of a reduction. The reduced axis of each column is divided into splits,
// and one thread group, which lies within a block, reduces each split.
#pragma once
#include "reduce/batches.cuh"

namespace cuops::reduce {

constexpr int MAX_BLOCK_THREADS = 256;

// The split count may exceed the limit on one grid dimension.
DEVICE u32 get_split_index() { return blockIdx.z * gridDim.y + blockIdx.y; }

// The number of indices in [first_index, first_index + split_size) that are below `extent`.
DEVICE u32 clamp_split_size(i64 first_index, i64 split_size, i64 extent) {
  return max(0ll, min(split_size, extent - first_index));
}

struct ThreadGroup {
  u32 thread_index;  // in the block
  u32 thread_rank, size;
  u32 thread_stride;  // in thread_index, between consecutive ranks

  // The ranks interleave over a split's vectors.
  DEVICE ThreadRange get_range(u32 batch_size, u32 vector_count) const {
    return {thread_rank, thread_rank, size, batch_size * size, vector_count};
  }
};

// A column block has the dimensions (adjacent columns, group size, sets of adjacent columns).
DEVICE ThreadGroup get_column_group() {
  return {(threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, threadIdx.y,
          blockDim.y, blockDim.x};
}

DEVICE i64 get_column_index() {
  return (i64(blockIdx.x) * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
}

// A shared-memory tree reduction of WIDTH states over each group of the block. Unlike in
// reduce_block, groups are strided and sized at run time. Rank 0 gets the results, or every rank
// if BROADCASTS. Every thread of the block must call it, once.
template <class Reducer, bool BROADCASTS = false, int WIDTH>
DEVICE void reduce_group(typename Reducer::State (&states)[WIDTH], ThreadGroup group) {
  __shared__ typename Reducer::State shared_states[WIDTH][MAX_BLOCK_THREADS];
  const auto [thread_index, thread_rank, size, thread_stride] = group;
  const auto store_states = [&] {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) shared_states[k][group.thread_index] = states[k];
  };
  // A thread stores once, when it becomes inactive, so each level needs only one barrier.
#pragma unroll 1
  for (u32 half = size / 2; half; half /= 2) {
    if (thread_rank >= half && thread_rank < 2 * half) store_states();
    __syncthreads();
    if (thread_rank >= half) continue;
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      states[k] =
          Reducer::merge_states(states[k], shared_states[k][thread_index + half * thread_stride]);
    }
  }
  if (BROADCASTS && size > 1) {
    if (thread_rank == 0) store_states();
    __syncthreads();
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      states[k] = shared_states[k][thread_index - thread_rank * thread_stride];
    }
  }
}

}  // namespace cuops::reduce
