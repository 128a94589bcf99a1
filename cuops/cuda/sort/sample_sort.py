"""The sample sort, which partitions long rows until their buckets fit in shared memory."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from cuops.core.dtypes import get_unsigned_dtype
from cuops.core.integer_math import ceil_div, compute_log2, round_up_to_power_of_two
from cuops.core.spec import Array
from cuops.cuda.compiler import Kernel, format_template, load_kernel
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties
from cuops.cuda.params import Struct, mirror_constant
from cuops.cuda.sort import multipass
from cuops.cuda.sort.block_sort import BlockSort
from cuops.cuda.sort.layout import SortProblem
from cuops.cuda.sort.multipass import BINS, PassBuffers, PassConfig, SortWorkspace, TiledRows
from cuops.cuda.tuning import sort as tuning

_FILE = "sort/sample_sort.cu"
_TILE_THREADS = (128, 256, 512)
_SAMPLES_PER_THREAD = mirror_constant(_FILE, "BlockMergeSort<u32>::ITEMS", 4)
_MAX_SAMPLES = mirror_constant(_FILE, "sizeof(BlockMergeSort<u32>::keys) / 4", 4096)
_FIND_BUCKETS_BLOCKS = mirror_constant(_FILE, "FIND_BUCKETS_BLOCKS", 3)

_LEVEL_PARAMS = Struct(
    _FILE,
    "LevelParams",
    rows=multipass.TILED_ROWS_PARAMS,
    buckets=multipass.TILED_ROWS_PARAMS,
    buffers=multipass.PASS_BUFFER_PARAMS,
    bucket_size=np.int64,
    max_splitters=np.int64,
    log2_oversampling=np.int64,
    min_radix_passes=np.int64,
    bucket_ids_offset=np.int64,
    max_tile_items=np.int64,
)


class SampleSortConfig(NamedTuple):
    level_count: int
    sorter: BlockSort  # for the last level's buckets


def choose_sample_sort(problem: SortProblem) -> SampleSortConfig | None:
    """The fewest levels with the smallest tile, or None if the radix sort does no more work."""
    length = problem.length
    max_tile_items = tuning.MAX_BUCKET_TILE_ITEMS
    smallest, *larger = (BlockSort(problem.dtype, threads) for threads in _TILE_THREADS)
    sorters = [smallest, *(s for s in larger if s.slots <= max_tile_items and s.fits_device())]
    if problem.is_preloaded and length <= min(sorters[-1].slots, max_tile_items):
        return SampleSortConfig(0, next(sorter for sorter in sorters if length <= sorter.slots))
    # Along a leading axis, buckets of adjacent rows would write each sector at different times.
    is_strided = problem.output.stride != 1 and not problem.is_preloaded
    if is_strided or length > multipass.MAX_32_BIT_COUNT_LENGTH:
        return None
    # A keys-only radix pass moves fewer bytes, while buckets take as long to sort. The tile of a
    # narrower type has no room for the indices of an oversized bucket.
    itemsize = problem.dtype.itemsize
    if itemsize < (4 if problem.with_indices else 8):
        return None
    config = next(
        SampleSortConfig(level_count, sorter)
        for level_count in itertools.count(1)
        for sorter in sorters
        if length * tuning.MIN_BUCKETS_PER_TILE <= sorter.slots * tuning.MAX_BUCKETS**level_count
    )
    return config if itemsize >= _get_min_radix_passes(config.level_count) else None


def _get_min_radix_passes(level_count: int) -> int:
    """The fewest radix passes that cost more than a sample sort with `level_count` levels."""
    return int(tuning.BUCKET_SORT_COST_PASSES + tuning.LEVEL_COST_PASSES * level_count) + 1


def _choose_bucket_sizes(length: int, config: SampleSortConfig) -> list[int]:
    """The mean bucket size after each level, with about the same fan-out on all levels."""
    last_size = config.sorter.slots / tuning.TARGET_BUCKETS_PER_TILE
    fan_out = (length / last_size) ** (1 / max(config.level_count, 1))
    return [math.ceil(last_size * fan_out**k) for k in reversed(range(config.level_count))]


def _reserve_levels(
    workspace: SortWorkspace, problem: SortProblem, passes: PassConfig, bucket_sizes: list[int]
) -> list[TiledRows]:
    """The input rows of each level, followed by the last level's buckets."""
    summary_bytes = mirror_constant(
        _FILE,
        f"sizeof({format_template('BucketSummary', problem.dtype)})",
        BINS * (8 + max(problem.dtype.itemsize, 4)) + 8,
    )
    levels = []
    for index, bucket_size in enumerate(bucket_sizes):
        levels.append(
            workspace.reserve_rows(problem, passes, summary_bytes, index, is_sample_sort=True)
        )
        # Rounding up to a power of two at most doubles a row's buckets.
        count = min(
            2 * (ceil_div(problem.size, bucket_size) + problem.count),
            problem.count * tuning.MAX_BUCKETS,
        )
        problem = dataclasses.replace(problem, count=count, length=problem.size, is_listed=True)
    return [*levels, workspace.reserve_rows(problem, passes, 0, len(levels), is_sample_sort=True)]


class SampleSort:
    """The launches of `sort/sample_sort.cu`.

    Given the `radix_buffers` of a radix sort that is launched next, it shares them, and does
    nothing if its first sample shows that the radix sort is faster.
    """

    def __init__(
        self,
        workspace: SortWorkspace,
        problem: SortProblem,
        config: SampleSortConfig,
        radix_buffers: PassBuffers | None = None,
    ) -> None:
        level_count, sorter = config
        passes = PassConfig.from_problem(problem, extra_item_bytes=1)
        self.buffers = radix_buffers or workspace.reserve_buffers(problem, passes, level_count)
        bucket_sizes = _choose_bucket_sizes(problem.length, config)
        levels = _reserve_levels(workspace, problem, passes, bucket_sizes)
        self.params = levels[0].params
        tile_count = max((rows.max_tile_count for rows in levels[:-1]), default=0)
        bucket_ids_offset = workspace.reserve(tile_count * passes.tile_size)
        oversampling = min(tuning.TARGET_SAMPLES_PER_BUCKET, _MAX_SAMPLES // tuning.MAX_BUCKETS)
        max_tile_items = min(tuning.MAX_BUCKET_TILE_ITEMS, sorter.slots)

        self._launches: list[tuple[Kernel, tuple[int], tuple[int], np.void, int]] = []
        for size, (rows, buckets) in zip(bucket_sizes, itertools.pairwise(levels), strict=True):
            params = _LEVEL_PARAMS.pack(
                rows=rows.params,
                buckets=buckets.params,
                buffers=self.buffers.pack(),
                bucket_size=size,
                max_splitters=tuning.MAX_BUCKETS - 1,
                log2_oversampling=compute_log2(oversampling),
                min_radix_passes=_get_min_radix_passes(level_count) if radix_buffers else 0,
                bucket_ids_offset=bucket_ids_offset,
                max_tile_items=max_tile_items if buckets is levels[-1] else 0,
            )
            bucket_count = round_up_to_power_of_two(ceil_div(problem.length, size))
            sample_count = min(bucket_count, tuning.MAX_BUCKETS) * oversampling
            self._plan_level(rows, passes, params, sample_count)

        resident_blocks = get_device_properties().multiprocessors * sorter.count_resident_blocks()
        block_count = min(levels[-1].max_row_count, resident_blocks)
        constants = levels[-1].params, self.buffers.pack(), max_tile_items
        self._sort_buckets = sorter.plan_launch(_FILE, "sort_buckets", block_count, *constants)

    def _plan_level(
        self, rows: TiledRows, passes: PassConfig, params: np.void, sample_count: int
    ) -> None:
        pass_blocks = tuning.MIN_RESIDENT_PASS_BLOCKS
        shared_bytes = passes.shared_bytes
        sample_threads = max(sample_count // _SAMPLES_PER_THREAD, WARP_SIZE)
        choose_splitters = load_kernel(_FILE, "choose_splitters", passes.dtype)
        find_buckets = load_kernel(_FILE, "find_buckets", passes.dtype, passes.items)
        partition = load_kernel(
            _FILE,
            "partition_by_bucket",
            get_unsigned_dtype(passes.dtype),
            passes.index_type,
            passes.items,
            pass_blocks,
            shared_bytes=shared_bytes,
        )
        self._launches += [
            (choose_splitters, (rows.max_row_count,), (sample_threads,), params, 0),
            (find_buckets, rows.get_persistent_grid(_FIND_BUCKETS_BLOCKS), (BINS,), params, 0),
            (partition, rows.get_persistent_grid(pass_blocks), (BINS,), params, shared_bytes),
        ]

    def launch_kernels(self, x: Array, values: Array, indices: Array, workspace: int) -> None:
        for kernel, grid, block, params, shared_bytes in self._launches:
            kernel(grid, block, (x, workspace, params), shared_bytes)
        self._sort_buckets(values, indices, workspace)
