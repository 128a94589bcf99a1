// A stable block merge sort, for inputs that are a small part of a kernel's work. It compiles in a
// fraction of the time that BlockSort does.
#pragma once
#include "thread/types.cuh"

namespace cuops {

template <class Key> struct BlockMergeSort {
  static constexpr int ITEMS = 4;
  static constexpr int MAX_THREADS = 1024;

  Key keys[ITEMS * MAX_THREADS];
  u16 indices[ITEMS * MAX_THREADS];  // of the keys, before the sort

  // Sorts `load_key(0)` to `load_key(count - 1)`. `count` is a power of two from ITEMS to
  // ITEMS * blockDim.x. Every thread must make the call, which ends with a barrier.
  template <class LoadKey> DEVICE void sort_keys(u32 count, LoadKey load_key) {
    const u32 thread_count = count / ITEMS;
    const bool is_active = threadIdx.x < thread_count;
    Key thread_keys[ITEMS];
    u32 thread_indices[ITEMS];
    u32 slots[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      slots[k] = threadIdx.x + k * thread_count;
      thread_indices[k] = slots[k];
      if (is_active) thread_keys[k] = load_key(slots[k]);
    }
#pragma unroll 1
    for (u32 run_size = 1;; run_size *= 2) {
#pragma unroll
      for (int k = 0; k < ITEMS && is_active; ++k) {
        keys[slots[k]] = thread_keys[k];
        indices[slots[k]] = thread_indices[k];
      }
      __syncthreads();
      if (run_size == count) return;
      if (is_active) {
#pragma unroll
        for (int k = 0; k < ITEMS; ++k) {
          slots[k] = threadIdx.x + k * thread_count;
          thread_keys[k] = keys[slots[k]];
          thread_indices[k] = indices[slots[k]];
        }
        find_merged_slots(slots, thread_keys, run_size);
      }
      __syncthreads();
    }
  }

 private:
  // Replaces `slots` by those after each pair of runs is merged, by binary search in the other run.
  DEVICE void find_merged_slots(u32 (&slots)[ITEMS], const Key (&thread_keys)[ITEMS],
                                u32 run_size) const {
    constexpr u32 KEY_BYTES = sizeof(Key);
    u32 offsets[ITEMS];  // of the other run's first later key; in bytes, which saves instructions
    Key bounds[ITEMS];   // the largest key that comes earlier
    const u8* bytes = reinterpret_cast<const u8*>(keys);
    const auto is_earlier = [&](int k, u32 offset) {
      return *reinterpret_cast<const Key*>(bytes + offset) <= bounds[k];
    };
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      offsets[k] = ((slots[k] ^ run_size) & -run_size) * KEY_BYTES;
      bounds[k] = thread_keys[k] - (slots[k] & run_size ? 0 : 1);
    }
#pragma unroll 1
    for (u32 stride = run_size / 2 * KEY_BYTES; stride >= KEY_BYTES; stride /= 2) {
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) {
        if (is_earlier(k, offsets[k] + (stride - KEY_BYTES))) offsets[k] += stride;
      }
    }
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      u32 earlier_count = offsets[k] / KEY_BYTES & (run_size - 1);
      if (is_earlier(k, offsets[k])) ++earlier_count;
      const bool has_wrapped = bounds[k] > thread_keys[k];  // no key precedes the first run's zeros
      slots[k] = (slots[k] & ~run_size) + (has_wrapped ? 0 : earlier_count);
    }
  }
};

}  // namespace cuops
