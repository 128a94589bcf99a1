// Merges a block's items by target before they reach global memory.
//
// A thread first merges consecutive items of one target in registers. Each such run then goes to a
// table in shared memory, where adjacent lanes use different replicas to avoid contention. A table
// too small for every target is a direct-mapped cache without eviction: frequent targets tend to
// claim the slots first, and the others spill to global memory.
// Between the two barriers, the table is written only by atomics.
#pragma once
#include "block/slice_tiling.cuh"
#include "scatter/atomic_reducers.cuh"
#include "thread/index_check.cuh"

namespace cuops::scatter {

enum AggregationMode {
  BLOCK_EXCLUSIVE,  // an entry for each target, and no other block has these targets
  PRIVATIZED,       // an entry for each target, merged into dense global accumulators
  SHARED_CACHE,     // a cache in front of dense global accumulators
  GLOBAL_HASH,      // a cache in front of accumulators in a global hash table
  GLOBAL_ATOMICS,   // SHARED_CACHE in which every run misses: the baseline for benchmarks
};

using RunLength = u32;

// The merged items of one target, in each of WIDTH slices that share their indices.
template <class Reducer, int WIDTH, class Target> struct TargetRun {
  Target target;
  RunLength length;
  Vector<typename Reducer::State, WIDTH> states;

  DEVICE bool is_identity() const {
    bool result = true;
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      result &= to_bits(states[k]) == to_bits(Reducer::get_identity());
    }
    return result;
  }

  // Merges `next` into this run if the targets match; otherwise emits this run and starts `next`.
  template <class Sink> DEVICE void append_run(TargetRun next, Sink sink) {
    if (__builtin_expect(next.target != target, true)) {
      emit_run(sink);
    } else {
      next.length += length;
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) {
        next.states[k] = Reducer::merge_states(states[k], next.states[k]);
      }
    }
    *this = next;
  }

  template <class Sink> DEVICE void emit_run(Sink sink) const {
    if (target != INVALID_INDEX<Target>) sink(*this);
  }
};

// Every thread of a block constructs one and calls `emit_table`. `spill(run)` takes the runs that
// miss the cache. The table keeps run lengths only if HAS_COUNTS.
template <class Reducer, int WIDTH, class Target, AggregationMode MODE, bool HAS_COUNTS>
class BlockAggregator {
 public:
  using Run = TargetRun<Reducer, WIDTH, Target>;
  static constexpr bool IS_CACHE = MODE >= SHARED_CACHE;

  DEVICE BlockAggregator(const SharedTableParams& table, u32 slice, u32 lane)
      : table(table), slice(slice), lane(lane), first_slot(get_replica_slot(0, 0)) {
    for (u32 slot = threadIdx.x; slot < table.slot_count; slot += blockDim.x) {
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) {
        get_states(k)[slot] = convert<Shared>(Reducer::get_identity());
      }
      if constexpr (IS_CACHE) get_tags()[slot] = INVALID_INDEX<Target>;
      if constexpr (HAS_COUNTS) get_counts()[slot] = 0;
    }
    __syncthreads();
  }

  template <class Spill> DEVICE void add_item(const Run& item, Spill spill) {
    // Filtered atomics need the cache only for the last runs, which all threads end together.
    if constexpr (IS_CACHE && Reducer::FILTERS_ATOMICS) open_run.append_run(item, spill);
    else open_run.append_run(item, [&](const Run& run) { insert_run<false>(run, spill); });
  }

  DEVICE bool is_cache_miss(Target target) const {
    if constexpr (!IS_CACHE || MODE == GLOBAL_ATOMICS) return IS_CACHE;
    else return load_volatile(get_tag(hash_target(target))) != target;
  }

  // Passes the slice's entries to `sink`, with their replicas merged. Unless IS_CACHE, each target
  // is passed exactly once, even if it had no items.
  template <class Spill, class Sink>
  DEVICE void emit_table(u32 lane_count, Spill spill, Sink sink) {
    open_run.emit_run([&](const Run& run) { insert_run<true>(run, spill); });
    __syncthreads();
    for (u32 entry = lane; entry < table.entry_count; entry += lane_count) {
      Run merged = load_run(entry, 0);
#pragma unroll 1
      for (u32 replica = 1; replica < table.replica_count; ++replica) {
        const Run next = load_run(entry, replica);
        if (next.target != INVALID_INDEX<Target>) merged.append_run(next, sink);
      }
      merged.emit_run(sink);
    }
  }

 private:
  using Shared = typename Reducer::Shared;
  const SharedTableParams table;
  const u32 slice;
  const u32 lane;
  const u32 first_slot;  // of this thread's replica
  Run open_run = {INVALID_INDEX<Target>};

  // Each lane numbers the replicas from its own, so that lanes access different banks.
  DEVICE u32 get_replica_slot(u32 entry, u32 replica) const {
    return table.get_slot(slice, entry, (lane + replica) & (table.replica_count - 1));
  }

  // Shared memory holds WIDTH arrays of states, then the tags of a cache, then the counts.
  DEVICE auto get_states(u32 k) const {
    return SharedArray<Shared>(table.slot_count * k * sizeof(Shared));
  }
  DEVICE auto get_tags() const {
    return SharedArray<Target>(table.slot_count * WIDTH * sizeof(Shared));
  }
  DEVICE auto get_counts() const {
    return SharedArray<RunLength>(table.slot_count *
                                  (WIDTH * sizeof(Shared) + (IS_CACHE ? sizeof(Target) : 0)));
  }

  // A tag is set once and never changes. Most targets do not recur, so the run that claims a slot
  // counts as a miss, unless IS_LAST_RUN.
  template <bool IS_LAST_RUN, class Spill> DEVICE void insert_run(const Run& run, Spill spill) {
    if constexpr (!IS_CACHE) return merge_entry(run, run.target);
    if constexpr (IS_CACHE && MODE != GLOBAL_ATOMICS) {
      const u32 entry = hash_target(run.target);
      Target* const tag = get_tag(entry);
      Target cached_target = load_volatile(tag);
      // The threads of a vectorized warp share few targets, so one branch skips the rest for all.
      const bool is_free = cached_target == INVALID_INDEX<Target>;
      if (WIDTH == 1 || __builtin_expect(is_free | (cached_target == run.target), false)) {
        if (is_free) {
          cached_target = atomicCAS(tag, cached_target, run.target);
          if constexpr (IS_LAST_RUN) cached_target = load_volatile(tag);
        }
        if (__builtin_expect(cached_target == run.target, false)) return merge_entry(run, entry);
      }
    }
    if constexpr (IS_CACHE) spill(run);
  }

  DEVICE void merge_entry(const Run& run, u32 entry) {
    const u32 slot = first_slot + entry * table.entry_stride;
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) Reducer::merge_shared(&get_states(k)[slot], run.states[k]);
    if constexpr (HAS_COUNTS) atomicAdd(&get_counts()[slot], run.length);
  }

  // Each block has its own multiplier, so no two frequent targets collide in every block.
  DEVICE u32 hash_target(Target target) const {
    return __umulhi(u32(target) * (0x9E3779B1 * (2 * blockIdx.x + 1)), table.entry_count);
  }

  DEVICE Target* get_tag(u32 entry) const {
    // Scalar threads may have too few batches to amortize the setup of `get_strided`.
    if constexpr (WIDTH == 1) return &get_tags()[first_slot + entry * table.entry_stride];
    else return &get_tags().get_strided(first_slot, entry, table.entry_stride);
  }

  DEVICE Run load_run(u32 entry, u32 replica) const {
    const u32 slot = get_replica_slot(entry, replica);
    Run run = {IS_CACHE ? get_tags()[slot] : entry, HAS_COUNTS ? get_counts()[slot] : 0};
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      run.states[k] = convert<typename Reducer::State>(get_states(k)[slot]);
    }
    return run;
  }
};

}  // namespace cuops::scatter
