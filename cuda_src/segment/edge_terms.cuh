// The terms of sums over edges, computed from gathered rows. `ops/segment/edges.py` defines them.
#pragma once
#include "segment/row_loader.cuh"
#include "thread/reducers.cuh"

namespace cuops::segment {

enum EdgeInput { X, WEIGHTS, GRAD, MASK_X, MASK_WEIGHTS, EXTREMA, EDGE_INPUT_COUNT };

template <int RANK> struct EdgeParams {
  i64 source_count;
  i64 row_strides[EDGE_INPUT_COUNT];
  StridedIndexer<EDGE_INPUT_COUNT, RANK> columns;
};

// PRESENT has a bit for each EdgeInput that is given, and BROADCAST for each that is constant
// within a vector of columns. Id is the type of `sources`, or void if each edge is its own source.
template <class T_, class Id_, u32 PRESENT, u32 BROADCAST, bool SKIPS_NAN, int RANK>
struct EdgeTerms {
  using T = T_;
  using Id = Id_;
  using Term = If<is_half<T>, f32, T>;
  using Params = EdgeParams<RANK>;

  const Params& params;
  const T* inputs[EDGE_INPUT_COUNT];
  const Id* sources;
  const i64* targets;

  static constexpr bool has_input(int input) { return PRESENT >> input & 1; }

  // The same terms, with `column` as their first.
  DEVICE EdgeTerms skip_columns(u64 column) const {
    const auto offsets = params.columns.get_offsets(column);
    EdgeTerms terms = *this;
#pragma unroll
    for (int k = 0; k < EDGE_INPUT_COUNT; ++k) terms.inputs[k] += offsets[k];
    return terms;
  }

  // Zeros unless `is_in_range`, and ones for an absent input.
  template <int INPUT, int WIDTH> DEVICE auto load_input(i64 row, bool is_in_range) const {
    if constexpr (!has_input(INPUT)) {
      return make_vector<WIDTH>([](int) { return Term(1); });
    } else {
      constexpr int COUNT = BROADCAST >> INPUT & 1 ? 1 : WIDTH;
      Words<sizeof(T) * COUNT> words = {};
      if (is_in_range) words = load_words<COUNT>(inputs[INPUT] + row * params.row_strides[INPUT]);
      const auto items = bit_cast<Vector<T, COUNT>>(words);
      return make_vector<WIDTH>([&](int c) { return convert<Term>(items[c % COUNT]); });
    }
  }

  template <int INPUT> static DEVICE Term apply_factor(Term term, Term factor) {
    using Wide = Accumulate<Term>;
    if constexpr (!has_input(INPUT)) return term;
    else return Term(multiply(convert<Wide>(term), convert<Wide>(factor)));
  }

  template <int WIDTH> DEVICE Vector<Term, WIDTH> compute_terms(i64 edge) const {
    i64 source = edge;
    if constexpr (!is_same<Id, void>) source = sources[edge];
    const i64 target = has_input(GRAD) || has_input(EXTREMA) ? targets[edge] : 0;
    const bool has_source = u64(source) < u64(params.source_count);
    const auto x = load_input<X, WIDTH>(source, has_source);
    const auto weights = load_input<WEIGHTS, WIDTH>(edge, true);
    const auto grad = load_input<GRAD, WIDTH>(target, target >= 0);
    const auto mask_x = load_input<MASK_X, WIDTH>(source, has_source);
    const auto mask_weights = load_input<MASK_WEIGHTS, WIDTH>(edge, true);
    const auto extrema = load_input<EXTREMA, WIDTH>(target, target >= 0);
    return make_vector<WIDTH>([&](int c) {
      bool is_kept = target >= 0;
      if constexpr (has_input(MASK_X)) {
        const Term item =
            convert<Term>(convert<T>(apply_factor<MASK_WEIGHTS>(mask_x[c], mask_weights[c])));
        if (SKIPS_NAN) is_kept &= item == item;
        if (has_input(EXTREMA)) is_kept &= to_sort_key(item) == to_sort_key(extrema[c]);
      }
      const Term term = has_input(X) ? apply_factor<GRAD>(x[c], grad[c]) : grad[c];
      return is_kept ? apply_factor<WEIGHTS>(term, weights[c]) : Term(0);
    });
  }
};

// A RowLoader whose rows are the terms of edges. `order` is optional, whatever the policy says.
template <class Policy, class Terms> struct EdgeLoader : RowLoader<Policy, typename Terms::Term> {
  using Base = RowLoader<Policy, typename Terms::Term>;
  using Index = typename Policy::Index;
  static_assert(!Base::IS_CONTIGUOUS);

  Terms terms;

  DEVICE typename Base::Fragment load_tile(const Partition<Policy>& partition,
                                           Index tile_start) const {
    constexpr int LOAD_STRIDE = Policy::IS_NARROW ? WARP_SIZE : 1;
    const Index lane_row =
        tile_start + partition.get_group() * (Policy::IS_NARROW ? 1 : Policy::ROWS_PER_LANE);
    const Index max_row = select_max(partition.last_row - 1, Index(0));
    const auto edges = make_vector<Policy::ROWS_PER_LANE>([&](int k) {
      const Index row = select_min(lane_row + k * LOAD_STRIDE, max_row);
      return partition.order ? partition.get_source_row(row) : row;
    });
    return {make_vector<Policy::ROWS_PER_LANE>([&](int k) {
      return bit_cast<typename Base::Chunk>(terms.template compute_terms<Policy::WIDTH>(edges[k]));
    })};
  }
};

}  // namespace cuops::segment
