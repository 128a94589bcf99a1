// Segmented maps: one result per row, computed from the row and a summary of its segment. Policy
// is a TilePolicy, and Op a map operator. The inputs are Op's per-row inputs, then its per-segment
// inputs, then null. `out` is contiguous. merge_path.cuh defines partitions, heads and tails.
//
// A segment is mapped as soon as it is reduced, while its rows are in registers or in cache. Only
// segments that cross partitions need two more launches: one merges their carries, and in the
// other each partition maps its head and tail, so that a long segment occupies all warps.
#include "segment/carry_fixup.cuh"
#include "segment/operators.cuh"
#include "segment/row_writer.cuh"
#include "segment/warp_reduce.cuh"

namespace cuops::segment {

template <class Policy, class Op> struct PartitionMapper {
  using Index = typename Policy::Index;
  using T = typename Op::Item;
  static constexpr int WIDTH = Policy::WIDTH;
  static constexpr int ROWS_PER_LANE = Policy::ROWS_PER_LANE;
  static constexpr int ROW_INPUTS = Op::ROW_INPUTS;
  using States = Vector<typename Op::Reducer::State, WIDTH>;
  using Items = Vector<T, WIDTH>;
  using Summaries = Vector<typename Op::Summary, WIDTH>;
  union Entry {
    States states;
    Summaries summaries;
    Items results;
  };
  using Storage = WarpStorage<Policy, T, Entry>;
  using WarpReduce = WarpSegmentedReduce<Policy, Op, Entry>;

  const Partition<Policy>& partition;
  RowWriter<Policy, T> writer;
  RowLoader<Policy, T> loaders[MAX_INPUTS];  // only the `columns` of a per-segment input are used

  DEVICE PartitionMapper(const Partition<Policy>& partition, T* out,
                         Vector<const T*, MAX_INPUTS> inputs)
      : partition(partition), writer{partition, out} {
#pragma unroll
    for (int k = 0; k < ROW_INPUTS + Op::SEGMENT_INPUTS; ++k) {
      loaders[k] = WarpReduce::Loader::make_loader(partition, k, inputs[k]);
    }
  }

  DEVICE Summaries make_summaries(Index segment, States states) const {
    return make_vector<WIDTH>([&](int c) {
      const auto load_segment_input = [&](int k) {
        if (k >= Op::SEGMENT_INPUTS) return T{};
        const auto& layout = partition.params.inputs[ROW_INPUTS + k];
        const T* columns = loaders[ROW_INPUTS + k].columns;
        const i64 column_stride = layout.columns.axes[0].strides[0];
        return advance_rows(columns, segment, Index(layout.row_stride))[c * column_stride];
      };
      return Op::make_summary(states[c], load_segment_input(0), load_segment_input(1));
    });
  }

  // Maps the rows of [start, end) that are in `tile`, from the registers in `rows`.
  DEVICE void map_tile(Storage& storage, ReducedTile<Index> tile,
                       const typename WarpReduce::Fragments& rows, Index start, Index end) const {
    // The rows after a lane group's last segment end belong to the next end in a later group.
    const u32 lane = get_lane_id();
    const u32 last_group_lane = lane | (1 << partition.get_log2_group_size()) - 1;
    const u32 later_lanes = __ballot_sync(FULL_WARP_MASK, tile.end_flags) & ~1u << last_group_lane;
    // Without a later end, those rows are outside [start, end), so any valid entry serves.
    const int end_lane =
        later_lanes ? __ffs(later_lanes) - 1 + partition.get_lane_in_group() : lane;
    const u32 end_row = shuffle_from(__ffs(tile.end_flags) - 1, end_lane);
    Summaries summaries = storage.entries[end_row % ROWS_PER_LANE][end_lane].summaries;
    __syncwarp();

    // A segment's summaries are at its last row, so the rows are visited in descending order.
    writer.template store_tile<true>(storage, tile.first_row, start, end, [&](int k) {
      if (tile.end_flags >> k & 1) summaries = storage.entries[k][lane].summaries;
      return make_vector<WIDTH>([&](int c) {
        const auto& second_input = rows[ROW_INPUTS == 2 ? 1 : 0];
        return Op::map_item(rows[0].get_item(k, c), second_input.get_item(k, c), summaries[c]);
      });
    });
  }

  // Reloads and maps the rows [start, end) of one segment, striped over the lane groups.
  DEVICE void map_range(Index start, Index end, Summaries summaries) const {
    constexpr int REMAINDER_ROWS = ROWS_PER_LANE < 4 ? ROWS_PER_LANE : 4;
    const int stride = partition.get_group_count();
    if (!partition.is_active) return;
    Index row = start + partition.get_group();
#pragma unroll 1
    for (; row + (ROWS_PER_LANE - 1) * stride < end; row += ROWS_PER_LANE * stride) {
      map_batch<ROWS_PER_LANE>(summaries, [&](int k) { return row + k * stride; });
    }
#pragma unroll 1
    for (; row < end; row += REMAINDER_ROWS * stride) {  // a row past `end` repeats the first
      map_batch<REMAINDER_ROWS>(
          summaries, [&](int k) { return k * stride < end - row ? row + k * stride : row; });
    }
  }

  // Maps the rows `get_row(0..COUNT-1)`. All loads are issued before the first store.
  template <int COUNT, class RowFunction>
  DEVICE void map_batch(Summaries summaries, RowFunction get_row) const {
    const auto rows =
        make_vector<COUNT>([&](int k) { return partition.get_source_row(get_row(k)); });
    const auto load_rows = [&](int input) {
      return make_vector<COUNT>([&](int k) {
        return input < ROW_INPUTS ? loaders[input].load_row(rows[k]) : Words<sizeof(Items)>{};
      });
    };
    const auto first_input = load_rows(0);
    const auto second_input = load_rows(1);
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
      const auto a = bit_cast<Items>(first_input[k]);
      const auto b = bit_cast<Items>(second_input[k]);
      const auto map_column = [&](int c) { return Op::map_item(a[c], b[c], summaries[c]); };
      writer.store_row(rows[k], make_vector<WIDTH>(map_column));
    }
  }

  // Maps the head and the tail, whose carries must be merged, and zeroes the rows of no segment.
  DEVICE void map_boundaries() const {
    const MergePath& path = partition.path;
    const Index last_segment = partition.last_segment;
#pragma unroll 1
    for (int is_tail = 0; is_tail < 2; ++is_tail) {
      const Index segment = is_tail ? last_segment : partition.first_segment;
      const Index start = is_tail ? partition.get_tail_start() : partition.first_row;
      const Index end = is_tail ? partition.last_row : partition.get_head_end();
      if (start >= end) continue;
      States states = {};
      if constexpr (ROW_INPUTS) {
        // The partition in which the segment ends holds its merged states.
        const i64 last_row = partition.get_offset(segment + 1) - 1ll;
        const i64 end_partition = path.get_partition(segment, last_row);
        const i64 carry_index = path.get_carry_index(
            select_min(end_partition, path.partition_count - 1), partition.vector);
        states = partition.template get_head_partials<States>()[carry_index];
      }
      map_range(start, end, make_summaries(segment, states));
    }
    writer.fill_dropped_rows({});
  }

  // Maps the segments that lie inside the partition, and stores the carries of the others.
  DEVICE void map_interior() const {
    __shared__ Storage block_storage[WARPS_PER_BLOCK];
    Storage& storage = block_storage[get_warp_id()];
    Index mapped_end = partition.get_head_end();  // the head is left to `map_boundaries`

    WarpReduce warp_reduce{partition, storage, loaders};
    warp_reduce.reduce_tiles([&](ReducedTile<Index> tile, const auto& rows) {
      tile.template visit_segments<false>(partition, [&](Index segment, Index start, Index end) {
        Entry& entry = storage.get_entry(partition, end - 1 - tile.first_row);
        if (start >= partition.first_row) entry.summaries = make_summaries(segment, entry.states);
        else if (ROW_INPUTS && partition.is_active) partition.store_head_partial(entry.states);
      });
      const Index end = select_min(partition.get_offset(tile.last_segment), partition.last_row);
      if (end <= mapped_end) return;
      __syncwarp();
      // Only the tile's first segment can have rows in earlier tiles. Its summaries are read before
      // `map_tile` overwrites the entries with results.
      const Index last_row = partition.get_offset(tile.first_segment + 1) - 1;
      const Summaries summaries = storage.get_entry(partition, last_row - tile.first_row).summaries;
      map_tile(storage, tile, rows, mapped_end, end);
      if (mapped_end < tile.first_row) map_range(mapped_end, tile.first_row, summaries);
      mapped_end = end;
    });
  }
};

// One warp per partition and column tile. The launch with IS_INTERIOR maps the segments inside each
// partition, and the other maps the heads and tails after `fix_up_map`. Without per-row inputs
// there are no carries: `workspace` is null, and the first launch maps every row.
template <class Policy, class Op, bool IS_INTERIOR, class T = typename Op::Item>
__global__ void __launch_bounds__(PARTITION_THREADS, Policy::MIN_BLOCKS)
    map_segments(const SegmentParams<Policy::RANK> params, const i64* offsets, const i64* order,
                 i64* workspace, T* out, const T* input0, const T* input1, const T* input2) {
  Partition<Policy> partition({params, offsets, order, workspace});
  if (!partition.is_valid()) return;
  if constexpr (IS_INTERIOR) partition.search_diagonals();
  else partition.set_segments(workspace[partition.index], workspace[partition.index + 1ll]);
  const PartitionMapper<Policy, Op> mapper(partition, out, {input0, input1, input2});
  if constexpr (IS_INTERIOR) mapper.map_interior();
  if constexpr (!IS_INTERIOR || !Op::ROW_INPUTS) mapper.map_boundaries();
}

// One thread per partition and vector. It replaces each head partial by its segment's states.
template <class Policy, class Op>
__global__ void __launch_bounds__(FIXUP_THREADS, 2)
    fix_up_map(const SegmentParams<Policy::RANK> params, const i64* offsets, i64* workspace) {
  const Problem<Policy> problem{params, offsets, nullptr, workspace};
  merge_carries<VectorReducer<typename Op::Reducer, Policy::WIDTH>>(
      problem, [&](i64 carry_index, i64, i64, auto states) {
        problem.template get_head_partials<decltype(states)>()[carry_index] = states;
      });
}

}  // namespace cuops::segment
