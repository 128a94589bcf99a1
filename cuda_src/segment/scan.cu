// Segmented scans. Policy is a TilePolicy, and Op a scan operator. The inputs are Op's per-row
// inputs, then null. `out` is contiguous. merge_path.cuh defines partitions, heads and tails.
//
// One launch reduces each partition's tail, the next scans those carries, and the last scans each
// partition from its carry-in. Only the tails are read twice. The merge path fixes the order of
// all merges, which a decoupled look-back would not, so results are bitwise reproducible.
//
// A reverse scan is a forward scan of the segments that `mirror_segments` writes. Without an
// `order`, it also has IS_MIRRORED, and the host negates each input's row stride.
#include "segment/carry_fixup.cuh"
#include "segment/row_writer.cuh"
#include "segment/scan_operators.cuh"
#include "segment/warp_reduce.cuh"

namespace cuops::segment {

template <class Policy, class Op, bool IS_MIRRORED> struct PartitionScanner {
  using Index = typename Policy::Index;
  using T = typename Op::Item;
  using Out = typename Op::Result;
  using Reducer = typename Op::Reducer;
  static constexpr int WIDTH = Policy::WIDTH;
  static constexpr int ROWS_PER_LANE = Policy::ROWS_PER_LANE;
  using RowReducer = VectorReducer<Reducer, WIDTH>;
  using States = typename RowReducer::State;
  using Results = Vector<Out, WIDTH>;
  union Entry {
    States states;
    Results results;
  };
  using Storage = WarpStorage<Policy, T, Entry>;
  using WarpReduce = WarpSegmentedReduce<Policy, Op, Entry>;

  const Partition<Policy>& partition;
  Storage& storage;
  typename WarpReduce::Loader loaders[Op::ROW_INPUTS];

  DEVICE PartitionScanner(const Partition<Policy>& partition, Storage& storage,
                          Vector<const T*, 2> inputs)
      : partition(partition), storage(storage) {
    // With a negated row stride, subtracting these rows advances to the input's last row.
    const i64 last_input_row = IS_MIRRORED ? partition.path.row_count - 1 : 0;
#pragma unroll
    for (int k = 0; k < Op::ROW_INPUTS; ++k) {
      const T* first_row = inputs[k] - last_input_row * partition.params.inputs[k].row_stride;
      loaders[k] = WarpReduce::Loader::make_loader(partition, k, first_row);
    }
  }

  static DEVICE Results finalize_states(States states) {
    return make_vector<WIDTH>([&](int c) { return Op::make_result(states[c]); });
  }

  // Calls `consume(tile_start, rows, end_flags, prefix)` for each tile, in order. `prefix` covers
  // the partition's rows that precede this lane's first row in its segment. Returns the last
  // `tile_start`.
  template <class Consumer> DEVICE Index visit_tiles(WarpReduce& warp_reduce, Consumer consume) {
    // CONTIGUOUS tiles are read in 16-byte chunks, so the first starts at an aligned row.
    Index tile_start = partition.first_row & (Policy::ACCESS == CONTIGUOUS ? -ROWS_PER_LANE : -1);
    Index segment = partition.first_segment;
    Index lane_end = warp_reduce.get_segment_end(segment + get_lane_id());
    auto prefetched = warp_reduce.load_tile(tile_start);
    while (true) {
      const auto rows = warp_reduce.transpose_tile(prefetched);
      const Index tile_end = tile_start + partition.get_tile_rows();
      const bool is_last = tile_end >= partition.last_row;
      if (!is_last) prefetched = warp_reduce.load_tile(tile_end);
      const u32 end_flags = warp_reduce.flag_segment_ends(tile_start, tile_end, segment, lane_end);
      const States tile_prefix = warp_reduce.carry;
      warp_reduce.scan_tile(rows, tile_start + partition.get_group() * ROWS_PER_LANE, end_flags);
      // After `scan_tile`, `carry` is the previous group's inclusive states, except in group 0.
      consume(tile_start, rows, end_flags, partition.get_group() ? warp_reduce.carry : tile_prefix);
      if (is_last) return tile_start;
      tile_start = tile_end;
    }
  }

  DEVICE void store_carry_out() {
    WarpReduce warp_reduce{partition, storage, loaders};
    if constexpr (Op::IS_COMMUTATIVE) {  // `reduce_tiles` may reorder, and stores the carry-out
      warp_reduce.reduce_tiles([](ReducedTile<Index>, const auto&) {});
    } else {
      const Index tile_start = visit_tiles(warp_reduce, [](Index, const auto&, u32, States) {});
      __syncwarp();
      warp_reduce.store_carry_out(tile_start);
    }
  }

  DEVICE void scan_rows(Out* out, bool is_exclusive) {
    const RowWriter<Policy, Out, IS_MIRRORED> writer{partition, out};
    const States empty = make_vector<WIDTH>([](int) { return Op::get_empty_state(); });
    const Index first_row = partition.first_row;
    writer.fill_dropped_rows(finalize_states(empty));
    if (first_row >= partition.last_row) return;

    // `carry_in` covers the earlier rows of the segment that ends at `head_end`.
    const Index head_end = partition.get_offset(partition.first_segment + 1);
    States carry_in = empty;
    if (partition.get_offset(partition.first_segment) < first_row && first_row < head_end) {
      carry_in = partition.template get_head_partials<States>()[partition.get_carry_index()];
    }

    WarpReduce warp_reduce{partition, storage, loaders};
    visit_tiles(warp_reduce, [&](Index tile_start, const auto& rows, u32 end_flags, States prefix) {
      const Index lane_row = tile_start + partition.get_group() * ROWS_PER_LANE;
      prefix = RowReducer::merge_states(lane_row < head_end ? carry_in : empty, prefix);
      // The lane's rows are merged separately from `prefix`, so that a large float `prefix` does
      // not absorb them one by one in rounding.
      States lane_states;
      States inclusive = prefix;
      const auto scan_row = [&](int k) {
        const States row = make_vector<WIDTH>([&](int c) {
          const auto item = convert<typename Reducer::Item>(WarpReduce::get_term(rows, k, c));
          return Reducer::make_state(item, 0);
        });
        lane_states = k ? RowReducer::merge_states(lane_states, row) : row;
        if (k && (end_flags >> (k - 1) & 1)) {  // row k starts a segment
          // An aligned first tile flags the row before the partition as an end.
          const bool is_first_row = Policy::ACCESS == CONTIGUOUS && lane_row + k == first_row;
          inclusive = prefix = is_first_row ? carry_in : empty;
          lane_states = row;
        }
        const States exclusive = inclusive;
        inclusive = RowReducer::merge_states(prefix, lane_states);
        return finalize_states(is_exclusive ? exclusive : inclusive);
      };
      writer.template store_tile<false>(storage, tile_start, first_row, partition.last_row,
                                        scan_row);
    });
  }
};

// One warp per partition and column tile. It stores the partition's first segment and carry-out.
template <class Policy, class Op, bool IS_MIRRORED, class T = typename Op::Item>
__global__ void __launch_bounds__(PARTITION_THREADS, Policy::MIN_BLOCKS)
    reduce_tails(const SegmentParams<Policy::RANK> params, const i64* offsets, const i64* order,
                 i64* workspace, const T* input0, const T* input1) {
  using Scanner = PartitionScanner<Policy, Op, IS_MIRRORED>;
  __shared__ typename Scanner::Storage block_storage[WARPS_PER_BLOCK];
  Partition<Policy> partition({params, offsets, order, workspace});
  if (!partition.is_valid()) return;
  partition.search_diagonals();
  // Only the tail contributes to the carry-out, so the partition is narrowed to it.
  partition.first_row = partition.get_tail_start();
  partition.first_segment = partition.last_segment;
  if (partition.first_row >= partition.last_row) return;
  Scanner(partition, block_storage[get_warp_id()], {input0, input1}).store_carry_out();
}

// The merge of the `states` of this thread and the `distance` threads before it, in thread order.
// It is also left in `windows`, which has one entry per thread. Every thread must make the call.
template <class Reducer, class States>
DEVICE States scan_block_run(States states, int distance, States* windows) {
  windows[threadIdx.x] = states;
  for (int width = 1; __syncthreads_or(distance >= width); width *= 2) {
    if (distance >= width) states = Reducer::merge_states(windows[threadIdx.x - width], states);
    __syncthreads();
    windows[threadIdx.x] = states;
  }
  return states;
}

// One thread per partition and vector. It merges the run of carry-outs that precede the partition
// in its first segment, and stores that carry-in as the head partial. At most one run starts in an
// earlier block, and the whole block reduces that part.
template <class Policy, class Op>
__global__ void __launch_bounds__(FIXUP_THREADS, 2)
    scan_carries(const SegmentParams<Policy::RANK> params, const i64* offsets, i64* workspace) {
  using Reducer = VectorReducer<typename Op::Reducer, Policy::WIDTH>;
  using States = typename Reducer::State;
  __shared__ States windows[FIXUP_THREADS];
  __shared__ i64 earlier_count;  // the carry-outs of thread 0's run that belong to earlier blocks
  const Problem<Policy> problem{params, offsets, nullptr, workspace};
  const MergePath& path = params.path;
  const States* carry_outs = problem.template get_carry_outs<States>();
  const int thread = threadIdx.x;
  const i64 block_start = i64(blockIdx.x) * FIXUP_THREADS;
  const i64 carry_index = block_start + thread;
  const i64 partition = carry_index % path.partition_count;

  i64 distance = -1;  // from the last carry-out of the run to its first; negative if it is empty
  if (carry_index < path.partition_count * path.vectors_per_row) {
    const i64 segment = problem.first_segments[partition];
    if (segment < path.segment_count) {
      distance = partition - 1 - path.get_partition(segment, offsets[segment]);
    }
  }
  if (thread == 0) earlier_count = distance;
  States states = distance >= 0 ? carry_outs[carry_index - 1] : Reducer::get_identity();
  states = scan_block_run<Reducer>(states, int(select_min(distance, i64(thread))), windows);

  if (const i64 count = earlier_count; count > 0) {
    const States* run = carry_outs + block_start - 1 - count;
    const i64 slice_end = count * (thread + 1) / FIXUP_THREADS;
    States slice = Reducer::get_identity();
#pragma unroll 4
    for (i64 k = count * thread / FIXUP_THREADS; k < slice_end; ++k) {
      slice = Reducer::merge_states(slice, run[k]);
    }
    scan_block_run<Reducer>(slice, thread, windows);
    if (distance > thread) states = Reducer::merge_states(windows[FIXUP_THREADS - 1], states);
  }
  if (distance >= 0) problem.template get_head_partials<States>()[carry_index] = states;
}

// One warp per partition and column tile. It reads the first segments that `reduce_tails` stored at
// the start of `workspace`. A single partition needs no earlier launch.
template <class Policy, class Op, bool IS_MIRRORED, class T = typename Op::Item>
__global__ void __launch_bounds__(PARTITION_THREADS, Policy::MIN_BLOCKS)
    scan_segments(const SegmentParams<Policy::RANK> params, const i64* offsets, const i64* order,
                  i64* workspace, const T* input0, const T* input1, typename Op::Result* out,
                  i64 is_exclusive) {
  using Scanner = PartitionScanner<Policy, Op, IS_MIRRORED>;
  __shared__ typename Scanner::Storage block_storage[WARPS_PER_BLOCK];
  Partition<Policy> partition({params, offsets, order, workspace});
  if (!partition.is_valid()) return;
  if (params.path.partition_count == 1) partition.set_segments(0, params.path.segment_count);
  else partition.set_segments(workspace[partition.index], workspace[partition.index + 1ll]);
  Scanner(partition, block_storage[get_warp_id()], {input0, input1}).scan_rows(out, is_exclusive);
}

// Reverses the sequence of the segments and of their rows. Dropped rows stay last. One thread per
// offset, and per element of `order`, whose length is 0 if it is null.
__global__ void __launch_bounds__(FIXUP_THREADS)
    mirror_segments(i64 segment_count, i64 order_length, const i64* offsets, const i64* order,
                    i64* mirrored_offsets, i64* mirrored_order) {
  const i64 index = i64(blockIdx.x) * FIXUP_THREADS + threadIdx.x;
  const i64 kept_rows = offsets[segment_count];
  if (index <= segment_count) mirrored_offsets[index] = kept_rows - offsets[segment_count - index];
  if (index < order_length) {
    mirrored_order[index] = order[index < kept_rows ? kept_rows - 1 - index : index];
  }
}

}  // namespace cuops::segment
