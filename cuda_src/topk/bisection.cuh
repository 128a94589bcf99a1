// Selects the smallest keys that a block holds in registers, by bisection on the key. It needs no
// histogram, so ties and skew cause no contention. Every thread must make each call.
#pragma once
#include "block/reduce.cuh"
#include "block/scan.cuh"
#include "topk/compaction.cuh"
#include "topk/keys.cuh"

namespace cuops::topk {

// No key is below `lower`, and enough keys are at most `upper`.
template <class K> struct KeyBounds {
  K lower = 0;
  K upper = ALL_BITS<K>;
  DEVICE bool is_known() const { return upper != ALL_BITS<K>; }
};

struct BisectionResult {
  u32 below_count;  // of keys below the upper bound; valid if `count` exceeds `max_count`
  u32 count;        // of keys within the bounds
  u32 flags;        // this thread's keys within the bounds; valid otherwise
};

// Thread t holds the keys of the SLOTS slots from t * SLOTS.
template <int THREADS, int SLOTS, class K> class BlockBisection {
  static constexpr int WIDTH = FULL_WIDTH<K>;
  static constexpr int VECTORS = SLOTS / WIDTH;
  // Consecutive threads start at different vectors of their slots, which avoids bank conflicts.
  const u32 rotation = threadIdx.x * VECTORS / 8 % VECTORS * WIDTH;

 public:
  K keys[SLOTS];

  BlockBisection() = default;

  // `shared_keys` holds `slot_count` keys, padded with the largest key to a multiple of SLOTS.
  DEVICE BlockBisection(const K* shared_keys, u32 slot_count) {
#pragma unroll
    for (K& key : keys) key = ALL_BITS<K>;
    if (threadIdx.x * SLOTS >= slot_count) return;
#pragma unroll
    for (int s = 0; s < SLOTS; s += WIDTH) {
      const auto vector =
          load_vector<WIDTH>(shared_keys + threadIdx.x * SLOTS + (s + rotation) % SLOTS);
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) keys[s + k] = vector[k];
    }
  }

  // Lowers `bounds.upper` until from `min_count` to `max_count` keys are within it, or else to the
  // key of rank `min_count`. More than `max_count` slots must be in use.
  DEVICE BisectionResult bisect_bounds(u32 min_count, u32 max_count, KeyBounds<K>& bounds) const {
    K pivot = bounds.is_known() ? bounds.upper : choose_first_pivot(bounds.lower);
    K low = bounds.lower;
    K high = bounds.upper;
    u32 low_count = 0;               // of keys below `low`; less than min_count
    u32 high_count = ALL_BITS<u32>;  // of keys up to `high`; at least min_count
    u32 flags;
    do {
      flags = flag_keys(pivot);
      const u32 count = reduce_block<SumOp<u32>, THREADS>(__popc(flags));
      const bool is_stalled = count == low_count || count == high_count;
      if (count < min_count) {
        low_count = count;
        low = pivot + 1;
      } else {
        high_count = count;
        high = pivot;
      }
      if (high_count <= max_count) break;
      if (is_stalled) snap_to_keys(low, high);
      pivot = low + (high - low) / 2;
    } while (low != high);
    bounds.upper = high;
    return {low_count, high_count, flags};
  }

  // Bisects, writes the selected slots in ascending order, and returns their number. Among equal
  // keys, earlier slots are selected.
  DEVICE u32 select_slots(u32 min_count, u32 max_count, KeyBounds<K>& bounds, u16* output) const {
    auto [below_count, count, flags] = bisect_bounds(min_count, max_count, bounds);
    flags = undo_rotation(flags);
    if (count > max_count) {  // only the first of the keys that equal the bound are selected
      flags = below_count ? undo_rotation(flag_keys(bounds.upper - 1)) : 0;
      u32 ties = undo_rotation(flag_keys(bounds.upper)) & ~flags;
      const i32 quota = min_count - below_count - count_preceding(ties);
      if (quota <= 0) ties = 0;
      for (i32 excess = __popc(ties) - max(quota, 0); excess > 0; --excess) {
        ties &= ~(0x80000000 >> __clz(ties));
      }
      flags |= ties;
      count = min_count;
    }
    store_flagged_slots(flags, threadIdx.x * SLOTS, output + count_preceding(flags));
    return count;
  }

  // The number of flags in the threads of lower rank.
  static DEVICE int count_preceding(u32 flags) {
    return scan_block_exclusive<THREADS>(__popc(flags)).prefix;
  }

 private:
  DEVICE u32 flag_keys(K pivot) const {
    u32 flags = 0;
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) flag_if_at_most(flags, 1u << s, keys[s], pivot);
    return flags;
  }

  DEVICE u32 undo_rotation(u32 flags) const {
    flags <<= rotation;
    return (flags | flags >> SLOTS) & ((1u << SLOTS) - 1);
  }

  // The maximum of the threads' minima: many keys are below it, and it ignores outliers.
  DEVICE K choose_first_pivot(K& min_key) const {
    K thread_min = keys[0];
#pragma unroll
    for (int s = 1; s < SLOTS; ++s) thread_min = select_min(thread_min, keys[s]);
    min_key = reduce_block<MinOp<K>, THREADS>(thread_min);
    return reduce_block<MaxOp<K>, THREADS>(thread_min == ALL_BITS<K> ? min_key : thread_min);
  }

  // Moves `low` and `high` inward to the nearest keys, so that bisection skips empty intervals.
  DEVICE void snap_to_keys(K& low, K& high) const {
    K low_distance = ALL_BITS<K>;
    K high_distance = ALL_BITS<K>;
#pragma unroll
    for (K key : keys) {  // a key outside the interval wraps around to a larger distance
      low_distance = select_min(low_distance, key - low);
      high_distance = select_min(high_distance, high - key);
    }
    low += reduce_block<MinOp<K>, THREADS>(low_distance);
    high -= reduce_block<MinOp<K>, THREADS>(high_distance);
  }
};

}  // namespace cuops::topk
