"""Quantiles within segments. `segment.reduce` describes the `offsets` and `order` operands."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuops.core.dispatch import apply, get_concrete_array, is_operand, requires_grad
from cuops.core.dtypes import get_dtype, get_mean_dtype, int64
from cuops.core.planning import plan_fill
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Plan, Spec
from cuops.core.types import ArrayT
from cuops.ops.arguments import as_axis, require_real
from cuops.ops.elementwise.arithmetic import multiply
from cuops.ops.fill import broadcast_scalar
from cuops.ops.scatter import scatter_reduce
from cuops.ops.segment.descriptor import (
    SegmentsLike,
    get_segment_layout,
    validate_segmented_operand,
)
from cuops.ops.shape import move_axis, reshape, transpose

type Quantiles = tuple[float, ...]
_REAL_NUMBERS = (int, float, np.integer, np.floating)


def segment_quantile(
    x: ArrayT,
    segments: SegmentsLike,
    q: float | Sequence[float] | Any,
    *,
    axis: int = 0,
    skipna: bool = False,
) -> ArrayT:
    """The exact quantiles of each column within each segment, with linear interpolation.

    The gradient goes to the one or two rows of the stable sort that are interpolated.

    Args:
        x: A real array with one row for each row of `segments`.
        segments: A `Segments`, or its offsets.
        q: A number from 0 to 1, or a sequence of them, which adds a leading axis.
        axis: The axis of the rows.
        skipna: Whether NaN elements are left out. Otherwise one makes the result NaN.

    Returns:
        An array with one row per segment, and the dtype that `mean` would give. An empty segment
        gives NaN.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, or `q` or `axis` is out of range.
        TypeError: `q` is not real, or requires a gradient.

    Example:
        >>> cuops.segment_quantile(np.array([5, 1, 9]), [0, 2, 3], [0.25, 1]).tolist()
        [[2.0, 9.0], [5.0, 9.0]]
    """
    x, segments = validate_segmented_operand(x, segments, axis)
    quantiles, is_sequence = _parse_quantiles(q)
    operands = (x, *get_segment_layout(segments, x))
    result: Array = apply(SEGMENT_QUANTILE, operands, (quantiles, bool(skipna)))[0]
    if not is_sequence:
        return move_axis(reshape(result, (result.shape[0], *result.shape[2:])), 0, axis)
    axis = as_axis(axis, x.ndim)
    return transpose(result, (*range(1, axis + 2), 0, *range(axis + 2, result.ndim)))


def segment_median(
    x: ArrayT, segments: SegmentsLike, *, axis: int = 0, skipna: bool = False
) -> ArrayT:
    """The median of each column within each segment: `segment_quantile` with `q=0.5`.

    Args:
        x: A real array with one row for each row of `segments`.
        segments: A `Segments`, or its offsets.
        axis: The axis of the rows.
        skipna: Whether NaN elements are left out. Otherwise one makes the result NaN.

    Returns:
        An array with one row per segment, and the dtype that `mean` would give. An empty segment
        gives NaN.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, or `axis` is out of range.

    Example:
        >>> cuops.segment_median(np.array([5, 1, 9]), [0, 2, 2, 3])
        array([ 3., nan,  9.])
    """
    return segment_quantile(x, segments, 0.5, axis=axis, skipna=skipna)


def _parse_quantiles(q: Any) -> tuple[Quantiles, bool]:
    """The values of `q`, and whether it is a sequence."""
    if is_operand(q):
        if requires_grad(q):
            raise TypeError("segment_quantile has no gradient for q, but q requires one")
        q = get_concrete_array(q, "q").tolist()
    is_sequence = isinstance(q, list | tuple | range)
    values = q if is_sequence else (q,)
    for value in values:
        if isinstance(value, bool) or not isinstance(value, _REAL_NUMBERS):
            raise TypeError(f"q must be a real number or a 1-D sequence of them, but has {value!r}")
        if not 0 <= value <= 1:
            raise ValueError(f"q must be from 0 to 1, but has {value}")
    return tuple([float(value) for value in values]), is_sequence


def _infer_quantile(x: Spec, offsets: Spec, order: Any, q: Quantiles, skipna: bool) -> tuple[Spec]:
    require_real(x, "segment_quantile")
    return (Spec((offsets.shape[0] - 1, len(q), *x.shape[1:]), get_mean_dtype(x.dtype)),)


def _infer_terms(x: Spec, offsets: Spec, order: Any, q: Quantiles, _: bool) -> tuple[Spec, Spec]:
    shape = (offsets.shape[0] - 1, len(q), 2, *x.shape[1:])
    return Spec(shape, int64), Spec(shape, get_mean_dtype(x.dtype))


def _plan_empty_quantile(x: Spec, *arguments: Any) -> Plan | None:
    (result,) = _infer_quantile(x, *arguments)
    return None if x.shape[0] else plan_fill(result.shape, result.dtype.type(math.nan))


def _plan_empty_terms(x: Spec, *arguments: Any) -> Plan | None:
    _, weights = _infer_terms(x, *arguments)
    return None if x.shape[0] else plan_fill(weights.shape, np.int64(0), weights.dtype.type(0))


def _quantile_vjp(context: BackwardContext, q: Quantiles, skipna: bool) -> tuple[Array]:
    (grad,), (x, offsets, order) = context.grads, context.operands
    rows, weights = apply(SEGMENT_QUANTILE_TERMS, (x, offsets, order), (q, skipna))
    terms = multiply(reshape(grad, (*grad.shape[:2], 1, *grad.shape[2:])), weights)
    shape = (grad.shape[0] * (2 * len(q)), *grad.shape[2:])
    rows, terms = reshape(rows, shape), reshape(terms, shape)
    zeros = broadcast_scalar(get_dtype(grad).type(0), x.shape, grad)
    # Only several quantiles can share a row.
    return (scatter_reduce(zeros, 0, rows, terms, "sum", mode="drop", deterministic=len(q) > 1),)


# Operands: x, offsets and order. The result has `(num_segments, len(q))` in place of the rows.
SEGMENT_QUANTILE: Primitive = Primitive(
    "segment_quantile",
    _infer_quantile,
    vjp=_quantile_vjp,
    saved_operands=(0, 1, 2),
    index_operands=(1, 2),
    empty_planner=_plan_empty_quantile,
)
# The rows and weights of the two terms of each quantile, along axis 2. An absent term has the row
# `len(x)`. They are piecewise constant in x, so they have no gradient.
SEGMENT_QUANTILE_TERMS = Primitive(
    "segment_quantile_terms", _infer_terms, index_operands=(1, 2), empty_planner=_plan_empty_terms
)
