// The prefix sum of a histogram with BINS_PER_THREAD consecutive bins for each thread of a block.
#pragma once
#include "block/scan.cuh"
#include "thread/vector.cuh"

namespace cuops {

// Returns `base` plus the exclusive sums for this thread's bins, and sets `end` to the next such
// sum. Every thread must make the call.
template <int THREADS, int BINS_PER_THREAD>
DEVICE Vector<u32, BINS_PER_THREAD> scan_histogram(const u32* histogram, u32 base, u32& end) {
  const auto counts = load_vector<BINS_PER_THREAD>(histogram + threadIdx.x * BINS_PER_THREAD);
  Vector<u32, BINS_PER_THREAD> starts;
  end = 0;
#pragma unroll
  for (int k = 0; k < BINS_PER_THREAD; ++k) {
    starts[k] = end;
    end += counts[k];
  }
  base += scan_block_exclusive<THREADS>(end).prefix;
  end += base;
#pragma unroll
  for (u32& start : starts.items) start += base;
  return starts;
}

}  // namespace cuops
