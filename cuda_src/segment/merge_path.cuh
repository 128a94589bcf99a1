// Merge-path load balancing for the segment kernels.
//
// The path merges the rows with the segment ends: a row has length 1, and an end `segment_cost`.
// It is cut into equal partitions, one per warp, so empty, short and long segments all balance.
// A warp is divided into lane groups. The lanes of a group hold adjacent vectors of columns, and
// consecutive groups hold consecutive rows. Rows are numbered in segment order; `get_source_row`
// converts that number to a row of the operands.
#pragma once
#include "thread/sorting_network.cuh"
#include "thread/strided_indexer.cuh"
#include "thread/vector.cuh"
#include "warp/shuffle.cuh"

namespace cuops::segment {

constexpr int WARPS_PER_BLOCK = 4;  // they never synchronize with each other
constexpr int PARTITION_THREADS = WARPS_PER_BLOCK * WARP_SIZE;
constexpr int MAX_INPUTS = 3;

enum RowAccess {
  CONTIGUOUS,  // rows are one vector wide and adjacent, so a tile is read in 16-byte chunks
  STRIDED,     // any row stride
  INDIRECT,    // rows are gathered through `order`
};

template <class Index_, int WIDTH_, int ROWS_PER_LANE_, bool IS_NARROW_, RowAccess ACCESS_,
          int MIN_BLOCKS_, int RANK_>
struct TilePolicy {
  using Index = Index_;  // signed; holds any row, segment or column index, and any row stride
  static constexpr int WIDTH = WIDTH_;                  // the columns in a lane's vector
  static constexpr int ROWS_PER_LANE = ROWS_PER_LANE_;  // in a tile; a power of two
  static constexpr bool IS_NARROW = IS_NARROW_;         // whether a lane group is a single lane
  static constexpr RowAccess ACCESS = ACCESS_;
  static constexpr int MIN_BLOCKS = MIN_BLOCKS_;  // per multiprocessor
  static constexpr int RANK = RANK_;              // the most column axes of an input
};

// Applies Reducer to each of N columns.
template <class Reducer, int N> struct VectorReducer {
  using State = Vector<typename Reducer::State, N>;
  static DEVICE State get_identity() {
    return make_vector<N>([](int) { return Reducer::get_identity(); });
  }
  static DEVICE State merge_states(State a, State b) {
    return make_vector<N>([&](int k) { return Reducer::merge_states(a[k], b[k]); });
  }
};

struct MergePath {
  i64 row_count;
  i64 segment_count;
  i64 segment_cost;
  i64 partition_count;
  i64 partition_size;
  i64 vectors_per_row;
  i64 log2_lanes_per_group;
  i64 column_tile_count;  // the warps that together cover the columns of one partition

  DEVICE i64 get_partition(i64 segment, i64 row) const {
    return (row + segment_cost * segment) / partition_size;
  }
  DEVICE i64 get_carry_index(i64 partition, i64 vector) const {
    return vector * partition_count + partition;
  }
};

// An input viewed as a matrix: axis 0 gives the rows, and the other axes the columns.
template <int RANK> struct MatrixLayout {
  i64 row_stride;
  StridedIndexer<1, RANK> columns;
};

template <int RANK> struct SegmentParams {
  MergePath path;
  i64 head_partials_offset;  // in the workspace, in bytes
  i64 carry_outs_offset;
  f64 correction;  // of a variance
  MatrixLayout<RANK> inputs[MAX_INPUTS];
};

// A stride in bytes makes the address one multiply-add.
template <class T, class Index> DEVICE T* advance_rows(T* items, Index row_count, Index stride) {
  return (T*)((const char*)items + i64(row_count) * Index(stride * sizeof(T)));
}

DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The arguments that all segment kernels share. The workspace holds each partition's first
// segment, and then, at each carry index, a head partial and a carry-out.
template <class Policy> struct Problem {
  using Index = typename Policy::Index;

  const SegmentParams<Policy::RANK>& params;
  const i64* offsets;
  const i64* order;
  i64* first_segments;  // the start of the workspace; has partition_count + 1 entries

  template <class States> DEVICE States* get_head_partials() const {
    return (States*)((char*)first_segments + params.head_partials_offset);
  }
  template <class States> DEVICE States* get_carry_outs() const {
    return (States*)((char*)first_segments + params.carry_outs_offset);
  }

  DEVICE Index get_source_row(Index row) const {
    if constexpr (Policy::ACCESS != INDIRECT) return row;
    else return select_min(Bits<Index>(order[row]), Bits<Index>(params.path.row_count - 1));
  }

  // The address of `vector` in row 0 of `x`, which is input number `input`.
  template <class T> DEVICE const T* get_columns(int input, const T* x, Index vector) const {
    x += params.inputs[input].columns.get_offsets(Bits<Index>(vector * Policy::WIDTH))[0];
    asm("" : "+l"(x));  // stops the compiler from adding the offset again for every load
    __builtin_assume(__isGlobal(x));
    return x;
  }

  template <class T>
  DEVICE void store_result(T* out, Index row, Index vector, Vector<T, Policy::WIDTH> items) const {
    const Index stride = Index(params.path.vectors_per_row) * Policy::WIDTH;
    store_vector(advance_rows(out + vector * Policy::WIDTH, row, stride), items);
  }
};

// One lane's view of its warp's partition, which holds the rows [first_row, last_row) and the ends
// of the segments [first_segment, last_segment). Its head is the rows of a segment that starts in
// an earlier partition and ends in this one. Its tail is those of a segment that ends later.
template <class Policy> struct Partition : Problem<Policy> {
  using Index = typename Policy::Index;

  const MergePath& path;
  Index index;
  Index vector;    // this lane's vector in each row
  bool is_active;  // false for a lane past the last vector, which repeats that vector's loads
  Index first_segment;
  Index last_segment;
  Index first_row;
  Index last_row;

  DEVICE Partition(Problem<Policy> problem) : Problem<Policy>(problem), path(problem.params.path) {
    const Index warp = Index(blockIdx.x) * WARPS_PER_BLOCK + get_warp_id();
    index = Bits<Index>(warp) / Bits<Index>(path.column_tile_count);
    const Index column_tile = warp - index * Index(path.column_tile_count);
    const Index unclamped = (column_tile << get_log2_group_size()) + get_lane_in_group();
    is_active = Policy::IS_NARROW || unclamped < Index(path.vectors_per_row);
    vector = select_min(unclamped, Index(path.vectors_per_row) - 1);
  }

  DEVICE bool is_valid() const { return index < path.partition_count; }
  DEVICE int get_log2_group_size() const {
    return Policy::IS_NARROW ? 0 : int(path.log2_lanes_per_group);
  }
  DEVICE int get_group_count() const { return WARP_SIZE >> get_log2_group_size(); }
  DEVICE int get_tile_rows() const { return get_group_count() * Policy::ROWS_PER_LANE; }
  DEVICE int get_group() const { return get_lane_id() >> get_log2_group_size(); }
  DEVICE int get_lane_in_group() const { return get_lane_id() & (1 << get_log2_group_size()) - 1; }
  DEVICE i64 get_carry_index() const { return path.get_carry_index(index, vector); }
  DEVICE Index get_offset(Index segment) const { return this->offsets[segment]; }

  // The row at the partition's lower (0) or upper (1) diagonal, given the segment there.
  DEVICE Index get_diagonal_row(int side, Index segment) const {
    const i64 row = (index + side) * path.partition_size - path.segment_cost * segment;
    return select_min(select_max(row, 0ll), path.row_count);
  }

  DEVICE void set_segments(Index first, Index last) {
    const auto get_row = [&](int side, Index segment) {
      const Index start = select_min(get_offset(segment), Index(path.row_count));
      if (segment == path.segment_count) return start;
      return select_max(start, get_diagonal_row(side, segment));
    };
    first_segment = first;
    last_segment = last;
    first_row = get_row(0, first);
    last_row = get_row(1, last);
  }

  // Each half warp counts the segment ends before one diagonal, by a 16-ary search.
  DEVICE void search_diagonals() {
    constexpr int HALF_WARP = WARP_SIZE / 2;
    const int side = get_lane_id() / HALF_WARP;
    const i64 diagonal = (index + side) * path.partition_size;
    i64 count = 0;
    for (int shift = 63 - __clzll(path.segment_count) & ~3; shift >= 0; shift -= 4) {
      const i64 probe = count + (i64(get_lane_id() % HALF_WARP + 1) << shift);
      const bool is_before = diagonal && probe <= path.segment_count &&
                             this->offsets[probe] + path.segment_cost * (probe - 1) <= diagonal;
      const u32 votes = __ballot_sync(FULL_WARP_MASK, is_before) >> side * HALF_WARP & 0xFFFF;
      count += i64(__popc(votes)) << shift;
    }
    set_segments(shuffle_from(Index(count), 0), shuffle_from(Index(count), HALF_WARP));
    if (this->first_segments && vector == 0 && get_lane_id() == 0) {
      this->first_segments[index] = first_segment;
      if (index + 1 == path.partition_count) this->first_segments[index + 1] = last_segment;
    }
  }

  template <class States> DEVICE void store_head_partial(States states) const {
    this->template get_head_partials<States>()[get_carry_index()] = states;
  }

  DEVICE Index get_head_end() const {
    const bool has_head = first_segment < last_segment && get_offset(first_segment) < first_row;
    return has_head ? select_min(get_offset(first_segment + 1), last_row) : first_row;
  }
  DEVICE Index get_tail_start() const { return select_max(get_offset(last_segment), first_row); }
};

}  // namespace cuops::segment
