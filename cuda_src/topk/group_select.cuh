// Top-k of a short row in the registers of a group of lanes. Each lane keeps its K smallest words
// sorted, sorts K more and merges them in; then the lanes merge their lists. For k > K, the group
// has one lane per K items, so nothing is discarded and the lists sort the whole row.
#pragma once
#include "topk/keys.cuh"
#include "topk/params.cuh"
#include "warp/bitonic_sort.cuh"

namespace cuops::topk {

constexpr int MAX_THREAD_K = 16;
// In longer dense rows, a truncated key has so few bits that most warps would need the exact pass.
constexpr int MAX_TRUNCATED_LENGTH = 1024;

// A float32 key whose low bits are replaced by the index. A comparison costs a third of WidePair's,
// and is correct unless two truncated keys are equal, which `has_distinct_keys` detects.
struct TruncatedPair : NarrowPair {
  DEVICE Word pack(u32 key, u32 index) const { return (key & ALL_BITS<u32> << index_bits) + index; }
};

template <class Pair, int K> struct ThreadTopK {
  using Word = typename Pair::Word;
  Word words[K];
  Word next_word;  // the smallest that was discarded

  // The minima of opposite words of two sorted lists are the K smallest, in bitonic order.
  DEVICE void merge_sorted(const Word (&others)[K]) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      next_word = select_min(next_word, select_max(words[k], others[K - 1 - k]));
      words[k] = select_min(words[k], others[K - 1 - k]);
    }
    merge_bitonic_thread(words);
  }

  // Whether each of the first `rank_count` words has a different key from the next.
  DEVICE bool has_distinct_keys(Pair pair, int rank_count) const {
    u32 min_difference = ALL_BITS<u32>;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const u32 next = k + 1 < K ? words[k + 1] : next_word;
      if (k < rank_count) min_difference = min(min_difference, words[k] ^ next);
    }
    return pair.get_key(min_difference);
  }

  DEVICE Vector<u16, K> get_indices(Pair pair) const {
    return make_vector<K>([&](int k) -> u16 { return pair.get_index(words[k]); });
  }
};

// Lane t of a group gets the K ranks from t * K, up to rank k. All 32 lanes must make the call.
template <int K, class Pair, class T>
DEVICE ThreadTopK<Pair, K> select_words(const Row<T>& row, const TopkParams& params, Pair pair) {
  using Word = typename Pair::Word;
  constexpr int WIDTH = FULL_WIDTH<T>;
  constexpr int BATCH = K > 8 || WIDTH > 8 ? 16 : 8;
  const KeyOrder<T> order(params.largest);
  const u32 lane_count = 1 << params.log2_lanes;
  const u32 lane = threadIdx.x & (lane_count - 1);
  const u32 length = row.length;
  const u32 group_batch = BATCH * lane_count;
  const bool is_aligned = params.stride == 1 && u64(row.items) % 16 == 0;
  const u32 vectorized_length = is_aligned ? length & -group_batch : 0;

  ThreadTopK<Pair, K> top;
  top.next_word = Pair::get_sentinel();
#pragma unroll
  for (Word& word : top.words) word = Pair::get_sentinel();

#pragma unroll 1
  for (u32 start = 0; start < length; start += group_batch) {
    Word lists[BATCH / K][K];
    if (start < vectorized_length) {
#pragma unroll
      for (int v = 0; v < BATCH; v += WIDTH) {
        const u32 first = start + v * lane_count + lane * WIDTH;
        const auto items = load_vector<WIDTH>(row.items + first);
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
          lists[(v + k) / K][(v + k) % K] = pair.pack(order.to_key(items[k]), first + k);
        }
      }
    } else {
      T items[BATCH] = {};
      const T* input = row.items + (start + lane) * params.stride;
#pragma unroll
      for (int k = 0; k < BATCH; ++k, input += lane_count * params.stride) {
        if (start + k * lane_count + lane < length) items[k] = *input;
      }
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        const u32 index = start + k * lane_count + lane;
        lists[k / K][k % K] =
            index < length ? pair.pack(order.to_key(items[k]), index) : Pair::get_sentinel();
      }
    }
#pragma unroll
    for (int j = 0; j < BATCH / K; ++j) {
      sort_thread(lists[j]);
      if (j || start) top.merge_sorted(lists[j]);
      else memcpy(top.words, lists[j], sizeof(top.words));
    }
  }

  if (K == MAX_THREAD_K && params.k > K) {
    sort_warp(top.words, lane_count);
    top.next_word = shuffle_down(top.words[0], 1);
    return top;
  }
  // Not reduce_warp, whose unrolled loop would inline the merge network five times.
#pragma unroll 1
  for (u32 mask = 1; mask < lane_count; mask *= 2) {
    const auto other = shuffle_xor(top, mask);
    top.next_word = select_min(top.next_word, other.next_word);
    top.merge_sorted(other.words);
  }
  return top;
}

// The indices of the items that have this lane's ranks. A row has at most 2^16 items.
template <int K, class T>
DEVICE Vector<u16, K> select_indices(const Row<T>& row, const TopkParams& params) {
  if constexpr (is_same<T, f32>) {
    if (params.length <= MAX_TRUNCATED_LENGTH) {
      const TruncatedPair pair{32 - __clz(max(i32(row.length), 2) - 1)};
      const auto top = select_words<K>(row, params, pair);
      const i32 first_rank =
          K < MAX_THREAD_K ? 0 : (threadIdx.x & ((1 << params.log2_lanes) - 1)) * K;
      const i32 rank_count = min(i32(params.k), i32(row.length) - 1) - first_rank;
      if (__all_sync(FULL_WARP_MASK, top.has_distinct_keys(pair, rank_count))) {
        return top.get_indices(pair);
      }
    }
  }
  If<sizeof(T) <= 2, NarrowPair, WidePair<Key<T>>> pair;
  if constexpr (sizeof(T) <= 2) pair.index_bits = 16;
  return select_words<K>(row, params, pair).get_indices(pair);
}

}  // namespace cuops::topk
