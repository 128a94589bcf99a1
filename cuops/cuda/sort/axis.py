"""The stable sort along an axis."""

import dataclasses

import cupy

from cuops.core.dtypes import int64, is_float
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan, replace_extent
from cuops.cuda.memory import copy_contiguous
from cuops.cuda.sort.block_sort import Launcher, choose_block_sort, plan_short_rows
from cuops.cuda.sort.layout import SortProblem, get_row_layout
from cuops.cuda.sort.multipass import SortWorkspace
from cuops.cuda.sort.radix_sort import RadixSort
from cuops.cuda.sort.sample_sort import SampleSort, choose_sample_sort
from cuops.ops.sort.axis import SORT


@register_planner(SORT, "cuda")
def plan_sort(
    x: Layout, axis: int, descending: bool, with_values: bool, with_indices: bool, k: int = 0
) -> Plan:
    """Given `k`, the results hold only the first `k` elements of each sorted row."""
    dtype = x.dtype
    needs_copy = get_row_layout(x, axis) is None
    # An 8-byte copy is reused for the indices, to keep the workspace within twice the input and
    # output bytes.
    is_in_place = needs_copy and not with_values and dtype.itemsize == int64.itemsize
    problem = SortProblem.from_axis(x, axis, k or x.shape[axis], descending=descending)
    problem = dataclasses.replace(problem, with_indices=with_indices, is_in_place=is_in_place)
    shape = replace_extent(x.shape, axis, problem.output_length)
    if sorter := choose_block_sort(problem):
        launch = plan_short_rows(problem, sorter, 0 if needs_copy else x.misalignment)
    else:
        launch = _plan_long_rows(problem)

    def run_sort(x: Array) -> tuple[Array, ...]:
        if needs_copy:
            x = copy_contiguous(x)
        values = cupy.ndarray(shape, dtype) if with_values else None
        if is_in_place:
            indices = x.view(int64)
        else:
            indices = cupy.ndarray(shape, int64) if with_indices else None
        launch(x, values, indices)
        if with_values and with_indices:
            return values, indices
        return (values if with_values else indices,)

    return run_sort


def estimate_workspace_bytes(problem: SortProblem) -> float:
    """An approximate upper bound for a sort of long rows with 32-bit indices."""
    itemsize = problem.dtype.itemsize
    config = None if problem.is_listed else choose_sample_sort(problem)
    buffer_count = min(
        config.level_count if config and is_float(problem.dtype) else itemsize - 1, 2
    )
    # Look-back words and summaries. The sample sort adds bucket ids, and tables for each level.
    table_bytes = 0.3 * problem.size + 1100 * itemsize * problem.count + 8192
    extra_bytes = problem.size + buffer_count**2 * table_bytes if config else 2 * table_bytes
    return buffer_count * (itemsize + 4) * problem.size + extra_bytes


def _plan_long_rows(problem: SortProblem) -> Launcher:
    workspace = SortWorkspace()
    config = choose_sample_sort(problem)
    sorts: list[RadixSort | SampleSort]
    if config is None:
        sorts = [RadixSort(workspace, problem)]
    elif is_float(problem.dtype):
        sorts = [SampleSort(workspace, problem, config)]
    else:  # integers often have few varying bytes, which only the device can determine
        radix_sort = RadixSort(workspace, problem)
        sorts = [SampleSort(workspace, problem, config, radix_sort.buffers), radix_sort]

    def launch_sorts(x: Array, values: Array, indices: Array) -> None:
        memory = workspace.allocate()
        for sort in sorts:
            sort.launch_kernels(x, values, indices, memory.ptr)

    return launch_sorts
