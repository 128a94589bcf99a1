"""How a scatter's items are assigned to blocks, and the table that each block aggregates in."""

import math

import numpy as np

from cuops.core.integer_math import ceil_div, round_down_to_power_of_two
from cuops.core.spec import Layout, split_shape
from cuops.cuda.axes import VECTOR_BYTES
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties
from cuops.cuda.params import mirror_constant
from cuops.cuda.slice_tiling import SharedTable, Slices, SliceTiling, tile_whole_slices
from cuops.cuda.tuning import scatter as tuning

BATCH_SIZE = mirror_constant("scatter/item_stream.cuh", "BATCH_SIZE", 4)
VECTOR_WIDTH = 4  # 32-bit accumulators in the widest load or atomic
_INDEX_LIMIT_32_BIT = 2**31


def choose_target_dtype(x: Layout, axis: int) -> np.dtype:
    """The kernels' `Target`: it holds an index, and the byte stride of 64-bit accumulators."""
    _, extent, inner_size = split_shape(x.shape, axis)
    return np.dtype("u4" if max(extent, 8 * inner_size) < _INDEX_LIMIT_32_BIT else "u8")


def choose_item_tiling(slices: Slices, width: int = 1, min_batches: int = 0) -> SliceTiling:
    """Equal chunks in few whole waves of blocks, so that tables are rarely cleared and merged."""
    slices = slices.vectorize(width)
    min_batches = min_batches or tuning.MIN_BATCHES_PER_THREAD
    batch_count = ceil_div(slices.length, BATCH_SIZE)
    # Threads take fewer batches only where a single block would otherwise have idle threads.
    min_lanes = min(batch_count, tuning.MAX_BLOCK_THREADS // slices.slice_count)
    tiling = tile_whole_slices(
        slices, max(ceil_div(batch_count, min_batches), min_lanes), WARP_SIZE
    )
    blocks_per_sm = (
        tuning.TARGET_BLOCKS_PER_SM if width == 1 else tuning.TARGET_VECTOR_BLOCKS_PER_SM
    )
    blocks_per_wave = get_device_properties().multiprocessors * blocks_per_sm
    lanes_per_wave = tiling.lane_count * max(blocks_per_wave // tiling.blocks_per_chunk, 1)
    wave_count = ceil_div(batch_count, lanes_per_wave * tuning.MAX_BATCHES_PER_THREAD)
    items_per_iteration = tiling.lane_count * BATCH_SIZE
    batches_per_thread = max(
        ceil_div(batch_count, lanes_per_wave * wave_count),
        ceil_div(tuning.MIN_CHUNK_ITEMS, items_per_iteration),
        min_batches,
    )
    return tiling._replace(chunk_size=items_per_iteration * batches_per_thread)


def compute_vector_mask(slices: Slices, *layouts: Layout) -> int:
    """A bit for each of the leading arrays, set if its batches are aligned vectors."""
    mask = 0
    for array, layout in enumerate(layouts):
        itemsize = layout.dtype.itemsize
        alignment = math.gcd(layout.misalignment, *(a.strides[array] for a in slices.other_axes))
        is_aligned = alignment % min(BATCH_SIZE * itemsize, VECTOR_BYTES) == 0
        if is_aligned and slices.axis_strides[array] == itemsize:
            mask |= 1 << array
    return mask


def fit_privatized_table(tiling: SliceTiling, extent: int, slot_bytes: int) -> SharedTable | None:
    """A table with an entry for each of `extent` targets, or None if none fits."""
    # Each replica is cleared and read back, which only enough items amortize.
    max_replicas = tiling.chunk_size // (extent * tuning.MIN_ITEMS_PER_PRIVATIZED_SLOT)
    replica_count = _choose_replica_count(tiling, max_replicas)
    while replica_count and not (table := tiling.fit_table(extent, slot_bytes, replica_count)):
        replica_count //= 2
    return table


def fit_cache_table(
    tiling: SliceTiling, slot_bytes: int, width: int, *, filters_atomics: bool = False
) -> SharedTable:
    """A table whose entries are claimed by targets. `slot_bytes` includes the tag."""
    # With filtered atomics, only each thread's last run reaches the cache. A wide slot costs more
    # to clear, and a hit on it trades one vector atomic for `width` shared ones.
    run_count = tiling.lane_count if filters_atomics else tiling.chunk_size
    slots_per_slice = max(
        run_count // (tuning.TARGET_ITEMS_PER_CACHE_SLOT * width**2), tuning.MIN_CACHE_ENTRIES
    )
    while True:
        replica_count = _choose_replica_count(
            tiling,
            slots_per_slice // tuning.MIN_ENTRIES_PER_CACHE_REPLICA,
            tuning.TARGET_LANES_PER_CACHE_REPLICA,
        )
        entry_count = max(slots_per_slice // replica_count, 1)
        if table := tiling.fit_table(entry_count, slot_bytes, replica_count):
            return table
        if not slots_per_slice:
            raise ValueError(f"MAX_TABLE_BYTES={tuning.MAX_TABLE_BYTES} leaves a slice no slot")
        slots_per_slice = slots_per_slice * 7 // 8


def _choose_replica_count(tiling: SliceTiling, max_count: int, lanes_per_replica: int = 1) -> int:
    """A power of two that leaves about `lanes_per_replica` lanes of a warp on each replica."""
    warp_lanes = WARP_SIZE if tiling.has_adjacent_lanes else WARP_SIZE // tiling.slices_per_block
    return round_down_to_power_of_two(
        min(min(warp_lanes, tiling.lane_count) // lanes_per_replica, max_count)
    )
