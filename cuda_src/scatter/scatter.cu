// Scatter-reduce. In BLOCK_EXCLUSIVE mode, `scatter_items` is the only launch. Otherwise it merges
// into global accumulators, in one of three ways:
//   in place  the accumulators are the result, which `copy_targets` initializes from x;
//   dense     `clear_accumulators` initializes them, and `finalize_targets` writes the result;
//   sparse    they are in a hash table, which `merge_hash_table` merges into a copy of x.
// A long float32 sum also has a WideSumTable. In place, `merge_hash_table` adds that to the result;
// otherwise the last kernel looks each target up in it. Only launch order synchronizes blocks.
//
// Template parameters of several kernels:
//   T        the element type of x, src and the result
//   Reducer  one of `atomic_reducers.cuh`
//   Count    u32 or u64 to count each target's items for a mean; u8 to flag a target that had items
//            although its accumulator may equal the identity; or NoCount
//   RANK     the most axes that the tiling or the indexer can hold
#include "scatter/block_aggregator.cuh"
#include "scatter/hash_table.cuh"
#include "scatter/item_stream.cuh"
#include "scatter/target_map.cuh"

namespace cuops::scatter {

struct NoCount {};
template <class Count> constexpr bool has_counts = !is_same<Count, NoCount>;
template <class Count> constexpr bool is_mean = sizeof(Count) >= 4;

// TARGET_ARRAY is the accumulators, and OLD_ARRAY is x. The offsets of KEY_ARRAY and
// BROADCAST_ARRAY are a target's key and broadcast index: see `hash_table.cuh`.
enum { OLD_ARRAY = COMMON_ARRAY_COUNT, KEY_ARRAY, BROADCAST_ARRAY, ARRAY_COUNT };

// Integer means round down.
template <class T, class State> DEVICE T compute_mean(State sum, u64 count) {
  if constexpr (is_float<T>) {
    return convert<T>(divide(sum, State(count)));
  } else if constexpr (is_same<T, u64>) {
    return u64(sum) / count;
  } else {
    const i64 quotient = sum / i64(count);
    return quotient * i64(count) > sum ? quotient - 1 : quotient;
  }
}

template <class Reducer, class State> DEVICE bool has_items(State state, u64 item_count) {
  return item_count || to_bits(state) != to_bits(Reducer::get_identity());
}

// The new value of a target whose items reduce to `state`.
template <class Reducer, class Count, class State, class T>
DEVICE T finalize_target(State state, u64 item_count, T old_value, bool include_self) {
  if (!has_items<Reducer>(state, item_count)) return old_value;
  if (include_self) {
    state = Reducer::merge_states(state, Reducer::make_state(convert<State>(old_value), 0));
    ++item_count;
  }
  if constexpr (is_mean<Count>) return compute_mean<T>(state, item_count);
  else return convert<T>(state);
}

// The global accumulators and item counts of one thread's slices.
template <class Reducer, class Count, AggregationMode MODE, int WIDTH, class Target>
struct GlobalAccumulators {
  using Run = TargetRun<Reducer, WIDTH, Target>;
  using Global = typename Reducer::Global;
  const WorkspaceParams& tables;
  char* workspace;
  char* slice_accumulators;
  Target accumulator_stride;
  i64 first_key;
  i64 key_stride;
  i64 broadcast_index;

  struct Location {
    u64 key;
    Global* accumulators;
    Count* item_count;
  };

  DEVICE Location locate_target(Target target) const {
    const u64 key = first_key + target * key_stride;
    if constexpr (MODE == GLOBAL_HASH) {
      // The table has more slots than keys can occur, so this always finds one.
      const u32 slot = tables.sparse.find_slot<true>(workspace, key, tables.sparse.slot_count);
      return {key, tables.sparse.get_accumulator<Global>(workspace, slot, broadcast_index),
              reinterpret_cast<Count*>(workspace) + slot};
    } else {
      return {key, get_address<Global>(slice_accumulators, target, accumulator_stride),
              get_address<Count>(workspace + first_key * sizeof(Count), target,
                                 Target(key_stride * sizeof(Count)))};
    }
  }

  DEVICE void merge_run(const Run& run) const {
    const Location location = locate_target(run.target);
    Reducer::merge_global(location.accumulators, run.states);
    if constexpr (is_mean<Count>) {
      if (!broadcast_index) atomicAdd(location.item_count, Count(run.length));
    } else if constexpr (has_counts<Count>) {
      // Slices that share their indices have the same targets, so they share the flag too.
      bool needs_flag = false;
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) needs_flag |= Reducer::may_yield_identity(run.states[k]);
      if (needs_flag) *location.item_count = 1;
    }
  }

  // Flushes the target's accumulators to the WideSumTable if they are much larger than `run`.
  DEVICE void flush_target(const Run& run) const {
    if constexpr (Reducer::NEEDS_FLUSH) {
      const Location location = locate_target(run.target);
      if constexpr (is_mean<Count>) {  // a target with few items has little rounding error
        if (load_volatile(location.item_count) < tables.wide_sums.flush_interval) return;
      }
      tables.wide_sums.flush_accumulators(workspace, location.key, broadcast_index,
                                          location.accumulators, run.states);
    }
  }

  // `merge_run`, preceded by `flush_target` for one `random_value` in `flush_interval`.
  DEVICE void sample_and_merge_run(const Run& run, u32 random_value) const {
    if (u32(run.target) * 0x9E3779B1 + random_value < tables.wide_sums.sample_threshold) {
      flush_target(run);
    }
    merge_run(run);
  }
};

// Merges `src` into `accumulators` and `workspace`. In BLOCK_EXCLUSIVE mode, `accumulators` is the
// result, and only that mode reads x. A thread takes WIDTH adjacent slices that share their
// indices. Target holds an index along the axis, and the stride in bytes between accumulators.
// Grid: that of `tiling`, with `table` in dynamic shared memory.
template <class T, class Reducer, class Count, class Index, AggregationMode MODE, int WIDTH,
          class Target, int RANK>
__global__ void scatter_items(SliceTilingParams<RANK, ARRAY_COUNT> tiling, SharedTableParams table,
                              WorkspaceParams tables, u64 extent, u64 vector_mask, u64 include_self,
                              const char* __restrict__ x, const char* __restrict__ index,
                              const char* __restrict__ src, char* accumulators, char* workspace,
                              u64* status) {
  using Run = TargetRun<Reducer, WIDTH, Target>;
  using Items = Vector<T, WIDTH>;
  const auto range = tiling.get_thread_range();
  BlockAggregator<Reducer, WIDTH, Target, MODE, has_counts<Count>> aggregator(table, range.slice,
                                                                              range.lane);
  const GlobalAccumulators<Reducer, Count, MODE, WIDTH, Target> global = {
      tables,
      workspace,
      accumulators + range.slice_offsets[TARGET_ARRAY],
      Target(tiling.axis_strides[TARGET_ARRAY]),
      range.slice_offsets[KEY_ARRAY],
      tiling.axis_strides[KEY_ARRAY],
      range.slice_offsets[BROADCAST_ARRAY]};
  auto index_iterator = make_batch_iterator<Index>(index, INDEX_ARRAY, tiling, range, vector_mask);
  auto item_iterator = make_batch_iterator<Items>(src, SOURCE_ARRAY, tiling, range, vector_mask);

  // Slices that share their indices get the same random values, and so claim the same slots of the
  // WideSumTable. So do four adjacent lanes, which reduces warp divergence.
  const u32 chunk_random_value = hash_key(range.chunk_start + (global.first_key << 32));
  u32 random_value = hash_key(chunk_random_value + range.lane / 4);

  const auto make_run = [](Items items, Target target) {
    Run run = {target, 1};
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      run.states[k] = Reducer::make_state(convert<typename Reducer::State>(items[k]), 0);
    }
    return run;
  };
  const auto aggregate_batch = [&](u32 valid_count) {
    const auto indices = index_iterator.load_batch(valid_count);
    const auto items = item_iterator.load_batch(valid_count);
    const auto targets = resolve_indices<Target>(indices, valid_count, extent, status);
#pragma unroll
    for (int j = 0; j < BATCH_SIZE; ++j) {
      aggregator.add_item(make_run(items[j], targets[j]),
                          [&](const Run& run) { global.merge_run(run); });
    }
  };
  // Reloads one random item of a sampled batch, which keeps the sampling out of the unrolled loop.
  const auto sample_batch = [&](u32 valid_count) {
    random_value = random_value * 1664525 + 1013904223;
    if (Reducer::NEEDS_FLUSH && aggregator.IS_CACHE && valid_count == BATCH_SIZE &&
        random_value < tables.wide_sums.sample_threshold * BATCH_SIZE) {
      const u32 j = __umulhi(hash_key(random_value), BATCH_SIZE);
      visit_valid_index(index_iterator.load_item(j), extent, nullptr, [&](Target target) {
        if (aggregator.is_cache_miss(target)) {
          global.flush_target(make_run(item_iterator.load_item(j), target));
        }
      });
    }
  };
  const auto store_entry = [&](const Run& run) {
    if constexpr (MODE == BLOCK_EXCLUSIVE) {
      static_assert(WIDTH == 1);
      if (!range.chunk_size) return;
      const T old_value = get_element<T>(
          x, range.slice_offsets[OLD_ARRAY] + run.target * tiling.axis_strides[OLD_ARRAY]);
      *get_address<T>(global.slice_accumulators, run.target, global.accumulator_stride) =
          finalize_target<Reducer, Count>(run.states[0], run.length, old_value, include_self);
    } else if (MODE == GLOBAL_HASH || (has_counts<Count> ? run.length : !run.is_identity())) {
      // Not `random_value`: the lane that emits an entry differs from slice to slice.
      global.sample_and_merge_run(run, chunk_random_value);
    }
  };

  const auto visit_batch = [&](u32 valid_count) {
    aggregate_batch(valid_count);
    sample_batch(valid_count);
  };
  for_each_batch(range, tiling.lane_count, visit_batch, index_iterator, item_iterator);
  aggregator.emit_table(
      tiling.lane_count, [&](const Run& run) { global.sample_and_merge_run(run, random_value); },
      store_entry);
}

// Sets the accumulators that `index` refers to, and no others, to the identity.
// Grid: that of `tiling`.
template <class Reducer, class Index, int RANK>
__global__ void reset_indexed_targets(SliceTilingParams<RANK> tiling, u64 extent,
                                      const char* __restrict__ index,
                                      char* __restrict__ accumulators) {
  using Global = typename Reducer::Global;
  const auto range = tiling.get_thread_range();
  const auto get_offset = [&](int array, u64 k) {
    return range.slice_offsets[array] + k * tiling.axis_strides[array];
  };
  for (u32 k = range.lane; k < range.chunk_size; k += tiling.lane_count) {
    const i64 index_offset = get_offset(INDEX_ARRAY, range.chunk_start + k);
    visit_valid_index(get_element<Index>(index, index_offset), extent, nullptr, [&](u64 target) {
      get_element<Global>(accumulators, get_offset(TARGET_ARRAY, target)) =
          convert<Global>(Reducer::get_identity());
    });
  }
}

// Merges `tables.sparse` into `result`, which holds the old values. Grid: that of `tiling`, whose
// axis runs over the slots, and whose slice offsets are a broadcast index and an element offset in
// `result`. `key_indexer` gives the rest of that offset. A thread takes WIDTH adjacent slices.
template <class T, class Reducer, class Count, int WIDTH, int KEY_RANK, int RANK>
__global__ void merge_hash_table(SliceTilingParams<RANK, 2> tiling,
                                 StridedIndexer<1, KEY_RANK> key_indexer, WorkspaceParams tables,
                                 u64 include_self, char* workspace, T* result) {
  using State = typename Reducer::State;
  const auto range = tiling.get_thread_range();
  const u64 broadcast_index = range.slice_offsets[0];
  const bool has_flushed = Reducer::NEEDS_FLUSH && tables.wide_sums.is_used(workspace);
#pragma unroll 1
  for (u32 k = range.lane; k < range.chunk_size; k += tiling.lane_count) {
    const u32 slot = range.chunk_start + k;
    const HashTag tag = *tables.sparse.get_tag(workspace, slot);
    if (!tag) continue;
    auto states =
        load_vector<WIDTH>(tables.sparse.get_accumulator<State>(workspace, slot, broadcast_index));
    u64 item_count = 1;
    if constexpr (is_mean<Count>) item_count = reinterpret_cast<Count*>(workspace)[slot];
    T* const targets = result + range.slice_offsets[1] + key_indexer.get_offsets(tag - 1)[0];
    Vector<T, WIDTH> values = {};
    if (include_self) values = load_vector<WIDTH>(targets);
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) {
      State state = states[j];
      if constexpr (Reducer::NEEDS_FLUSH) {
        if (has_flushed) {
          state = tables.wide_sums.add_flushed_sum(workspace, tag - 1, broadcast_index + j, state);
        }
      }
      // Sums in a hash table start as +0, which would change an old value of -0.
      if (!is_mean<Count> && include_self && !to_bits(state) && !Reducer::get_identity()) continue;
      values[j] = finalize_target<Reducer, Count>(state, item_count, values[j], include_self);
    }
    store_vector(targets, values);
  }
}

// Copies x to the C-ordered `result`, in words of WORD_BYTES. Grid: that of `map_targets`.
template <int WORD_BYTES, int RANK, class Word = Words<WORD_BYTES>>
__global__ void copy_targets(StridedIndexer<1, RANK> indexer, u64 word_count,
                             const char* __restrict__ x, Word* __restrict__ result) {
  map_targets(
      word_count, [&](u64 target) { return get_element<Word>(x, indexer.get_offsets(target)[0]); },
      [&](u64 target, Word word) { result[target] = word; });
}

// Sets `accumulators` to the identity, and zeroes the first `word_count` words of `workspace`.
// Grid: that of `map_targets`.
template <class Reducer, class Global = typename Reducer::Global>
__global__ void clear_accumulators(u64 target_count, u64 word_count, Global* accumulators,
                                   u64* workspace) {
  map_targets(
      target_count, [](u64) { return convert<Global>(Reducer::get_identity()); },
      [&](u64 target, Global identity) { accumulators[target] = identity; });
  const u64 thread_count = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (u64 k = u64(blockIdx.x) * blockDim.x + threadIdx.x; k < word_count; k += thread_count) {
    workspace[k] = 0;
  }
}

// Writes `result` from x, the accumulators and the item counts. Accumulators as wide as T alias
// `result`. `indexer` gives a target's offset in x, its key and its broadcast index.
// Grid: that of `map_targets`.
template <class T, class Reducer, class Count, int RANK>
__global__ void finalize_targets(StridedIndexer<3, RANK> indexer, u64 target_count,
                                 WorkspaceParams tables, u64 include_self,
                                 const char* __restrict__ x,
                                 const typename Reducer::Global* accumulators,
                                 char* __restrict__ workspace, T* result) {
  using State = typename Reducer::State;
  struct Inputs {
    State state;
    u64 item_count;
    T old_value;
  };
  const bool has_flushed = Reducer::NEEDS_FLUSH && tables.wide_sums.is_used(workspace);
  const auto load_old_value = [&](u64 target) {
    return get_element<T>(x, indexer.get_offsets(target)[0]);
  };
  const auto load_inputs = [&](u64 target) {
    Inputs inputs = {convert<State>(accumulators[target])};
    if constexpr (has_counts<Count>) {
      inputs.item_count = reinterpret_cast<Count*>(workspace)[indexer.get_offsets(target)[1]];
    }
    if (include_self) inputs.old_value = load_old_value(target);
    return inputs;
  };
  map_targets(target_count, load_inputs, [&](u64 target, Inputs inputs) {
    State state = inputs.state;
    if constexpr (Reducer::NEEDS_FLUSH) {
      if (has_flushed) {
        const auto offsets = indexer.get_offsets(target);
        state = tables.wide_sums.add_flushed_sum(workspace, offsets[1], offsets[2], state);
      }
    }
    if (!include_self) {
      constexpr bool IS_STATE_STORED = sizeof(*accumulators) == sizeof(T) && !is_mean<Count>;
      if (!has_items<Reducer>(state, inputs.item_count)) inputs.old_value = load_old_value(target);
      else if (IS_STATE_STORED && to_bits(state) == to_bits(inputs.state)) return;
    }
    result[target] =
        finalize_target<Reducer, Count>(state, inputs.item_count, inputs.old_value, include_self);
  });
}

}  // namespace cuops::scatter
