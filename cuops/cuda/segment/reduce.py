"""Planners of the segmented reductions, and of the maps from segments back to their rows."""

import functools
from collections.abc import Sequence

import cupy
import numpy as np

from cuops.core.dtypes import (
    DType,
    get_real_dtype,
    get_unsigned_dtype,
    int64,
    is_complex,
    is_float,
    widen_dtype,
)
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.compiler import format_template, load_kernel
from cuops.cuda.segment.merge_path import FIXUP_THREADS, choose_index_dtype, plan_partitions
from cuops.cuda.segment.tiling import PARTITION_THREADS, Matrix, Problem
from cuops.ops.segment.primitives import (
    SEGMENT_ARG_REDUCE,
    SEGMENT_EXPAND,
    SEGMENT_EXTREMUM_GRAD,
    SEGMENT_REDUCE,
)
from cuops.ops.segment.prod_grad import SEGMENT_PROD_GRAD

REDUCE_FILE = "segment/reduce.cu"
_MAP_FILE = "segment/map.cu"
_BLOCK = (PARTITION_THREADS,)
_FIXUP_BLOCK = (FIXUP_THREADS,)
_EXTENDED_PRODUCT_BYTES = 24
_REDUCERS = {Reduction.SUM: "Sum", Reduction.PROD: "Product", Reduction.MEAN: "Mean"}


@register_planner(SEGMENT_REDUCE, "cuda")
def plan_segment_reduce(
    x: Layout, offsets: Layout, order: Layout | None, fill: Layout, reduction: Reduction
) -> Plan:
    reducer, state_bytes = choose_reducer(reduction, get_real_dtype(x.dtype))
    return plan_reduction(reducer, state_bytes, x, offsets, order, fill.dtype)


@register_planner(SEGMENT_ARG_REDUCE, "cuda")
def plan_segment_arg_reduce(
    x: Layout, offsets: Layout, order: Layout | None, fill: Layout, largest: bool
) -> Plan:
    index = get_unsigned_dtype(choose_index_dtype(x.shape[0]))
    reducer = format_template("ArgReduce", widen_dtype(x.dtype), largest, index)
    state_bytes = 2 * max(x.dtype.itemsize, index.itemsize)
    return plan_reduction(reducer, state_bytes, x, offsets, order, x.dtype, with_indices=True)


@register_planner(SEGMENT_EXPAND, "cuda")
def plan_segment_expand(
    values: Layout, offsets: Layout, order: Layout | None, row_count: int
) -> Plan:
    bits = get_unsigned_dtype(get_real_dtype(values.dtype))
    op = format_template("Expand", bits)
    return plan_map(op, bits.itemsize, row_count, offsets, order, [], [values])


@register_planner(SEGMENT_EXTREMUM_GRAD, "cuda")
def plan_segment_extremum_grad(
    x: Layout, offsets: Layout, order: Layout | None, extremum: Layout, grad: Layout
) -> Plan:
    count = get_unsigned_dtype(choose_index_dtype(x.shape[0]))
    op = format_template("ExtremumGrad", x.dtype, count)
    state_bytes = 2 * (widen_dtype(x.dtype).itemsize + count.itemsize)
    return plan_map(op, state_bytes, x.shape[0], offsets, order, [x], [extremum, grad])


@register_planner(SEGMENT_PROD_GRAD, "cuda")
def plan_segment_prod_grad(x: Layout, offsets: Layout, order: Layout | None, grad: Layout) -> Plan:
    op = format_template("ProdGrad", x.dtype)
    return plan_map(op, _EXTENDED_PRODUCT_BYTES, x.shape[0], offsets, order, [x], [grad])


def plan_reduction(
    reducer: str,
    state_bytes: int,
    x: Layout,
    offsets: Layout,
    order: Layout | None,
    dtype: DType,
    *,
    with_indices: bool = False,
) -> Plan:
    """A plan that takes `x`, `offsets`, `order` and the result of an empty segment."""
    op = format_template("ReduceOperator", get_real_dtype(x.dtype), reducer)
    inputs = [Matrix.from_layout(x)]
    problem = Problem(op, state_bytes, x.shape[0], offsets.size - 1, bool(order), inputs)
    return plan_problem(problem, x.shape[1:], dtype, with_indices=with_indices)


def plan_problem(
    problem: Problem, row_shape: tuple[int, ...], dtype: DType, *, with_indices: bool = False
) -> Plan:
    """`plan_reduction` for any operator."""
    shape = (problem.segment_count, *row_shape)
    policy, params, workspace, grid, fixup_grid = plan_partitions(problem)
    types = (policy, problem.op, get_real_dtype(dtype))
    reduce_segments = load_kernel(REDUCE_FILE, "reduce_segments", *types)
    has_carries = fixup_grid and problem.row_input_count
    fix_up = load_kernel(REDUCE_FILE, "fix_up_reduce", *types) if has_carries else None
    fill_repeats = 1 if is_complex(dtype) else 2

    def run(x: Array, offsets: Array, order: Array, fill: np.generic) -> tuple[Array, ...]:
        values = cupy.ndarray(shape, dtype)
        indices = cupy.ndarray(shape, int64) if with_indices else None
        memory = workspace.allocate() if fix_up else None
        address = memory.ptr if memory else None
        fill_columns = pack_fill(fill.tobytes(), fill_repeats)
        args = (params, offsets, order, address, x, values, indices, fill_columns)
        reduce_segments(grid, _BLOCK, args, 0)
        if fix_up:
            fix_up(fixup_grid, _FIXUP_BLOCK, args, 0)
        return (values, indices) if with_indices else (values,)

    return run


@functools.lru_cache  # a lookup is faster than the constructor
def pack_fill(fill: bytes, repeats: int = 2) -> np.void:
    """The kernels' `fill`: two real columns, so one complex value or a real one twice."""
    return np.void(fill * repeats)


def choose_reducer(reduction: Reduction, dtype: DType) -> tuple[str, int]:
    """The C++ reducer for items of a real dtype, and the size of its state."""
    item = widen_dtype(dtype)
    if reduction.is_extremum:
        return format_template("Extremum", item, reduction == Reduction.AMAX), max(item.itemsize, 4)
    state_bytes = item.itemsize if is_float(item) else int64.itemsize
    return format_template(_REDUCERS[reduction], item), state_bytes


def plan_map(
    op: str,
    state_bytes: int,
    row_count: int,
    offsets: Layout,
    order: Layout | None,
    row_inputs: Sequence[Layout],
    segment_inputs: Sequence[Layout] = (),
) -> Plan:
    """A plan that takes the first input, `offsets`, `order`, and then the other inputs."""
    first = (row_inputs or segment_inputs)[0]
    shape = (row_count, *first.shape[1:])
    inputs = [Matrix.from_layout(x) for x in (*row_inputs, *segment_inputs)]
    problem = Problem(
        op,
        state_bytes,
        row_count,
        offsets.size - 1,
        bool(order),
        inputs,
        len(row_inputs),
        is_map=True,
    )
    policy, params, workspace, grid, fixup_grid = plan_partitions(problem)
    map_interior = load_kernel(_MAP_FILE, "map_segments", policy, op, True)
    fix_up = map_boundaries = None
    if row_inputs and fixup_grid:
        fix_up = load_kernel(_MAP_FILE, "fix_up_map", policy, op)
    if row_inputs and (fixup_grid or order):
        map_boundaries = load_kernel(_MAP_FILE, "map_segments", policy, op, False)

    def run(
        input0: Array, offsets: Array, order: Array, input1: Array = None, input2: Array = None
    ) -> tuple[Array]:
        out = cupy.ndarray(shape, first.dtype)
        memory = workspace.allocate() if row_inputs else None
        address = memory.ptr if memory else None
        args = (params, offsets, order, address, out, input0, input1, input2)
        map_interior(grid, _BLOCK, args, 0)
        if fix_up:
            fix_up(fixup_grid, _FIXUP_BLOCK, (params, offsets, address), 0)
        if map_boundaries:
            map_boundaries(grid, _BLOCK, args, 0)
        return (out,)

    return run
