// Splitters, which divide a row into buckets of about equal size for any distribution of values.
#pragma once
#include "sort/row_tiles.cuh"
#include "thread/sort_keys.cuh"

namespace cuops::sort {

// Stratified sampling: one random index from each of 2^log2_count equal parts of a row.
struct SampleIndices {
  u32 seed, length, log2_count;

  DEVICE u32 operator[](u32 k) const {
    u32 hash = (k + seed) * 0x9E3779B1;
    hash = (hash ^ hash >> 15) * 0x85EBCA77;
    return (u64(k) * length + __umulhi(hash ^ hash >> 13, length)) >> log2_count;
  }
};

// A complete binary search tree in which node j has the children 2j and 2j + 1, so that each level
// is in consecutive banks. A splitter is a key and an index in the row, which breaks ties.
template <class T> struct SplitterTree {
  Key<T> keys[BINS];
  u32 indices[BINS];
  u32 depth;
  u32 has_frequent_key;  // whether a splitter's key is frequent enough to need the indices

  // The node of the splitter that has `rank` buckets before it.
  static DEVICE u32 get_node(u32 rank, u32 depth) { return (rank | 1 << depth) >> __ffs(rank); }

  // Finds the buckets of N keys whose indices in the row are first_index + k * WARP_SIZE.
  template <bool BREAKS_TIES, int N>
  DEVICE void search_keys(u32 (&buckets)[N], const Key<T> (&queries)[N], u32 first_index) const {
    constexpr u32 KEY_BYTES = sizeof(Key<T>);
    const u8* tree = reinterpret_cast<const u8*>(keys);
    u32 offsets[N];  // of the nodes, in bytes, which saves one instruction in four
#pragma unroll
    for (u32& offset : offsets) offset = KEY_BYTES;
#pragma unroll 1
    for (u32 level = 0; level < depth; ++level) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        u32& offset = offsets[k];
        const Key<T> key = *reinterpret_cast<const Key<T>*>(tree + offset);
        const u32 index = first_index + k * WARP_SIZE;
        bool is_after = queries[k] > key;
        if (BREAKS_TIES) is_after |= (queries[k] == key) & (index > indices[offset / KEY_BYTES]);
        offset = 2 * offset + (is_after ? KEY_BYTES : 0);
      }
    }
#pragma unroll
    for (int k = 0; k < N; ++k) buckets[k] = offsets[k] / KEY_BYTES - (1 << depth);
  }
};

// A row's summary at one level of the sample sort. Its layout depends only on sizeof(T).
template <class T> struct BucketSummary {
  u32 histogram[BINS];
  SplitterTree<T> splitters;
};

}  // namespace cuops::sort
