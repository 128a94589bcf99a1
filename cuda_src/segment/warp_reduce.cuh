// The segmented reduction of one partition by one warp. The merge path fixes the order of all
// merges, so results are bitwise reproducible, and no state crosses the end of a segment.
#pragma once
#include "segment/row_loader.cuh"
#include "thread/accumulators.cuh"

namespace cuops::segment {

// The state after one more row, which is the first of its segment if `is_head`.
template <class Reducer, class State>
DEVICE State append_row(Reducer, State prefix, State row, bool is_head) {
  const State merged = Reducer::merge_states(prefix, row);
  return is_head ? row : merged;
}

// A later row loses every tie, so indices need no comparison.
template <class T, bool LARGEST, class Index, class State>
DEVICE State append_row(ArgReduce<T, LARGEST, Index>, State prefix, State row, bool is_head) {
  return is_head | (row.key > prefix.key) ? row : prefix;
}

// A warp's shared memory: an entry for each row and vector of a tile, and flags for the rows that
// end a segment. Entry has a member `states`.
template <class Policy, class T, class Entry> struct WarpStorage {
  static constexpr int ROWS_PER_LANE = Policy::ROWS_PER_LANE;
  union {
    typename RowLoader<Policy, T>::TransposeBuffer transpose_buffer;
    Entry entries[ROWS_PER_LANE][WARP_SIZE + 1];  // padded against bank conflicts
  };
  u32 end_flags[WARP_SIZE];  // one word per lane group, with bit k for its row k

  DEVICE Entry& get_entry(const Partition<Policy>& partition, u32 row) {
    const u32 first_lane = (row / ROWS_PER_LANE << partition.get_log2_group_size()) % WARP_SIZE;
    return entries[row % ROWS_PER_LANE][first_lane + partition.get_lane_in_group()];
  }
  DEVICE void set_end_flag(u32 row) {
    atomicOr(&end_flags[row / ROWS_PER_LANE % WARP_SIZE], 1u << row % ROWS_PER_LANE);
  }
};

// A tile in which the segments [first_segment, last_segment) end. The storage entry of each one's
// last row holds its states.
template <class Index> struct ReducedTile {
  Index first_row;
  Index first_segment;
  Index last_segment;
  u32 end_flags;  // of this lane's rows

  // Calls `visit(segment, start, end)`, with the segments striped over the lane groups.
  template <bool INCLUDES_EMPTY, class Policy, class Visitor>
  DEVICE void visit_segments(const Partition<Policy>& partition, Visitor visit) const {
    const int stride = partition.get_group_count();
#pragma unroll 1
    for (Index s = first_segment + partition.get_group(); s < last_segment; s += stride) {
      const Index start = partition.get_offset(s);
      const Index end = partition.get_offset(s + 1);
      if (INCLUDES_EMPTY || start < end) {
        visit(s, start, end);
      } else if (!Policy::IS_NARROW &&
                 partition.get_offset(select_min(s + WARP_SIZE, last_segment)) == start) {
        s += WARP_SIZE - stride;  // skips a run of empty segments, which is slow for few groups
      }
    }
  }
};

// Op is an operator of operators.cuh. Loader_ may derive from RowLoader to compute its rows.
template <class Policy, class Op, class Entry, class Loader_ = RowLoader<Policy, typename Op::Item>>
struct WarpSegmentedReduce {
  using Index = typename Policy::Index;
  using Reducer = typename Op::Reducer;
  using Loader = Loader_;
  static constexpr int WIDTH = Policy::WIDTH;
  static constexpr int ROWS_PER_LANE = Policy::ROWS_PER_LANE;
  static constexpr int INPUT_COUNT = Op::ROW_INPUTS;
  using RowReducer = VectorReducer<Reducer, WIDTH>;
  using States = typename RowReducer::State;
  using Fragments = Vector<typename Loader::Fragment, INPUT_COUNT ? INPUT_COUNT : 1>;

  const Partition<Policy>& partition;
  WarpStorage<Policy, typename Op::Item, Entry>& storage;
  const Loader* loaders;
  States carry = RowReducer::get_identity();  // of the unfinished segment; valid in lane group 0

  // Calls `consume(ReducedTile, Fragments)` for each tile in which segments end, and stores the
  // partition's carry-out.
  template <class Consumer> DEVICE void reduce_tiles(Consumer consume) {
    Index tile_start = partition.first_row & (Policy::ACCESS == CONTIGUOUS ? -ROWS_PER_LANE : -1);
    Index segment = partition.first_segment;
    Index lane_end = get_segment_end(segment + get_lane_id());
    Fragments prefetched = load_tile(tile_start);
    while (true) {
      const Index distance = select_min(shuffle_from(lane_end, 0), partition.last_row) - tile_start;
      if (tile_start >= partition.first_row && distance > partition.get_tile_rows()) {
        reduce_interior_tiles(tile_start, distance, prefetched);
      }

      const Fragments rows = transpose_tile(prefetched);
      const Index first_segment = segment;
      const Index tile_end = tile_start + partition.get_tile_rows();
      const bool is_last = tile_end >= partition.last_row;
      if (!is_last) prefetched = load_tile(tile_end);
      const u32 end_flags = flag_segment_ends(tile_start, tile_end, segment, lane_end);
      if constexpr (INPUT_COUNT) {
        scan_tile(rows, tile_start + partition.get_group() * ROWS_PER_LANE, end_flags);
      }
      __syncwarp();
      if (INPUT_COUNT && is_last) store_carry_out(tile_start);
      if (segment > first_segment) consume({tile_start, first_segment, segment, end_flags}, rows);
      if (is_last) break;
      tile_start = tile_end;
    }
  }

  // Merges into `carry` the tiles before the next segment end, which is `distance` rows from
  // `tile_start`, and advances past them. This is the inner loop of a dense reduction.
  DEVICE void reduce_interior_tiles(Index& tile_start, Index distance, Fragments& prefetched) {
    const int tile_rows = partition.get_tile_rows();
    const Index max_start =
        tile_start + select_min(distance - 1, Index(MAX_ACCUMULATED_VECTORS)) - tile_rows;
    if constexpr (!INPUT_COUNT) {
      tile_start += (max_start - tile_start + tile_rows) & -tile_rows;
    } else {
      using Term = decltype(get_term(prefetched, 0, 0));
      // Chunks are accumulated as loaded, unless they split rows of three columns.
      constexpr bool IS_STRIPED = Policy::IS_NARROW && Loader::CHUNK_SIZE % WIDTH == 0;
      // Extrema are fastest on whole chunks. Other states would take too many registers.
      constexpr bool USES_CHUNKS = IS_STRIPED && ThreadAccumulator<Reducer, 1, Term>::IS_IDEMPOTENT;
      constexpr int VECTOR_ROWS = USES_CHUNKS ? Loader::CHUNK_SIZE / WIDTH : 1;
      constexpr int ROW_STRIDE = IS_STRIPED ? WARP_SIZE * VECTOR_ROWS : 1;
      using Batch = Vector<Vector<Term, VECTOR_ROWS * WIDTH>, ROWS_PER_LANE / VECTOR_ROWS>;
      const Index lane_row =
          tile_start + partition.get_group() * (IS_STRIPED ? VECTOR_ROWS : ROWS_PER_LANE);

      ThreadAccumulator<Reducer, VECTOR_ROWS * WIDTH, Term> accumulator;
#pragma unroll 1
      for (u32 iteration = 0; tile_start <= max_start; iteration += tile_rows / ROW_STRIDE) {
        const Fragments rows = IS_STRIPED ? prefetched : transpose_tile(prefetched);
        prefetched = load_tile(tile_start += tile_rows);
        if constexpr (INPUT_COUNT == 1) {
          accumulator.accumulate_batch(bit_cast<Batch>(rows).items, iteration);
        } else {
          const auto terms =
              make_vector<ROWS_PER_LANE * WIDTH>([&](int k) { return get_term(rows, 0, k); });
          accumulator.accumulate_batch(bit_cast<Batch>(terms).items, iteration);
        }
      }

      const auto get_states = [&](int k) {
        return make_vector<WIDTH>(
            [&](int c) { return accumulator.get_state(k * WIDTH + c, lane_row + k, ROW_STRIDE); });
      };
      States states = get_states(0);
#pragma unroll
      for (int k = 1; k < VECTOR_ROWS; ++k) {
        states = RowReducer::merge_states(states, get_states(k));
      }
      // This reduces across lane groups, whereas reduce_warp reduces within them.
      for (int mask = 1 << partition.get_log2_group_size(); mask < WARP_SIZE; mask *= 2) {
        states = RowReducer::merge_states(states, shuffle_xor(states, mask));
      }
      carry = RowReducer::merge_states(carry, states);
    }
  }

  // The reducer's input for this lane's row k.
  static DEVICE auto get_term(const Fragments& rows, int k, int column) {
    const auto item = rows[0].get_item(k, column);
    if constexpr (INPUT_COUNT == 2) return Op::combine_inputs(item, rows[1].get_item(k, column));
    else return item;
  }

  DEVICE Fragments load_tile(Index tile_start) const {
    const auto load_input = [&](int k) { return loaders[k].load_tile(partition, tile_start); };
    if constexpr (INPUT_COUNT) return make_vector<INPUT_COUNT>(load_input);
    else return {};
  }

  DEVICE Fragments transpose_tile(const Fragments& rows) {
    if constexpr (!INPUT_COUNT) return {};
    else return make_vector<INPUT_COUNT>(
        [&](int k) { return Loader::transpose_tile(rows[k], storage.transpose_buffer); });
  }

  DEVICE void store_carry_out(Index tile_start) const {
    const bool has_tail = partition.get_tail_start() < partition.last_row;
    if (has_tail && partition.get_group() == 0 && partition.is_active) {
      partition.template get_carry_outs<States>()[partition.get_carry_index()] =
          storage.get_entry(partition, partition.last_row - 1 - tile_start).states;
    }
  }

  DEVICE Index get_segment_end(Index segment) const {
    return segment < partition.last_segment ? partition.get_offset(segment + 1) : ~SIGN_BIT<Index>;
  }

  // Returns this lane's end flags, and advances `segment` past those that end in the tile.
  // `lane_end` is the end of segment `segment + get_lane_id()`. The partition's bounds are flagged
  // too, which keeps the rows outside it out of every result.
  DEVICE u32 flag_segment_ends(Index tile_start, Index tile_end, Index& segment, Index& lane_end) {
    storage.end_flags[get_lane_id()] = 0;
    __syncwarp();  // also for reads of the transpose buffer and of the previous tile's entries
    const Index bound = get_lane_id() ? partition.last_row : partition.first_row;
    if (get_lane_id() < 2 && tile_start < bound && bound <= tile_end) {
      storage.set_end_flag(bound - 1 - tile_start);
    }
    for (int end_count = WARP_SIZE; end_count == WARP_SIZE;) {
      // Each iteration stalls on its offsets, so they are prefetched.
      const Index upcoming = segment + 3 * WARP_SIZE + get_lane_id();
      prefetch_to_l2(partition.offsets + select_min(upcoming, partition.last_segment));
      const bool is_in_tile = lane_end <= tile_end;
      const bool is_duplicate = (shuffle_up(lane_end, 1) == lane_end) & (get_lane_id() > 0);
      if (is_in_tile && !is_duplicate && lane_end > tile_start) {
        storage.set_end_flag(lane_end - 1 - tile_start);
      }
      end_count = __popc(__ballot_sync(FULL_WARP_MASK, is_in_tile));
      segment += end_count;
      lane_end = get_segment_end(segment + get_lane_id());
    }
    __syncwarp();
    return storage.end_flags[partition.get_group()];
  }

  // A sequential segmented scan of this lane's rows. It stores the states at each segment end, and
  // returns those of the rows after the last end.
  DEVICE States scan_lane(const Fragments& rows, Index lane_row, u32 end_flags) {
    States states;
#pragma unroll
    for (int k = 0; k < ROWS_PER_LANE; ++k) {
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        const auto item = convert<typename Reducer::Item>(get_term(rows, k, c));
        const auto row = Reducer::make_state(item, lane_row + k);
        states[c] = k ? append_row(Reducer(), states[c], row, end_flags >> k - 1 & 1) : row;
      }
      // With 32 lane groups some lane nearly always has an end, so the test would save nothing.
      if (Policy::IS_NARROW || end_flags >> k & 1) {
        storage.entries[k][get_lane_id()].states = states;
      }
    }
    return end_flags >> ROWS_PER_LANE - 1 ? RowReducer::get_identity() : states;
  }

  // Completes the entry of each segment end, and leaves the rows after the last one in `carry`.
  DEVICE void scan_tile(const Fragments& rows, Index lane_row, u32 end_flags) {
    const int shift = partition.get_log2_group_size();
    const int group = partition.get_group();
    States inclusive = scan_lane(rows, lane_row, end_flags);
    if (group == 0 && !end_flags) inclusive = RowReducer::merge_states(carry, inclusive);

    // A Kogge-Stone scan over lane groups, which stops at the nearest group with a segment end.
    const u32 flagged_lanes = __ballot_sync(FULL_WARP_MASK, end_flags) & (2u << get_lane_id()) - 1;
    const int max_delta = group - (31 - __clz(flagged_lanes | 1) >> shift);
    for (int delta = 1; __any_sync(FULL_WARP_MASK, delta <= max_delta); delta *= 2) {
      const States lower = shuffle_up(inclusive, delta << shift);
      if (delta <= max_delta) inclusive = RowReducer::merge_states(lower, inclusive);
    }

    // Group 0 receives the last group's states, which are the next carry.
    const States previous = shuffle_from(inclusive, (get_lane_id() - (1 << shift)) % WARP_SIZE);
    if (end_flags) {
      States& first_end = storage.entries[__ffs(end_flags) - 1][get_lane_id()].states;
      first_end = RowReducer::merge_states(group ? previous : carry, first_end);
    }
    carry = previous;
  }
};

}  // namespace cuops::segment
