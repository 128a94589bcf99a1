// CUB's device algorithms behind one C function. cub.py builds a library for each ALGORITHM macro
// and KEY type. With null `workspace`, a call only reports `workspace_bytes`.
#include <cuda_bf16.h>

#include <cstdint>

#if defined(RADIX_SORT_PAIRS) || defined(RADIX_SORT_KEYS)
#include <cub/device/device_radix_sort.cuh>
#elif defined(SEGMENTED_SORT) || defined(SEGMENTED_SORT_DESCENDING)
#include <cub/device/device_segmented_sort.cuh>
#elif defined(SEGMENTED_RADIX_SORT) || defined(SEGMENTED_RADIX_SORT_DESCENDING)
#include <cub/device/device_segmented_radix_sort.cuh>
#elif defined(TOPK)
#include <cub/device/device_topk.cuh>
#else
#include <cub/device/device_segmented_reduce.cuh>
#endif

extern "C" int run_algorithm(void* workspace, size_t* workspace_bytes, const KEY* keys,
                             KEY* out_keys, const int64_t* indices, int64_t* out_indices,
                             const int* offsets, int item_count, int segment_count, int k) {
#define WORKSPACE workspace, *workspace_bytes
#define PAIRS WORKSPACE, keys, out_keys, indices, out_indices, item_count
#define SEGMENTS segment_count, offsets, offsets + 1
#if defined(RADIX_SORT_PAIRS)
  return cub::DeviceRadixSort::SortPairs(PAIRS);
#elif defined(RADIX_SORT_KEYS)
  return cub::DeviceRadixSort::SortKeys(WORKSPACE, keys, out_keys, item_count);
#elif defined(SEGMENTED_SORT)
  return cub::DeviceSegmentedSort::StableSortPairs(PAIRS, SEGMENTS);
#elif defined(SEGMENTED_SORT_DESCENDING)
  return cub::DeviceSegmentedSort::StableSortPairsDescending(PAIRS, SEGMENTS);
#elif defined(SEGMENTED_RADIX_SORT)
  return cub::DeviceSegmentedRadixSort::SortPairs(PAIRS, SEGMENTS);
#elif defined(SEGMENTED_RADIX_SORT_DESCENDING)
  return cub::DeviceSegmentedRadixSort::SortPairsDescending(PAIRS, SEGMENTS);
#elif defined(TOPK)
  using namespace cuda::execution;
  return cub::DeviceTopK::MaxPairs(PAIRS, k,
                                   require(determinism::not_guaranteed, output_ordering::unsorted));
#elif defined(SEGMENTED_SUM)
  return cub::DeviceSegmentedReduce::Sum(WORKSPACE, keys, out_keys, SEGMENTS);
#else
  // Each result is a pair of an index within the segment and a value.
  const auto pairs = reinterpret_cast<cub::KeyValuePair<int, KEY>*>(out_indices);
#if defined(SEGMENTED_ARG_MAX)
  return cub::DeviceSegmentedReduce::ArgMax(WORKSPACE, keys, pairs, SEGMENTS);
#else
  return cub::DeviceSegmentedReduce::ArgMin(WORKSPACE, keys, pairs, SEGMENTS);
#endif
#endif
}
