// Decoupled look-back, which tells each tile how many elements the earlier tiles of its row put in
// a bin. A tile publishes its own count, then sums its predecessors' up to an inclusive prefix.
//
// Status and count share one word, so volatile accesses need no fence. Blocks claim tiles in order
// from an atomic counter, so a tile waits only for running blocks, which publish before they wait.
// The status advances modulo 4 from pass to pass, so that the previous pass's words read as not
// ready, and they are zeroed only once, by an earlier kernel.
#pragma once
#include "sort/row_tiles.cuh"

namespace cuops::sort {

constexpr int LOOK_BACK_WINDOW = 4;  // loads in flight, as each is a round trip to L2

template <class Count> struct LookBack {
  static constexpr Count AGGREGATE = SIGN_BIT<Count> / 2;
  static constexpr Count PREFIX = 2 * AGGREGATE;

  Count* words;  // of this tile, one for each bin
  Count epoch;

  static DEVICE LookBack locate_tile(SortWorkspace workspace, const TiledRowsParams& rows, i64 tile,
                                     u32 pass = 0) {
    return {workspace.get_array<Count>(rows.look_back_offset) + (LOOK_BACK_WINDOW + tile) * BINS,
            pass * PREFIX};
  }

  DEVICE volatile Count* get_word() const {
    __builtin_assume(__isGlobal(words));
    return words + threadIdx.x;
  }

  DEVICE void clear_status() const { *get_word() = 0; }
  DEVICE void publish_count(Count status, Count count) const {
    *get_word() = epoch + status + count;
  }

  // A row's first tile publishes only a PREFIX, so the words before it are loaded but never used.
  DEVICE Count sum_predecessors() const {
    Count sum = 0;
    for (const volatile Count* next = get_word() - BINS;;) {
      Count window[LOOK_BACK_WINDOW];
#pragma unroll
      for (int k = 0; k < LOOK_BACK_WINDOW; ++k) window[k] = next[-k * BINS];
#pragma unroll
      for (int k = 0; k < LOOK_BACK_WINDOW; ++k, next -= BINS) {
        const Count word = window[k] - epoch;
        if (word < AGGREGATE) break;
        sum += word % AGGREGATE;
        if (word >= PREFIX) return sum;
      }
    }
  }
};

}  // namespace cuops::sort
