"""Planners of the reductions over edges: the host side of `segment/edges.cu`."""

import functools
import math
from typing import Any, NamedTuple

import cupy
import numpy as np

from cuops.core.dtypes import DType, widen_dtype
from cuops.core.integer_math import ceil_div, compute_log2, round_up_to_power_of_two
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.axes import (
    VECTOR_BYTES,
    Axis,
    choose_compiled_rank,
    get_indexer_struct,
    merge_axes,
    pack_indexer,
)
from cuops.cuda.compiler import format_template, load_kernel
from cuops.cuda.device_properties import WARP_SIZE, make_grid
from cuops.cuda.params import ArrayField, Struct, mirror_constant
from cuops.cuda.segment.merge_path import FIXUP_THREADS, plan_partitions
from cuops.cuda.segment.reduce import REDUCE_FILE, choose_reducer, pack_fill
from cuops.cuda.segment.statistics import STATISTICS_HEADER, choose_skipping_reducer
from cuops.cuda.segment.tiling import PARTITION_THREADS, Matrix, Problem
from cuops.cuda.tuning import segment as tuning
from cuops.ops.segment.edges import EDGE_CONTRACT, SEGMENT_GATHER_REDUCE, EdgeOperands, Factor
from cuops.ops.segment.operators import Statistic

_FILE = "segment/edges.cu"
_HEADER = "segment/edge_terms.cuh"
_DOT_THREADS = mirror_constant(_FILE, "EDGE_DOT_THREADS", 256)
_INPUT_COUNT = mirror_constant(_HEADER, "EDGE_INPUT_COUNT", 6)
# The leading `EdgeOperands` that the kernels take: the inputs, `sources` and `targets`.
_KERNEL_OPERAND_COUNT = _INPUT_COUNT + 2


class _Terms(NamedTuple):
    cpp_type: str  # an `EdgeTerms`
    params: np.void
    layout: Layout  # of the terms, if they were an array
    max_width: int  # the most columns that every input can load as a vector
    vector_input_count: int


@register_planner(SEGMENT_GATHER_REDUCE, "cuda")
def plan_segment_gather_reduce(
    x: Layout, weights: Layout | None, sources: Layout | None, offsets: Layout, *others: Any
) -> Plan:
    *_, fill, reduction, skipna = others
    operands = EdgeOperands(x, weights, sources=sources)
    terms = _plan_terms(operands, (sources or x).shape[0], False)
    if skipna:
        reducer = choose_skipping_reducer(terms.layout, Statistic(reduction), True)
    else:
        reducer = choose_reducer(reduction, x.dtype)
    reduce_terms = _plan_reduction(terms, *reducer, offsets, fill.dtype)

    def run(
        x: Array, weights: Array, sources: Array, offsets: Array, order: Array, *others: Any
    ) -> tuple[Array, ...]:
        return reduce_terms(offsets, order, others[-1], x, weights, *[None] * 4, sources, None)

    return run


@register_planner(EDGE_CONTRACT, "cuda")
def plan_edge_contract(*args: Any) -> Plan:
    *layouts, factor, weight_rank, skipna, dtype = args
    operands = EdgeOperands(*layouts)
    terms = _plan_terms(operands, operands.targets.size, skipna)
    if factor is Factor.WEIGHTS:
        return _plan_column_sums(terms, weight_rank, dtype)
    operand_index = EdgeOperands._fields.index(
        "source_offsets" if factor is Factor.X else "offsets"
    )
    reducer = choose_reducer(Reduction.SUM, dtype)
    reduce_terms = _plan_reduction(terms, *reducer, operands[operand_index], dtype)
    zero = dtype.type(0)
    return lambda *arrays: reduce_terms(
        arrays[operand_index], arrays[operand_index + 1], zero, *arrays[:_KERNEL_OPERAND_COUNT]
    )


def _plan_terms(operands: EdgeOperands, edge_count: int, skipna: bool) -> _Terms:
    inputs = operands[:_INPUT_COUNT]
    dtype, (_, *row_shape) = operands.get_row_operand().dtype, operands.get_row_operand().shape
    layout = Layout.from_shape((edge_count, *row_shape), widen_dtype(dtype))

    def get_strides(axis: int) -> tuple[int, ...]:
        return tuple(x.strides[axis] if x and axis < x.ndim else 0 for x in inputs)

    axes = [Axis(layout.shape[k], get_strides(k)) for k in range(layout.ndim - 1, 0, -1)]
    axes = merge_axes([Axis(1, (0,) * _INPUT_COUNT), *axes])
    inner = axes[0]
    matrices = [
        Matrix(
            dtype.itemsize,
            x.misalignment,
            x.strides[0],
            [Axis(axis.extent, (axis.strides[k],)) for axis in axes],
            math.prod(row_shape),
        )
        for k, x in enumerate(inputs)
        if x and inner.strides[k]
    ]
    width = math.gcd(VECTOR_BYTES // layout.dtype.itemsize, inner.extent)
    while width > 1 and not all(matrix.is_vectorizable(width) for matrix in matrices):
        width //= 2

    rank = choose_compiled_rank(axes)
    cpp_type = format_template(
        "EdgeTerms",
        dtype,
        operands.sources.dtype if operands.sources else "void",
        sum(1 << k for k, x in enumerate(inputs) if x),
        sum(1 << k for k, x in enumerate(inputs) if x and not inner.strides[k]),
        skipna,
        rank,
    )
    per_source = operands.x or operands.mask_x
    params = _get_params_struct(rank).pack(
        source_count=per_source.shape[0] if per_source else 0,
        row_strides=get_strides(0),
        columns=pack_indexer(axes, _INPUT_COUNT, rank),
    )
    return _Terms(cpp_type, params, layout, width, len(matrices))


def _plan_reduction(
    terms: _Terms, reducer: str, state_bytes: int, offsets: Layout, dtype: DType
) -> Plan:
    """A plan that takes offsets, order, the result of an empty segment and the kernel operands."""
    shape = (offsets.size - 1, *terms.layout.shape[1:])
    problem = Problem(
        format_template("ReduceOperator", terms.layout.dtype, reducer),
        state_bytes,
        terms.layout.shape[0],
        shape[0],
        True,
        [Matrix.from_layout(terms.layout)],
        row_input_count=2 if terms.vector_input_count > 1 else 1,  # so that no register spills
        header=STATISTICS_HEADER,
        max_width=terms.max_width,
    )
    policy, params, workspace, grid, fixup_grid = plan_partitions(problem)
    types = (policy, problem.op, dtype)
    reduce_edges = load_kernel(_FILE, "reduce_edges", *types, terms.cpp_type)
    fix_up = load_kernel(REDUCE_FILE, "fix_up_reduce", *types) if fixup_grid else None

    def run(offsets: Array, order: Array, fill: np.generic, *operands: Array) -> tuple[Array]:
        values = cupy.ndarray(shape, dtype)
        memory = workspace.allocate() if fix_up else None
        args = (params, offsets, order, memory.ptr if memory else None)
        packed_fill = pack_fill(fill.tobytes())
        edge_args = (*args, values, packed_fill, terms.params, *operands)
        reduce_edges(grid, (PARTITION_THREADS,), edge_args, 0)
        if fix_up:
            fix_up(fixup_grid, (FIXUP_THREADS,), (*args, None, values, None, packed_fill), 0)
        return (values,)

    return run


def _plan_column_sums(terms: _Terms, weight_rank: int, dtype: DType) -> Plan:
    shape = terms.layout.shape[:weight_rank]
    weight_count = math.prod(shape)
    columns_per_weight = math.prod(terms.layout.shape[weight_rank:])
    width = math.gcd(terms.max_width, columns_per_weight)
    vector_count = columns_per_weight // width
    lane_count = max(vector_count // tuning.EDGE_DOT_VECTORS_PER_LANE, min(vector_count, 2))
    group_size = min(round_up_to_power_of_two(lane_count), WARP_SIZE)
    grid = make_grid(ceil_div(weight_count * group_size, _DOT_THREADS))
    kernel = load_kernel(_FILE, "sum_edge_columns", terms.cpp_type, width)
    sizes = (weight_count, weight_count // shape[0], columns_per_weight, compute_log2(group_size))

    def run(*arrays: Array) -> tuple[Array]:
        out = cupy.ndarray(shape, dtype)
        args = (out, *sizes, terms.params, *arrays[:_KERNEL_OPERAND_COUNT])
        kernel(grid, (_DOT_THREADS,), args, 0)
        return (out,)

    return run


@functools.cache
def _get_params_struct(rank: int) -> Struct:
    return Struct(
        _HEADER,
        f"EdgeParams<{rank}>",
        source_count=np.int64,
        row_strides=ArrayField(np.int64, _INPUT_COUNT),
        columns=get_indexer_struct(_INPUT_COUNT, rank),
    )
