"""Grids and blocks of the reduction kernels; `reduce/thread_group.cuh` defines the terms."""

import math
from typing import NamedTuple

from cuops.core.integer_math import ceil_div, round_down_to_power_of_two, round_up_to_power_of_two
from cuops.cuda.axes import VECTOR_BYTES
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties, make_grid
from cuops.cuda.params import mirror_constant
from cuops.cuda.tuning import reduce as tuning

REDUCE_FILE = "reduce/reduce.cu"
MAX_BLOCK_THREADS = mirror_constant(REDUCE_FILE, "MAX_BLOCK_THREADS", 256)
RUN_BATCH_SIZE = mirror_constant(REDUCE_FILE, "RUN_BATCH_SIZE", 4)
TILE_THREADS = mirror_constant(REDUCE_FILE, "TILE_THREADS", 128)
TILE_BYTES = mirror_constant(REDUCE_FILE, "TILE_BATCH_SIZE", 8) * TILE_THREADS * VECTOR_BYTES
_CACHE_LINE_BYTES = 128
_MAX_GRID_Y = 65535
_MAX_BLOCK_Z = 64


class LaunchConfig(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    split_size: int = 0

    @property
    def split_count(self) -> int:
        return math.prod(self.grid[1:])


class RowConfig(NamedTuple):
    launch: LaunchConfig
    runs_per_split: int
    splits_per_run: int
    group_size: int
    threads_per_run: int


def _make_split_grid(block_count: int, split_count: int) -> tuple[int, int, int]:
    """A grid with `block_count` blocks along x, and at least `split_count` along (y, z)."""
    make_grid(max(block_count, split_count))
    depth = ceil_div(split_count, _MAX_GRID_Y)
    return block_count, ceil_div(split_count, depth), depth


def count_target_threads(batch_bytes: int = RUN_BATCH_SIZE * VECTOR_BYTES) -> int:
    """The threads that saturate the memory bandwidth with `batch_bytes` in flight each."""
    # Below half a full batch, occupancy limits the thread count.
    return ceil_div(_get_target_bytes(), max(batch_bytes, RUN_BATCH_SIZE * VECTOR_BYTES // 2))


def configure_columns(
    column_count: int, adjacent_count: int, length: int, vector_bytes: int, max_splits: int
) -> tuple[LaunchConfig, int]:
    """The launch and batch size for columns of `length` vectors, `adjacent_count` contiguous."""
    # Narrow vectors need more loads in flight, and short columns should have few padding loads.
    batch_size = 2 if length <= 2 else 4 if vector_bytes >= 8 or length <= 4 else 8
    target_threads = count_target_threads(batch_size * vector_bytes) // column_count
    max_group_size = round_up_to_power_of_two(ceil_div(length, batch_size))
    cache_line_vectors = _CACHE_LINE_BYTES // vector_bytes
    block_width = min(adjacent_count, max(tuning.TARGET_COLUMN_LANES, cache_line_vectors))
    # If splits alone cannot fill the GPU, a narrower block allows larger groups.
    filling_size = min(max_group_size, target_threads // max(max_splits, 1))
    while block_width >= 2 * cache_line_vectors and MAX_BLOCK_THREADS // block_width < filling_size:
        block_width //= 2
    # Where columns do not fill a cache line a group does, or one sector if batches are scarce.
    coalesced_lanes = max(
        cache_line_vectors // 4,
        tuning.TARGET_ROW_LANES,
        max_group_size // tuning.MIN_THREAD_BATCHES,
    )
    group_size = max(
        target_threads,
        round_up_to_power_of_two(ceil_div(max_group_size, tuning.MAX_THREAD_BATCHES)),
        min(coalesced_lanes, cache_line_vectors) // block_width,
    )
    group_size = round_down_to_power_of_two(
        min(group_size, max_group_size, MAX_BLOCK_THREADS // block_width)
    )
    if group_size == 1:
        block_width = MAX_BLOCK_THREADS
    block_depth = min(
        MAX_BLOCK_THREADS // (block_width * group_size),
        _MAX_BLOCK_Z,
        ceil_div(column_count, block_width),
    )

    batch_count = ceil_div(length, group_size * batch_size)
    split_count = _choose_split_count(min(target_threads // group_size, max_splits), batch_count)
    split_size = ceil_div(batch_count, split_count) * group_size * batch_size
    block_count = ceil_div(column_count, block_width * block_depth)
    grid = _make_split_grid(block_count, ceil_div(length, split_size))
    return LaunchConfig(grid, (block_width, group_size, block_depth), split_size), batch_size


def configure_rows(output_count: int, run_count: int, run_length: int, width: int) -> RowConfig:
    """The launch for outputs of `run_count` runs each, loaded `width` items at a time."""
    target_threads = count_target_threads() // output_count
    run_batches = ceil_div(run_length, width * RUN_BATCH_SIZE)
    padded_run_count = round_up_to_power_of_two(run_count)
    group_size = round_down_to_power_of_two(
        max(target_threads, run_count * run_batches // tuning.TARGET_ROW_BATCHES)
    )
    run_threads = min(
        max(group_size // padded_run_count, tuning.TARGET_ROW_LANES),
        max(round_up_to_power_of_two(run_batches), tuning.MIN_ROW_LANES),
        MAX_BLOCK_THREADS,
    )
    # This limits the compiled lane counts. Also, a single run is split only among whole warps.
    if run_threads > 8 or run_batches > run_threads * tuning.MAX_THREAD_BATCHES:
        run_threads = max(run_threads, WARP_SIZE)
    group_size = min(
        max(group_size, run_threads), run_threads * padded_run_count, MAX_BLOCK_THREADS
    )

    concurrent_runs = group_size // run_threads
    iterations = ceil_div(run_count, concurrent_runs)
    thread_batches = ceil_div(run_batches, run_threads)
    is_short = run_count == 1 and run_threads < WARP_SIZE
    split_count = _choose_split_count(
        1 if is_short else target_threads // group_size, iterations * thread_batches
    )
    runs_per_split = ceil_div(iterations, split_count) * concurrent_runs
    split_batches = ceil_div(thread_batches, ceil_div(split_count, iterations))
    split_size = split_batches * run_threads * RUN_BATCH_SIZE * width
    splits_per_run = ceil_div(run_length, split_size)
    block_count = ceil_div(output_count, MAX_BLOCK_THREADS // group_size)
    grid = _make_split_grid(block_count, ceil_div(run_count, runs_per_split) * splits_per_run)
    launch = LaunchConfig(grid, (MAX_BLOCK_THREADS,), split_size)
    return RowConfig(launch, runs_per_split, splits_per_run, group_size, run_threads)


def can_tile_rows(row_bytes: int) -> bool:
    """Whether a warp's rows fit in a tile without mapping to only two shared-memory banks."""
    return row_bytes <= min(tuning.MAX_TILED_ROW_BYTES, TILE_BYTES) and row_bytes % 64 != 0


def choose_outer_per_tile(outer_size: int, outer_stride_bytes: int) -> int:
    """As many outer indices as fit, in whole warps, unless that leaves multiprocessors idle."""
    capacity = TILE_BYTES // outer_stride_bytes
    filling_count = ceil_div(outer_size * TILE_BYTES, _get_target_bytes())
    return min(capacity // WARP_SIZE * WARP_SIZE or capacity, filling_count)


def _get_target_bytes() -> int:
    return get_device_properties().multiprocessors * tuning.TARGET_BYTES_IN_FLIGHT


def _choose_split_count(target_count: int, batch_count: int) -> int:
    """The split count for threads that would read `batch_count` batches each without splits."""
    if batch_count < tuning.MIN_BATCHES_TO_SPLIT:
        target_count = 1
    return max(
        min(target_count, batch_count // tuning.MIN_THREAD_BATCHES),
        ceil_div(batch_count, tuning.MAX_THREAD_BATCHES),
    )
