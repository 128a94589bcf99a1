"""The selection kernels that `topk` and `segment_topk` are assembled from."""

from typing import NamedTuple

from cuops.core.dtypes import DType
from cuops.core.integer_math import (
    ceil_div,
    compute_log2,
    round_down_to_power_of_two,
    round_up_to_power_of_two,
)
from cuops.cuda.compiler import format_template, load_kernel
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties
from cuops.cuda.params import mirror_constant
from cuops.cuda.topk.params import (
    ALL_ROWS,
    Launch,
    TopkParams,
    count_saturating_threads,
    make_launch,
)
from cuops.cuda.tuning import topk as tuning

# Indices take 32 bits in rows up to this length, which leaves room to round ranges up.
MAX_32_BIT_INDEX_LENGTH = 1 << 29

_SHORT_FILE = "topk/short_rows.cu"
_LONG_FILE = "topk/long_rows.cu"
MAX_THREAD_K = mirror_constant(_SHORT_FILE, "MAX_THREAD_K", 16)
_SHORT_ROW_THREADS = mirror_constant(_SHORT_FILE, "SHORT_ROW_THREADS", 128)
_MAX_WARP_K = mirror_constant(_LONG_FILE, "HierarchicalSelect<f32, u32, 32, 8>::CAPACITY", 64)
_STATIC_SHARED_BYTES = 1024  # an upper bound
_MAX_BLOCK_THREADS = 1024

# Few block sizes are used, so that a new shape seldom compiles a kernel: one warp, the powers of
# two between these, and the maximum for the largest k.
_SMALL_BLOCK_THREADS = 128
LARGE_BLOCK_THREADS = 512


class BlockSelect(NamedTuple):
    """The template arguments of `HierarchicalSelect`."""

    dtype: DType
    index_bytes: int
    threads: int
    slots: int  # ranges that a thread ranks per step

    @property
    def shared_bytes(self) -> int:
        items = 2 if self.threads == WARP_SIZE else 4
        key_bytes = max(self.dtype.itemsize, 4)
        return self.threads * (self.slots * key_bytes + items * (self.index_bytes + 2))


def choose_block_select(
    dtype: DType, params: TopkParams, item_count: int, max_length: int
) -> BlockSelect | None:
    """The block for each row, given `item_count` items in all rows, or None if k is too large."""
    threads = _choose_block_threads(params, item_count // params.row_count)
    index_bytes = 4 if max_length <= MAX_32_BIT_INDEX_LENGTH else 8
    lacks_registers = threads > LARGE_BLOCK_THREADS and dtype.itemsize == 8
    available_bytes = get_device_properties().shared_bytes_per_block - _STATIC_SHARED_BYTES
    for slots in (8,) if threads == WARP_SIZE or lacks_registers else (16, 8):
        block = BlockSelect(dtype, index_bytes, threads, slots)
        if threads <= _MAX_BLOCK_THREADS and block.shared_bytes <= available_bytes:
            return block
    return None


def _choose_block_threads(params: TopkParams, mean_length: int) -> int:
    """Every thread runs every step, so a block is the smallest that fills the GPU and holds k."""
    threads = round_down_to_power_of_two(count_saturating_threads() // params.row_count)
    if threads > WARP_SIZE or mean_length > tuning.MAX_WARP_ROW_LENGTH:
        threads = max(threads, _SMALL_BLOCK_THREADS)
    by_length = round_up_to_power_of_two(mean_length // tuning.MIN_ITEMS_PER_THREAD)
    threads = min(threads, by_length, LARGE_BLOCK_THREADS)
    if params.k <= _MAX_WARP_K:
        return WARP_SIZE if threads < _SMALL_BLOCK_THREADS else threads
    # A thread sorts two candidates until the block is large, and then up to four.
    capacity = round_up_to_power_of_two(params.k)
    by_capacity = max(min(capacity // 2, LARGE_BLOCK_THREADS), capacity // 4)
    return max(threads, _SMALL_BLOCK_THREADS, by_capacity)


def get_max_register_sort_length(k: int) -> int:
    """The longest row that is sorted whole in registers, for a k above `MAX_THREAD_K`."""
    return tuning.MAX_REGISTER_SORT_LENGTH if k <= _MAX_WARP_K else WARP_SIZE * MAX_THREAD_K


def count_sorting_lanes(length: int) -> int:
    """The lanes that hold a whole row, as a k above `MAX_THREAD_K` requires."""
    return round_up_to_power_of_two(ceil_div(length, MAX_THREAD_K))


def plan_short_rows(
    dtype: DType, params: TopkParams, lane_count: int, row_count: int, row_set: int = ALL_ROWS
) -> Launch:
    """Select in registers, with `lane_count` lanes for each of at most `row_count` rows."""
    thread_k = min(max(round_up_to_power_of_two(params.k), 2), MAX_THREAD_K)
    return make_launch(
        load_kernel(_SHORT_FILE, "select_short_rows", dtype, thread_k),
        ceil_div(row_count * lane_count, _SHORT_ROW_THREADS),
        _SHORT_ROW_THREADS,
        params.pack(log2_lanes=compute_log2(lane_count)),
        row_set,
        is_listed=row_set != ALL_ROWS,
    )


def plan_long_rows(
    params: TopkParams, block: BlockSelect, row_count: int, row_set: int = ALL_ROWS
) -> Launch:
    """Select with one block for each of at most `row_count` rows."""
    arguments = (block.dtype, f"u{8 * block.index_bytes}", block.threads, block.slots)
    storage = f"{format_template('HierarchicalSelect', *arguments)}::Storage"
    shared_bytes = mirror_constant(_LONG_FILE, f"sizeof({storage})", block.shared_bytes)
    return make_launch(
        load_kernel(_LONG_FILE, "select_long_rows", *arguments, shared_bytes=shared_bytes),
        row_count,
        block.threads,
        params.pack(),
        row_set,
        is_listed=row_set != ALL_ROWS,
        shared_bytes=shared_bytes,
    )
