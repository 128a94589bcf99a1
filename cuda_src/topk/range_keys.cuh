// Loads the smallest key of each of many equal, aligned ranges of a row.
#pragma once
#include "topk/keys.cuh"
#include "warp/shuffle.cuh"

namespace cuops::topk {

// The extremum of every 2^log2_entry_size items of a row; for 0, the row itself. The entries in
// [begin, end) exist.
template <class T, class Index> struct SummaryLevel {
  const T* entries;
  i64 stride;
  Index begin, end;
  int log2_entry_size;
};

// Each parent range is divided into 2^log2_fan_out ranges of 2^log2_size items. Those that overlap
// the row are assigned to slots, in index order.
template <class Index> struct CandidateRanges {
  const Index* parent_starts;
  int log2_fan_out, log2_size;
  u32 skipped_count;  // of ranges before the row
  u32 count;
  bool covers_row;  // whether one parent contains the whole row

  // The row's indices are [begin, end).
  DEVICE CandidateRanges(const Index* parent_starts, u32 parent_count, int log2_fan_out,
                         int log2_size, Index begin, Index end)
      : parent_starts(parent_starts), log2_fan_out(log2_fan_out), log2_size(log2_size) {
    const Index head = parent_starts[0];
    const Index tail = parent_starts[parent_count - 1];
    const u32 tail_count =
        select_min<Index>(((end - 1 - tail) >> log2_size) + 1, 1u << log2_fan_out);
    skipped_count = head < begin ? (begin - head) >> log2_size : 0;
    count = ((parent_count - 1) << log2_fan_out) + tail_count - skipped_count;
    covers_row = head == 0 && parent_count == 1 && (end - 1) >> log2_size >> log2_fan_out == 0;
  }

  DEVICE Index get_start(u32 slot) const {
    slot += skipped_count;
    return parent_starts[slot >> log2_fan_out] +
           (Index(slot & ((1u << log2_fan_out) - 1)) << log2_size);
  }
};

template <class T> constexpr int LOG2_FULL_WIDTH = sizeof(T) == 8 ? 1 : 4 - sizeof(T) / 2;

// Covers the whole vectors of WIDTH entries. Each group of lanes takes BATCH ranges at once. Load
// indices are clamped instead of predicated, so that the loads issue back to back.
template <int THREADS, int WIDTH, class T, class Index>
DEVICE void reduce_whole_vectors(const SummaryLevel<T, Index>& level,
                                 const CandidateRanges<Index>& ranges, KeyOrder<T> order,
                                 Key<T>* keys) {
  using Loaded = If<WIDTH == 1, T, Vector<u32>>;
  constexpr int BATCH = 4;
  const int log2_vector_size = level.log2_entry_size + (WIDTH == 1 ? 0 : LOG2_FULL_WIDTH<T>);
  const int log2_vectors = ranges.log2_size - log2_vector_size;  // per range
  const int log2_lanes = min(log2_vectors, 3);                   // eight lanes cover a cache line
  const u32 lane_count = 1 << log2_lanes;
  const u32 lane = threadIdx.x & (lane_count - 1);
  const u32 group_count = THREADS >> log2_lanes;
  const Index first = (level.begin + WIDTH - 1) / WIDTH;
  const Index last = level.end / WIDTH - 1 - first;
  const i64 byte_stride = WIDTH == 1 ? level.stride * sizeof(T) : 16;
  const char* vectors = reinterpret_cast<const char*>(level.entries) + i64(first) * byte_stride;

#pragma unroll 1
  for (u32 batch = 0; batch < ranges.count; batch += BATCH * group_count) {
    const u32 slot = batch + (threadIdx.x >> log2_lanes);
    Index starts[BATCH];
    if (ranges.covers_row) {
#pragma unroll
      for (int s = 0; s < BATCH; ++s) {
        starts[s] =
            (Index(slot + ranges.skipped_count + s * group_count) << log2_vectors) + lane - first;
      }
    } else {
#pragma unroll
      for (int s = 0; s < BATCH; ++s) {
        starts[s] = last + 1;
        if (slot + s * group_count >= ranges.count) continue;
        starts[s] = (ranges.get_start(slot + s * group_count) >> log2_vector_size) + lane - first;
      }
    }
    Key<T> min_keys[BATCH];
#pragma unroll
    for (Key<T>& key : min_keys) key = MAX_KEY<T>;
    Index offset = 0;
#pragma unroll 1
    do {
      Loaded items[BATCH];
#pragma unroll
      for (int s = 0; s < BATCH; ++s) {
        const Index index = select_min(starts[s] + offset, last);
        items[s] = *reinterpret_cast<const Loaded*>(vectors + index * u64(byte_stride));
      }
      order.dispatch_direction([&](auto constant_order) {
#pragma unroll
        for (int s = 0; s < BATCH; ++s) {
          const Key<T> key = select_min(min_keys[s], find_min_key(constant_order, items[s]));
          if (starts[s] + offset <= last) min_keys[s] = key;
        }
      });
      offset += lane_count;
    } while (!(offset >> log2_vectors));
    // Unlike BATCH calls of reduce_warp, this tests the lane count once per step.
#pragma unroll 1
    for (u32 mask = 1; mask < lane_count; mask *= 2) {
#pragma unroll
      for (Key<T>& key : min_keys) key = select_min(key, shuffle_xor(key, mask));
    }
    if (lane) continue;
#pragma unroll
    for (int s = 0; s < BATCH; ++s) keys[slot + s * group_count] = min_keys[s];
  }
}

// For ranges of one entry. A thread loads four at once, which are aligned and share a parent.
template <int THREADS, class T, class Index>
DEVICE void load_entry_keys(const SummaryLevel<T, Index>& level,
                            const CandidateRanges<Index>& ranges, KeyOrder<T> order, Key<T>* keys) {
  constexpr int BATCH = 2;
#pragma unroll 1
  for (u32 first = 4 * threadIdx.x; first < (ranges.count + 15 & ~15);
       first += BATCH * 4 * THREADS) {
    Vector<T, 4> items[BATCH];
#pragma unroll
    for (int v = 0; v < BATCH; ++v) {
      const Index start = ranges.get_start(min(first + v * 4 * THREADS, ranges.count - 4));
      items[v] = load_vector<4>(level.entries + (start >> level.log2_entry_size));
    }
#pragma unroll
    for (int v = 0; v < BATCH; ++v) {
      const u32 slot = first + v * 4 * THREADS;
      const Key<T> padding = slot < ranges.count ? 0 : MAX_KEY<T>;
      store_vector(keys + slot,
                   make_vector<4>([&](int k) { return order.to_key(items[v][k]) | padding; }));
    }
  }
}

// Sets `keys[slot]` for every range, and pads them with MAX_KEY to a multiple of 16. The capacity
// of `keys` is a multiple of 8 * THREADS. Every thread must make the call; it ends with a barrier.
template <int THREADS, class T, class Index>
DEVICE void load_range_keys(const SummaryLevel<T, Index>& level,
                            const CandidateRanges<Index>& ranges, KeyOrder<T> order, Key<T>* keys) {
  constexpr int WIDTH = FULL_WIDTH<T>;
  const Index entries_per_range = Index(1) << (ranges.log2_size - level.log2_entry_size);
  const bool is_aligned = level.stride == 1 && u64(level.entries) % 16 == 0;
  if (is_aligned && entries_per_range >= WIDTH && level.end >= 2 * WIDTH) {
    reduce_whole_vectors<THREADS, WIDTH>(level, ranges, order, keys);
    const u32 head_count = -level.begin % WIDTH;
    const u32 tail_count = level.end % WIDTH;
    if (head_count | tail_count) {
      __syncthreads();
      if (threadIdx.x < head_count + tail_count) {
        const bool is_head = threadIdx.x < head_count;
        const Index index =
            is_head ? level.begin + threadIdx.x : level.end - 1 - (threadIdx.x - head_count);
        const u32 slot = is_head ? 0 : ranges.count - 1;
        if (index - (ranges.get_start(slot) >> level.log2_entry_size) < entries_per_range) {
          atomicMin(&keys[slot], order.to_key(level.entries[index]));
        }
      }
    }
  } else if (is_aligned && entries_per_range == 1 && ranges.log2_fan_out >= 2 &&
             (level.begin | level.end) % 4 == 0) {
    load_entry_keys<THREADS>(level, ranges, order, keys);
  } else {
    reduce_whole_vectors<THREADS, 1>(level, ranges, order, keys);
  }
  __syncthreads();
}

}  // namespace cuops::topk
