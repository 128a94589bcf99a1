"""Planners of the segmented scans."""

import cupy

from cuops.core.dtypes import DType, get_real_dtype, int64
from cuops.core.integer_math import ceil_div
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.axes import VECTOR_BYTES
from cuops.cuda.compiler import format_template, load_kernel
from cuops.cuda.device_properties import make_grid
from cuops.cuda.segment.merge_path import FIXUP_THREADS, plan_partitions
from cuops.cuda.segment.reduce import choose_reducer
from cuops.cuda.segment.tiling import PARTITION_THREADS, Matrix, Problem
from cuops.ops.segment.scan import SEGMENT_RECURRENCE, SEGMENT_SCAN, get_scan_dtype

_FILE = "segment/scan.cu"
_BLOCK = (PARTITION_THREADS,)
_FIXUP_BLOCK = (FIXUP_THREADS,)


@register_planner(SEGMENT_SCAN, "cuda")
def plan_segment_scan(
    x: Layout,
    offsets: Layout,
    order: Layout | None,
    reduction: Reduction,
    exclusive: bool,
    skipna: bool,
    reverse: bool,
) -> Plan:
    dtype = get_scan_dtype(reduction, x.dtype)
    item = get_real_dtype(x.dtype)
    reducer, state_bytes = choose_reducer(reduction, item)
    op = format_template("ScanOperator", item, reducer, get_real_dtype(dtype), skipna)
    return _plan_scan(op, state_bytes, [x], offsets, order, dtype, exclusive, reverse)


@register_planner(SEGMENT_RECURRENCE, "cuda")
def plan_segment_recurrence(
    terms: Layout, offsets: Layout, order: Layout | None, factors: Layout, reverse: bool
) -> Plan:
    op = format_template("Recurrence", terms.dtype)
    state_bytes = 2 * terms.dtype.itemsize
    return _plan_scan(op, state_bytes, [terms, factors], offsets, order, terms.dtype, True, reverse)


def _plan_scan(
    op: str,
    state_bytes: int,
    inputs: list[Layout],
    offsets: Layout,
    order: Layout | None,
    dtype: DType,
    exclusive: bool,
    reverse: bool,
) -> Plan:
    """A plan that takes the first input, `offsets`, `order`, and then the second input, if any."""
    shape = inputs[0].shape
    segment_count = offsets.size - 1
    is_mirrored = reverse and not order
    matrices = [Matrix.from_layout(_mirror_rows(x) if is_mirrored else x) for x in inputs]
    problem = Problem(
        op,
        state_bytes,
        shape[0],
        segment_count,
        bool(order),
        matrices,
        len(inputs),
        is_map=True,
        header="segment/scan_operators.cuh",
    )
    policy, params, workspace, grid, fixup_grid = plan_partitions(problem)
    scan_segments = load_kernel(_FILE, "scan_segments", policy, op, is_mirrored)
    if fixup_grid:
        reduce_tails = load_kernel(_FILE, "reduce_tails", policy, op, is_mirrored)
        scan_carries = load_kernel(_FILE, "scan_carries", policy, op)
    if reverse:
        mirror_segments = load_kernel(_FILE, "mirror_segments")
        order_length = order.size if order else 0
        mirror_grid = make_grid(ceil_div(max(offsets.size, order_length), FIXUP_THREADS))
        offsets_offset = workspace.reserve(offsets.size * int64.itemsize)
        order_offset = workspace.reserve(order_length * int64.itemsize)
    exclusive_flag = int(exclusive)

    def run(input0: Array, offsets: Array, order: Array, input1: Array = None) -> tuple[Array]:
        out = cupy.ndarray(shape, dtype)
        memory = workspace.allocate()
        if reverse:
            mirrored = (memory.ptr + offsets_offset, memory.ptr + order_offset)
            mirror_args = (segment_count, order_length, offsets, order, *mirrored)
            mirror_segments(mirror_grid, _FIXUP_BLOCK, mirror_args, 0)
            offsets, order = mirrored
        args = (params, offsets, order, memory.ptr, input0, input1)
        if fixup_grid:
            reduce_tails(grid, _BLOCK, args, 0)
            scan_carries(fixup_grid, _FIXUP_BLOCK, (params, offsets, memory.ptr), 0)
        scan_segments(grid, _BLOCK, (*args, out, exclusive_flag), 0)
        return (out,)

    return run


def _mirror_rows(x: Layout) -> Layout:
    """The layout of `x[::-1]`."""
    last_row_offset = (x.shape[0] - 1) * x.strides[0] * x.dtype.itemsize
    return x._replace(
        strides=(-x.strides[0], *x.strides[1:]),
        misalignment=(x.misalignment + last_row_offset) % VECTOR_BYTES,
    )
