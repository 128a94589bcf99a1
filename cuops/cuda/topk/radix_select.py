"""Top-k for a k too large for one block: a sort that writes only the first k of each row.

If k is far below the row length, a radix select runs first, and only its output is sorted.
"""

import dataclasses

import cupy

from cuops.core.dtypes import int64
from cuops.core.integer_math import ceil_div
from cuops.core.spec import Array, Layout, Plan, replace_extent
from cuops.cuda.compiler import format_template, load_kernel
from cuops.cuda.device_properties import WARP_SIZE, get_device_properties
from cuops.cuda.memory import copy_contiguous
from cuops.cuda.params import mirror_constant
from cuops.cuda.sort.axis import estimate_workspace_bytes, plan_sort
from cuops.cuda.sort.block_sort import BlockSort, choose_block_sort
from cuops.cuda.sort.layout import RowLayout, SortProblem, get_row_layout
from cuops.cuda.sort.multipass import BINS, MAX_32_BIT_INDEX_LENGTH, PassConfig, SortWorkspace
from cuops.cuda.sort.radix_sort import RadixSort
from cuops.cuda.sort.sample_sort import SampleSort, SampleSortConfig, choose_sample_sort
from cuops.cuda.tuning import sort as sort_tuning
from cuops.cuda.tuning import topk as tuning

_FILE = "topk/radix_select.cu"
_DIGIT_BITS = mirror_constant(_FILE, "DIGIT_BITS", 11)
_BATCH_ITEMS = mirror_constant(_FILE, "BATCH_ITEMS", 16)
_LIST_INDEX = mirror_constant(_FILE, "MAX_LISTS - 1", 7)  # a list that no sort uses
_HISTOGRAM_BYTES = 4 << _DIGIT_BITS
_TILE_PREFIXES_BYTES = mirror_constant(_FILE, "sizeof(TilePrefixes)", _HISTOGRAM_BYTES + 16)
_MAX_TILE_ITEMS = 1 << 30  # `RowTile::size` is an int
_RESIDENT_BLOCKS = 3  # per multiprocessor


class _RadixSelect:
    """A radix select of the rows of `problem`, and the sort of its output, `selected`."""

    def __init__(
        self,
        workspace: SortWorkspace,
        problem: SortProblem,
        selected: SortProblem,
        config: SampleSortConfig | None = None,
    ) -> None:
        dtype = problem.dtype
        resident_blocks = _RESIDENT_BLOCKS * get_device_properties().multiprocessors
        tile_size = problem.size // (tuning.TARGET_SELECT_TILES_PER_BLOCK * resident_blocks)
        tile_size = min(
            max(tile_size, tuning.MIN_SELECT_TILE_ITEMS), problem.length, _MAX_TILE_ITEMS
        )
        items = ceil_div(tile_size, BINS * _BATCH_ITEMS) * _BATCH_ITEMS
        summary_bytes = mirror_constant(
            _FILE,
            f"sizeof({format_template('RowHistogram', dtype)})",
            ceil_div(8 * dtype.itemsize, _DIGIT_BITS) * _HISTOGRAM_BYTES + 16,
        )
        rows = workspace.reserve_rows(
            dataclasses.replace(problem, output=RowLayout(1, problem.output_length)),
            PassConfig(dtype, index_bytes=4, count_bytes=0, items=items),
            summary_bytes,
            _LIST_INDEX,
        )
        self.params = rows.params
        self.sort = (
            SampleSort(workspace, selected, config) if config else RadixSort(workspace, selected)
        )
        batch_count = rows.max_tile_count * BINS * items // (WARP_SIZE * _BATCH_ITEMS)
        self._values_offset = self.sort.buffers.values[1]
        self._constants = (
            rows.params,
            workspace.reserve(rows.max_tile_count * _TILE_PREFIXES_BYTES),
            workspace.reserve(batch_count * max(dtype.itemsize, 4)),
            self._values_offset,
            self.sort.buffers.indices[1],
        )
        self._grid = rows.get_persistent_grid(_RESIDENT_BLOCKS)
        self._kernel = load_kernel(_FILE, "select_by_radix", dtype)

    def launch_kernels(self, x: Array, values: Array, indices: Array, workspace: int) -> None:
        self._kernel(self._grid, (BINS,), (x, workspace, *self._constants))
        self.sort.launch_kernels(workspace + self._values_offset, values, indices, workspace)


def plan_large_k(x: Layout, k: int, axis: int, *, largest: bool) -> Plan:
    dtype = x.dtype
    shape = replace_extent(x.shape, axis, k)
    problem = SortProblem.from_axis(x, axis, k, descending=largest)
    selected = dataclasses.replace(problem, length=k, input=RowLayout(1, k), is_preloaded=True)
    config = choose_sample_sort(selected)
    needs_copy = get_row_layout(x, axis) is None
    # If the selected elements sort in shared memory, two launches replace four or more.
    is_faster = (
        config and not config.level_count and k * tuning.MIN_LENGTH_PER_SELECTED <= problem.length
    )
    is_preferred = is_faster or _exceeds_workspace(problem, selected.size, needs_copy=needs_copy)
    if choose_block_sort(problem) or not (is_preferred and _supports_radix_select(problem)):
        return plan_sort(x, axis, largest, with_values=True, with_indices=True, k=k)

    workspace = SortWorkspace()
    select = _RadixSelect(workspace, problem, selected, config)

    def run_topk(x: Array) -> tuple[Array, Array]:
        results = cupy.ndarray(shape, dtype), cupy.ndarray(shape, int64)
        memory = workspace.allocate()
        select.launch_kernels(copy_contiguous(x) if needs_copy else x, *results, memory.ptr)
        return results

    return run_topk


def plan_segment_large_k(
    x: Layout, segment_count: int, k: int, padding_bits: int, *, largest: bool
) -> Plan:
    dtype = x.dtype
    shape = (segment_count, k)
    sorter = BlockSort(dtype, sort_tuning.MIN_TILE_THREADS)
    problem = SortProblem.from_segments(x, segment_count, sorter.slots + 1, k, descending=largest)
    workspace = SortWorkspace()
    long_segments: _RadixSelect | RadixSort
    if _supports_radix_select(problem) and _exceeds_workspace(problem, segment_count * k):
        selected = dataclasses.replace(
            problem, length=segment_count * k, input=RowLayout(1), is_preloaded=True
        )
        long_segments = _RadixSelect(workspace, problem, selected)
        sort_params = long_segments.sort.params
    else:
        long_segments = RadixSort(workspace, problem)
        sort_params = long_segments.params
    block_count = segment_count * ceil_div(k, sorter.slots)
    constants = x.strides[0], padding_bits, sort_params, long_segments.params
    prepare = sorter.plan_launch("topk/segmented.cu", "prepare_segments", block_count, *constants)

    def run_topk(x: Array, offsets: Array) -> tuple[Array, Array]:
        results = cupy.ndarray(shape, dtype), cupy.ndarray(shape, int64)
        memory = workspace.allocate()
        prepare(x, offsets, *results, memory.ptr)
        if problem.count:
            long_segments.launch_kernels(x, *results, memory.ptr)
        return results

    return run_topk


def _supports_radix_select(problem: SortProblem) -> bool:
    """Its counts have 32 bits, and the sort of a 1-byte type has no pass buffer to preload."""
    padded_length = problem.length + BINS * _BATCH_ITEMS
    return problem.dtype.itemsize > 1 and padded_length < MAX_32_BIT_INDEX_LENGTH


def _exceeds_workspace(
    problem: SortProblem, result_count: int, *, needs_copy: bool = False
) -> bool:
    """Whether a full sort needs too much workspace for the size of the input and results."""
    itemsize = problem.dtype.itemsize
    input_bytes = problem.size * itemsize
    workspace_bytes = estimate_workspace_bytes(problem) + (input_bytes if needs_copy else 0)
    return workspace_bytes > tuning.MAX_WORKSPACE_RATIO * (
        input_bytes + result_count * (itemsize + 8)
    )
