// The private copies that a Segments keeps of its ids or offsets. Each block has THREADS threads.
#include "thread/types.cuh"
#include "warp/shuffle.cuh"

namespace cuops::segment {

constexpr int THREADS = 256;

// The zeroed result of `validate_ids`.
struct IdSummary {
  u64 invalid_count;
  u64 first_invalid_distance;  // from the first invalid id to the end
  u64 max_id;                  // of the valid ones
  u64 is_unsorted;
};

template <class Index> DEVICE bool is_negative(Index index) {
  return is_signed_integer<Index> && i64(index) < 0;
}

DEVICE u64 scan_warp_maximum(u64 value) {
#pragma unroll
  for (int delta = 1; delta < WARP_SIZE; delta *= 2) value = max(value, shuffle_up(value, delta));
  return value;
}

// The maximum up to this thread. `total` becomes the block's. Every thread must make the call.
DEVICE u64 scan_block_maximum(u64 value, u64& total) {
  __shared__ u64 warp_maxima[THREADS / WARP_SIZE];
  value = scan_warp_maximum(value);
  if (get_lane_id() == WARP_SIZE - 1) warp_maxima[get_warp_id()] = value;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int warp = 0; warp < THREADS / WARP_SIZE; ++warp) {
    if (warp == get_warp_id()) value = max(value, total);
    total = max(total, warp_maxima[warp]);
  }
  __syncthreads();
  return value;
}

// Copies `source` to `ids`, with `segment_count` for an invalid id, and summarizes it. Either
// result may be null. A negative `segment_count` is no upper bound.
template <class Index, class Id>
__global__ void __launch_bounds__(THREADS)
    validate_ids(const Index* source, Id* ids, IdSummary* summary, i64 stride, i64 row_count,
                 i64 segment_count) {
  u64 invalid_count = 0, distance = 0, max_id = 0;
  bool is_unsorted = false;
  for (i64 row = i64(blockIdx.x) * THREADS + threadIdx.x; row < row_count;
       row += i64(gridDim.x) * THREADS) {
    const Index id = source[row * stride];
    const bool is_valid = !is_negative(id) && (segment_count < 0 || u64(id) < u64(segment_count));
    if (ids) ids[row] = is_valid ? Id(id) : Id(segment_count);
    if (!summary) continue;
    if (is_valid) max_id = max(max_id, u64(id));
    else if (!invalid_count++) distance = row_count - row;
    if (row && !is_unsorted) is_unsorted = id < source[(row - 1) * stride];
  }
  if (!summary) return;
  if (invalid_count) {
    atomicAdd(&summary->invalid_count, invalid_count);
    atomicMax(&summary->first_invalid_distance, distance);
  }
  scan_block_maximum(max_id, max_id);
  is_unsorted = __syncthreads_or(is_unsorted);
  if (threadIdx.x) return;
  atomicMax(&summary->max_id, max_id);
  if (is_unsorted) atomicMax(&summary->is_unsorted, 1ull);
}

// One thread per offset finds the first of the sorted `ids` that is not below its segment.
template <class Index>
__global__ void __launch_bounds__(THREADS)
    find_offsets(const Index* ids, i64* offsets, i64 stride, i64 row_count, i64 segment_count) {
  const i64 segment = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (segment > segment_count) return;
  i64 low = 0;
  for (i64 high = row_count; low < high;) {
    const i64 middle = (low + high) / 2;
    if (i64(ids[middle * stride]) < segment) low = middle + 1;
    else high = middle;
  }
  offsets[segment] = low;
}

// The running maximum of `source`, within 0..2^63-1, in at most THREADS chunks of `chunk_size`. A
// launch with null `offsets` writes `chunk_maxima`; a single chunk does not need it.
template <class Index>
__global__ void __launch_bounds__(THREADS)
    clamp_offsets(const Index* source, i64* offsets, u64* chunk_maxima, i64 stride, i64 count,
                  i64 chunk_size) {
  u64 carry = 0;
  if (offsets) scan_block_maximum(threadIdx.x < blockIdx.x ? chunk_maxima[threadIdx.x] : 0, carry);
  const i64 end = min((blockIdx.x + 1) * chunk_size, count);
  for (i64 first = blockIdx.x * chunk_size; first < end; first += THREADS) {
    const i64 index = first + threadIdx.x;
    const Index offset = index < end ? source[index * stride] : Index(0);
    const u64 clamped = is_negative(offset) ? 0 : min(u64(offset), ~SIGN_BIT<i64>);
    const u64 maximum = scan_block_maximum(max(clamped, carry), carry);
    if (offsets && index < end) offsets[index] = maximum;
  }
  if (!offsets && !threadIdx.x) chunk_maxima[blockIdx.x] = carry;
}

}  // namespace cuops::segment
