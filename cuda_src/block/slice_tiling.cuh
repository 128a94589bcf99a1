// Assigns the axis slices of strided arrays to threads, as `cuops/cuda/slice_tiling.py` plans.
//
// A slice is the 1-D sequence of elements along the indexed axis. A block takes one chunk of a few
// slices and each thread stays on one slice, so any rank and strides cost one address calculation
// per thread. The threads of one slice are its lanes. Strides are in bytes.
#pragma once
#include "thread/strided_indexer.cuh"

namespace cuops {

// The order of the arrays in a tiling. A kernel may append its own.
enum { INDEX_ARRAY, SOURCE_ARRAY, TARGET_ARRAY, COMMON_ARRAY_COUNT };

// The loads that a thread of a streaming kernel has in flight.
constexpr int LOADS_PER_BATCH = 4;

template <int ARRAY_COUNT> struct ThreadRange {
  Offsets<ARRAY_COUNT> slice_offsets;
  i64 chunk_start;
  u32 chunk_size;  // 0 for a thread past the last slice
  u32 slice;       // within the block
  u32 lane;
};

// RANK is the most axes that `slice_indexer` can hold.
template <int RANK, int ARRAY_COUNT = COMMON_ARRAY_COUNT> struct SliceTilingParams {
  StridedIndexer<ARRAY_COUNT, RANK> slice_indexer;
  i64 axis_strides[ARRAY_COUNT];
  u64 slice_count;
  u64 blocks_per_chunk;
  StridedIndexer<1, 2> chunk_indexer;  // blockIdx.x / blocks_per_chunk
  u32 chunk_size;
  u32 last_chunk_index;
  u32 last_chunk_size;
  u32 slices_per_block;
  u32 lane_count;
  u32 has_adjacent_lanes;  // whether consecutive threads differ in lane, or else in slice
  u32 block_width;         // lane_count if has_adjacent_lanes, or else slices_per_block
  FastDivisor<u32> width_divisor;

  DEVICE ThreadRange<ARRAY_COUNT> get_thread_range() const {
    const u32 row = width_divisor.divide(threadIdx.x);
    const u32 column = threadIdx.x - row * block_width;
    const u32 slice = has_adjacent_lanes ? row : column;
    const u32 chunk = chunk_indexer.get_offsets(blockIdx.x)[0];
    const u32 slice_group = blockIdx.x - chunk * u32(blocks_per_chunk);
    const u64 global_slice = u64(slice_group) * slices_per_block + slice;
    const u32 size = chunk < last_chunk_index ? chunk_size : last_chunk_size;
    return {slice_indexer.get_offsets(global_slice), i64(u64(chunk) * chunk_size),
            global_slice < slice_count ? size : 0, slice, has_adjacent_lanes ? column : row};
  }
};

// A shared-memory table with `replica_count` slots for each entry of each slice of a block. The
// strides follow the thread order, which avoids bank conflicts.
struct SharedTableParams {
  u32 slot_count;
  u32 entry_count;
  u32 replica_count;  // a power of two
  u32 slice_stride;
  u32 entry_stride;
  u32 replica_stride;

  DEVICE u32 get_slot(u32 slice, u32 entry, u32 replica = 0) const {
    return slice * slice_stride + replica * replica_stride + entry * entry_stride;
  }
};

template <class T> DEVICE T& get_element(const char* base, i64 byte_offset = 0) {
  return *reinterpret_cast<T*>(const_cast<char*>(base) + byte_offset);
}

// The address of an element of a slice in global memory. With 32-bit operands this is one
// instruction, which the compiler misses once it has widened `stride` outside a loop.
template <class T> DEVICE T* get_address(char* slice, u32 index, u32 stride) {
  u64 address = __cvta_generic_to_global(slice);
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(index), "r"(stride));
  return static_cast<T*>(__cvta_global_to_generic(address));
}
template <class T> DEVICE T* get_address(char* slice, u64 index, u64 stride) {
  return &get_element<T>(slice, index * stride);
}

// An array at `byte_offset` in dynamic shared memory, with 32-bit address arithmetic.
template <class T> class SharedArray {
 public:
  DEVICE explicit SharedArray(u32 byte_offset = 0) {
    extern __shared__ __align__(16) char dynamic_shared[];
    address = u32(__cvta_generic_to_shared(dynamic_shared)) + byte_offset;
  }

  DEVICE T& operator[](u32 index) const {
    return *static_cast<T*>(__cvta_shared_to_generic(address + index * u32(sizeof(T))));
  }

  // Element `first + index * stride`. In a loop over `index` this is one instruction, whereas the
  // compiler would scale `index` to bytes first.
  DEVICE T& get_strided(u32 first, u32 index, u32 stride) const {
    u32 element = address + first * u32(sizeof(T));
    asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(element) : "r"(index), "r"(stride * u32(sizeof(T))));
    return *static_cast<T*>(__cvta_shared_to_generic(element));
  }

 private:
  u32 address;
};

}  // namespace cuops
