"""The elementwise minimum and maximum, and their gradient; see `elementwise/min_max.cu`."""

import functools

import cupy
import numpy as np

from cuops.core.integer_math import ceil_div
from cuops.core.primitive import register_planner
from cuops.core.spec import Array, Layout, Plan
from cuops.cuda.axes import (
    VECTOR_BYTES,
    Axis,
    broadcast_axes,
    choose_compiled_rank,
    choose_vector_width,
    count_elements,
    get_indexer_struct,
    merge_axes,
    pack_indexer,
    vectorize_axes,
)
from cuops.cuda.compiler import format_template, load_kernel
from cuops.cuda.device_properties import make_grid
from cuops.cuda.params import ArrayField, Struct, mirror_constant
from cuops.ops.elementwise.min_max import ELEMENTWISE_EXTREMUM, ELEMENTWISE_EXTREMUM_GRAD

_FILE = "elementwise/min_max.cu"
_MAX_OPERANDS = 3  # x, y and grad
_BLOCK_THREADS = mirror_constant(_FILE, "BLOCK_THREADS", 256)


@functools.cache
def _get_params_struct(rank: int) -> Struct:
    return Struct(
        _FILE,
        f"ElementwiseParams<{rank}>",
        vector_count=np.int64,
        remainder=np.int64,
        item_strides=ArrayField(np.int64, _MAX_OPERANDS),
        indexer=get_indexer_struct(_MAX_OPERANDS, rank),
    )


@register_planner(ELEMENTWISE_EXTREMUM, "cuda")
def plan_extremum(x: Layout, y: Layout, largest: bool) -> Plan:
    return _plan_map(format_template("ExtremumOp", largest), x, y)


@register_planner(ELEMENTWISE_EXTREMUM_GRAD, "cuda")
def plan_extremum_grad(x: Layout, y: Layout, grad: Layout, largest: bool) -> Plan:
    return _plan_map(format_template("ExtremumGradOp", largest), x, y, grad)


def _plan_map(op: str, *operands: Layout) -> Plan:
    """Apply the C++ operator type `op` to broadcast operands of one dtype."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    dtype = operands[0].dtype
    null_operands = (None,) * (_MAX_OPERANDS - len(operands))
    # Innermost first, and in the order of the contiguous result.
    axes = merge_axes(reversed(broadcast_axes(shape or (1,), *operands, *null_operands)))
    width = _choose_operand_width(operands, *axes)
    rank = choose_compiled_rank(axes)
    batch_size = 2 if width * dtype.itemsize == VECTOR_BYTES else 4  # vectors per thread
    vector_count, remainder = divmod(count_elements(axes), width)
    grid = make_grid(ceil_div(vector_count, batch_size * _BLOCK_THREADS))
    block = (_BLOCK_THREADS,)
    kernel = load_kernel(_FILE, "map_elementwise", dtype, op, width, batch_size, rank)
    params = _get_params_struct(rank).pack(
        vector_count=vector_count,
        remainder=remainder,
        item_strides=axes[0].strides,
        indexer=pack_indexer(vectorize_axes(axes, width), _MAX_OPERANDS, rank),
    )

    def run_plan(*arrays: Array) -> tuple[Array]:
        result = cupy.ndarray(shape, dtype)
        kernel(grid, block, (*arrays, *null_operands, result, params))
        return (result,)

    return run_plan


def _choose_operand_width(operands: tuple[Layout, ...], inner: Axis, *outer: Axis) -> int:
    """A full vector if each operand is aligned or broadcast along `inner`, and otherwise 1."""
    width = VECTOR_BYTES // operands[0].dtype.itemsize
    if set(inner.strides) - {0, 1} or (not outer and inner.extent < 2 * width):
        return 1
    # The kernel handles a remainder only if there is one axis; otherwise `width` must divide
    # the inner extent.
    multiples = [inner.extent] if outer else []
    for k, x in enumerate(operands):
        if inner.strides[k]:
            multiples += [x.misalignment // x.dtype.itemsize, *(axis.strides[k] for axis in outer)]
    return width if choose_vector_width(width, *multiples) == width else 1
