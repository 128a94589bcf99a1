// Flagging keys and compacting the flagged items. Bit k of `flags` refers to a thread's item k.
#pragma once
#include "warp/shuffle.cuh"

namespace cuops::topk {

// Adds `bit` to `flags` if key <= pivot. A predicated add takes two instructions, where the
// compiler would emit a select and an add after the comparison.
DEVICE void flag_if_at_most(u32& flags, u32 bit, u32 key, u32 pivot) {
  asm("{ .reg .pred p; setp.le.u32 p, %2, %3; @p add.u32 %0, %0, %1; }"
      : "+r"(flags) : "r"(bit), "r"(key), "r"(pivot));
}
DEVICE void flag_if_at_most(u32& flags, u32 bit, u64 key, u64 pivot) {
  if (key <= pivot) flags += bit;
}

// Writes `first_slot + k` for each flagged k, in ascending order.
DEVICE void store_flagged_slots(u32 flags, u32 first_slot, u16* output) {
  for (u32 count = __popc(flags); flags;) {
    const u32 k = 31 - __clz(flags);
    output[--count] = first_slot + k;
    flags ^= 1u << k;
  }
}

// Ranks the flagged items of a warp-striped layout from `rank` on, and calls `visit(k, rank)` for
// each. All 32 lanes must make the call.
template <int ITEMS, class Visit> DEVICE void rank_flagged_warp(u32 flags, u32 rank, Visit visit) {
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const u32 lanes = __ballot_sync(FULL_WARP_MASK, flags & 1 << k);
    if (flags & 1 << k) visit(k, rank + __popc(lanes & get_lower_lanes_mask()));
    rank += __popc(lanes);
  }
}

}  // namespace cuops::topk
