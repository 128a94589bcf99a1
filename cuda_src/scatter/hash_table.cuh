// Open-addressing hash tables in a scatter's workspace, with accumulators for a few of its targets.
//
// A target is identified by a key and a broadcast index, which numbers the slices that share one
// broadcast index array. A slot has one tag, and an accumulator for each of those slices. Slots are
// cleared before the launch that claims them, and read only after it. A tag is set once, and
// accumulators change only by atomics, so no thread depends on the order of another's writes.
#pragma once
#include "block/slice_tiling.cuh"
#include "scatter/atomic_reducers.cuh"
#include "thread/index_check.cuh"

namespace cuops::scatter {

using HashTag = u64;  // the key plus one, or 0 in a free slot

DEVICE u32 hash_key(u64 key) {
  const u32 product = (u32(key) + u32(key >> 32) * 0x85EBCA6B) * 0x9E3779B1;
  return (product ^ product >> 15) * 0xC2B2AE35;
}

struct HashTable {
  u64 tags_offset;  // in bytes from the start of the workspace, as is the next
  u64 accumulators_offset;
  u64 broadcast_count;
  u32 slot_count;  // a prime from 11 to 2^31 - 1, or 0 if there is no table

  DEVICE HashTag* get_tag(char* workspace, u32 slot) const {
    return &get_element<HashTag>(workspace, tags_offset) + slot;
  }

  template <class T>
  DEVICE T* get_accumulator(char* workspace, u32 slot, u64 broadcast_index) const {
    return &get_element<T>(workspace, accumulators_offset) +
           (slot * broadcast_count + broadcast_index);
  }

  // The slot of `key` by double hashing, or INVALID_INDEX. If INSERTS, a missing key claims a free
  // slot. Eight consecutive keys probe adjacent slots, for locality.
  template <bool INSERTS> DEVICE u32 find_slot(char* workspace, u64 key, u32 max_probes) const {
    const u32 hash = hash_key(key / 8);
    u32 slot = __umulhi(hash, slot_count - 7) + key % 8;
#pragma unroll 1
    for (u32 probe = 0; probe < max_probes; ++probe) {
      HashTag* const address = get_tag(workspace, slot);
      HashTag tag = INSERTS ? load_volatile(address) : *address;
      if (!tag && !INSERTS) break;
      if (!tag) tag = atomicCAS(address, 0, key + 1);
      if (!tag || tag == key + 1) return slot;
      slot += 1 + __umulhi(hash * 0x9E3779B1, slot_count - 1);
      slot = min(slot, slot - slot_count);
    }
    return INVALID_INDEX<u32>;
  }
};

// Limits the rounding error of float32 sums, which grows once a sum is much larger than its terms.
//
// One term in `flush_interval`, sampled pseudo-randomly, is compared with its accumulator. An
// accumulator `flush_interval` times as large is flushed into a float64 one in this table. So for
// any distribution of targets, only about `flush_interval` consecutive additions round badly, and
// the table needs no more slots than there are samples. The exchange is atomic, so no term is lost.
struct WideSumTable {
  // Slices that share an index but not a cache sample extra terms, which can fill the table.
  // Unbounded probing would then take quadratic time, so a target without a slot is not flushed.
  static constexpr u32 MAX_PROBES = 128;

  HashTable table;
  u64 used_flag_offset;  // of a workspace byte that the first flush sets
  u32 flush_interval;
  u32 sample_threshold;  // 2^32 / flush_interval, or 0 if there is no table

  template <int N>
  DEVICE void flush_accumulators(char* workspace, u64 key, u64 broadcast_index, f32* accumulators,
                                 Vector<f32, N> terms) const {
    u32 flush_mask = 0;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const f32 sum = load_volatile(accumulators + k);
      flush_mask |= u32((terms[k] != 0) & (fabsf(sum) > flush_interval * fabsf(terms[k]))) << k;
    }
    const u32 slot =
        flush_mask ? table.find_slot<true>(workspace, key, MAX_PROBES) : INVALID_INDEX<u32>;
    if (slot == INVALID_INDEX<u32>) return;
    if (!workspace[used_flag_offset]) workspace[used_flag_offset] = 1;
#pragma unroll 1
    for (; flush_mask; flush_mask &= flush_mask - 1) {
      const int k = __ffs(flush_mask) - 1;
      // This leaves +0, because -0 is the identity and would mean that the target had no items.
      atomicAdd(table.get_accumulator<f64>(workspace, slot, broadcast_index + k),
                convert<f64>(atomicExch(accumulators + k, 0.0f)));
    }
  }

  DEVICE bool is_used(const char* workspace) const {
    return sample_threshold && workspace[used_flag_offset];
  }

  DEVICE f32 add_flushed_sum(char* workspace, u64 key, u64 broadcast_index, f32 sum) const {
    const u32 slot = table.find_slot<false>(workspace, key, MAX_PROBES);
    if (slot == INVALID_INDEX<u32>) return sum;
    const f64 flushed_sum = *table.get_accumulator<f64>(workspace, slot, broadcast_index);
    return flushed_sum == 0 ? sum : convert<f32>(flushed_sum + convert<f64>(sum));
  }
};

// The workspace starts with the item counts: one for each key, or for each slot of `sparse`.
struct WorkspaceParams {
  HashTable sparse;  // the accumulators in GLOBAL_HASH mode
  WideSumTable wide_sums;
};

}  // namespace cuops::scatter
