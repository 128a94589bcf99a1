// Sorting networks over one thread's registers. A word is anything with `<`; ITEMS is a power of
// two. Networks are not stable, so a word should hold its index in its low bits.
#pragma once
#include "thread/types.cuh"

namespace cuops {

template <class Word> DEVICE Word select_min(Word a, Word b) { return b < a ? b : a; }
template <class Word> DEVICE Word select_max(Word a, Word b) { return b < a ? a : b; }

template <class Word> DEVICE void compare_and_swap(Word& low, Word& high) {
  const Word old_low = low;
  low = select_min(old_low, high);
  high = select_max(old_low, high);
}

// One bitonic stage: orders each pair of words whose indices differ by `distance`.
template <class Word, int ITEMS>
DEVICE void compare_at_distance(Word (&words)[ITEMS], int distance) {
#pragma unroll
  for (int pair = 0; pair < ITEMS / 2; ++pair) {
    const int k = pair + (pair & -distance);
    compare_and_swap(words[k], words[k + distance]);
  }
}

// Sorts a bitonic sequence.
template <int DISTANCE = -1, class Word, int ITEMS>
DEVICE void merge_bitonic_thread(Word (&words)[ITEMS]) {
  if constexpr (DISTANCE < 0) {
    merge_bitonic_thread<ITEMS / 2>(words);
  } else if constexpr (DISTANCE > 0) {
    compare_at_distance(words, DISTANCE);
    merge_bitonic_thread<DISTANCE / 2>(words);
  }
}

// Batcher's odd-even merge of each pair of adjacent sorted runs of RUN words.
template <int RUN, int DISTANCE = RUN, class Word, int ITEMS>
DEVICE void merge_sorted_runs(Word (&words)[ITEMS]) {
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const bool is_lower = DISTANCE == RUN ? !(k & RUN) : k & DISTANCE;
    if (is_lower && k % (2 * RUN) + DISTANCE < 2 * RUN) {
      compare_and_swap(words[k], words[k + DISTANCE]);
    }
  }
  if constexpr (DISTANCE > 1) merge_sorted_runs<RUN, DISTANCE / 2>(words);
}

// Sorts each aligned group of `group_size` words, a power of two; by default all of them.
template <int RUN = 1, class Word, int ITEMS>
DEVICE void sort_thread(Word (&words)[ITEMS], int group_size = ITEMS) {
  if constexpr (RUN < ITEMS) {
    if (RUN >= group_size) return;
    merge_sorted_runs<RUN>(words);
    sort_thread<2 * RUN>(words, group_size);
  }
}

}  // namespace cuops
