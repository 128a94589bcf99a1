"""The stable sort of each segment."""

import dataclasses

import cupy
import numpy as np

from cuops.core.dtypes import int64
from cuops.core.integer_math import ceil_div
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.compiler import load_kernel
from cuops.cuda.memory import copy_contiguous
from cuops.cuda.params import FAST_DIVISOR_32, Struct, pack_fast_divisor
from cuops.cuda.sort.block_sort import BlockSort
from cuops.cuda.sort.layout import ROW_LAYOUT, SortProblem, get_row_layout
from cuops.cuda.sort.multipass import SortWorkspace
from cuops.cuda.sort.radix_sort import RadixSort
from cuops.cuda.tuning import sort as tuning
from cuops.ops.sort.segmented import SEGMENT_SORT, plan_sort_in_order

_FILE = "sort/segmented.cu"
_CLASSIFY_THREADS = 256
_MAX_GRID_HEIGHT = 65535
_COLUMN_PARAMS = Struct(
    _FILE,
    "ColumnParams",
    input=ROW_LAYOUT,
    row_count=np.int64,
    column_count=np.int64,
    group_size=np.int64,
    group_count=np.int64,
    row_divisor=FAST_DIVISOR_32,
)


@register_planner(SEGMENT_SORT, "cuda")
def plan_segment_sort(
    x: Layout, offsets: Layout, order: Layout | None, descending: bool, kept_row_count: int
) -> Plan:
    def plan_adjacent(items: Layout) -> Plan:
        return plan_adjacent_sort(items, offsets.size - 1, descending=descending)

    return plan_sort_in_order(x, order, kept_row_count, plan_adjacent)


def plan_adjacent_sort(
    x: Layout, segment_count: int, *, descending: bool = False, with_indices: bool = True
) -> Plan:
    """Short segments are sorted a tile at a time; the others are enqueued for the radix sort.

    The plan takes `x` and its offsets, and returns the values and either the indices or None. Their
    rows after the last offset are undefined.
    """
    shape, dtype, *_ = x
    if needs_copy := get_row_layout(x, 0) is None:
        x = Layout.from_shape(shape, dtype)
    row_count = shape[0]
    column_count = x.size // row_count
    sorter = BlockSort(dtype, tuning.MIN_TILE_THREADS)
    slots = sorter.slots
    items_per_block = slots - tuning.TARGET_SEGMENT_OVERLAP_SLOTS
    tile_count = ceil_div(row_count, items_per_block)
    problem = SortProblem.from_segments(x, segment_count, slots + 1, x.size, descending=descending)
    problem = dataclasses.replace(problem, with_indices=with_indices)
    workspace = SortWorkspace()
    # One head flag per row. A block reads the flags of two tiles.
    bitmap_offset = workspace.reserve_zeroed((tile_count * items_per_block + 2 * slots) // 8)
    radix_sort = RadixSort(workspace, problem)

    group_size = min(max(items_per_block // row_count, 1), column_count)
    group_count = ceil_div(column_count, group_size)
    columns = _COLUMN_PARAMS.pack(
        input=problem.input.pack(),
        row_count=row_count,
        column_count=column_count,
        group_size=group_size,
        group_count=group_count,
        row_divisor=(
            pack_fast_divisor(row_count) if group_size > 1 else FAST_DIVISOR_32.pack(reciprocal=0)
        ),
    )
    classify_segments = load_kernel(_FILE, "classify_segments")
    classify_grid = (
        ceil_div(segment_count + 1, _CLASSIFY_THREADS),
        min(column_count, _MAX_GRID_HEIGHT) if problem.count else group_size,
    )
    classify_constants = (segment_count, slots, columns, radix_sort.params)
    is_flat = column_count == 1 and with_indices
    sort_short_segments = sorter.plan_launch(
        _FILE,
        "sort_short_segments" if is_flat else "sort_short_columns",
        tile_count * group_count,
        x.strides[0] if is_flat else columns,
        items_per_block,
        int(descending),
    )

    def run_sort(x: Array, offsets: Array, _: None = None) -> tuple[Array, Array]:
        if needs_copy:
            x = copy_contiguous(x)
        results = cupy.ndarray(shape, dtype), cupy.ndarray(shape, int64) if with_indices else None
        memory = workspace.allocate()
        head_bitmap = memory.ptr + bitmap_offset
        arguments = (offsets, head_bitmap, memory.ptr, *classify_constants)
        classify_segments(classify_grid, (_CLASSIFY_THREADS,), arguments)
        sort_short_segments(x, *results, head_bitmap)
        if problem.count:
            radix_sort.launch_kernels(x, *results, memory.ptr)
        return results

    return run_sort
