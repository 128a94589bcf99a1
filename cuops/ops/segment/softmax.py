"""Softmax, log-softmax and logsumexp within segments.

`reduce` describes the `offsets` and `order` operands.
"""

import math
from typing import Any

from cuops.core.dispatch import apply
from cuops.core.planning import plan_fill
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Plan, Spec
from cuops.core.types import ArrayT
from cuops.ops.arguments import require_real
from cuops.ops.cast import infer_same
from cuops.ops.elementwise.arithmetic import (
    apply_bitwise,
    as_inexact,
    compare,
    exp,
    multiply,
    negative,
    subtract,
    where,
)
from cuops.ops.segment.descriptor import (
    SegmentsLike,
    get_segment_layout,
    validate_segmented_operand,
)
from cuops.ops.segment.primitives import (
    expand_segments,
    get_segment_shape,
    plan_zeros_without_segments,
    sum_segments,
)
from cuops.ops.segment.scan import zero_dropped_rows
from cuops.ops.shape import move_axis


def segment_softmax(x: ArrayT, segments: SegmentsLike, *, axis: int = 0) -> ArrayT:
    """The softmax of each column within each segment.

    A zero incoming gradient gives a zero outgoing one, also for a segment of only -inf.

    Args:
        x: A real array with one row for each row of `segments`.
        segments: A `Segments`, or its offsets.
        axis: The axis of the rows.

    Returns:
        A float array with the shape of `x`. A dropped row is 0. A segment that holds NaN or +inf,
        or only -inf, is NaN throughout.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, or `axis` is out of range.

    Example:
        >>> cuops.segment_softmax(np.array([1.0, 1.0, 9.0]), [0, 2, 3])
        array([0.5, 0.5, 1. ])
    """
    x, segments = validate_segmented_operand(x, segments, axis)
    (result,) = apply(SEGMENT_SOFTMAX, (as_inexact(x), *get_segment_layout(segments, x), None))
    return move_axis(result, 0, axis)


def segment_log_softmax(x: ArrayT, segments: SegmentsLike, *, axis: int = 0) -> ArrayT:
    """The logarithm of the softmax of each column within each segment, without underflow.

    A zero incoming gradient gives a zero outgoing one, also for a segment of only -inf.

    Args:
        x: A real array with one row for each row of `segments`.
        segments: A `Segments`, or its offsets.
        axis: The axis of the rows.

    Returns:
        A float array with the shape of `x`. A dropped row is 0. A segment that holds NaN or +inf,
        or only -inf, is NaN throughout.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, or `axis` is out of range.

    Example:
        >>> cuops.segment_log_softmax(np.array([0.0, 1000.0, 9.0]), [0, 2, 3])
        array([-1000.,     0.,     0.])
    """
    x, segments = validate_segmented_operand(x, segments, axis)
    (result,) = apply(SEGMENT_LOG_SOFTMAX, (as_inexact(x), *get_segment_layout(segments, x)))
    return move_axis(result, 0, axis)


def segment_logsumexp(x: ArrayT, segments: SegmentsLike, *, axis: int = 0) -> ArrayT:
    """`log(sum(exp(x)))` of each segment, without overflow.

    A zero incoming gradient gives a zero outgoing one, also for a segment of only -inf.

    Args:
        x: A real array with one row for each row of `segments`.
        segments: A `Segments`, or its offsets.
        axis: The axis of the rows.

    Returns:
        A float array with one row per segment; -inf for an empty segment.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, or `axis` is out of range.

    Example:
        >>> cuops.segment_logsumexp(np.array([1000.0]), [0, 1, 1])
        array([1000.,  -inf])
    """
    x, segments = validate_segmented_operand(x, segments, axis)
    (result,) = apply(SEGMENT_LOGSUMEXP, (as_inexact(x), *get_segment_layout(segments, x)))
    return move_axis(result, 0, axis)


def _infer_softmax(x: Spec, *_: Any) -> tuple[Spec]:
    require_real(x, "segment_softmax")
    return (x,)


def _infer_log_softmax(x: Spec, *_: Any) -> tuple[Spec]:
    require_real(x, "segment_log_softmax")
    return (x,)


def _infer_logsumexp(x: Spec, offsets: Spec, order: Any) -> tuple[Spec]:
    require_real(x, "segment_logsumexp")
    return (Spec(get_segment_shape(x, offsets), x.dtype),)


def _plan_empty_logsumexp(x: Spec, offsets: Spec, order: Any) -> Plan | None:
    return None if x.shape[0] else plan_fill(get_segment_shape(x, offsets), x.dtype.type(-math.inf))


def _multiply_no_nan(grad: Array, weights: Array) -> Array:
    """`grad * weights`, but 0 where `grad` is 0 and `weights` is NaN."""
    is_nan = compare("not_equal", weights, weights)
    is_masked = apply_bitwise("bitwise_and", compare("equal", grad, 0), is_nan)
    return multiply(grad, where(is_masked, 0, weights))


def _softmax_vjp(context: BackwardContext) -> tuple[Array, ...]:
    (grad,), (_, offsets, order, scale) = context.grads, context.operands
    if scale is None:
        return apply(SEGMENT_SOFTMAX_GRAD, (context.results[0], offsets, order, grad))
    (weights,) = apply(SEGMENT_SOFTMAX, (*context.operands[:3], None))
    scaled = multiply(grad, expand_segments(scale, offsets, order, grad.shape[0]))
    (x_grad,) = apply(SEGMENT_SOFTMAX_GRAD, (weights, offsets, order, scaled))
    return x_grad, None, None, sum_segments(_multiply_no_nan(grad, weights), offsets, order)


def _softmax_grad_vjp(context: BackwardContext) -> tuple[Array, ...]:
    (outer,), (y, offsets, order, grad) = context.grads, context.operands

    def compute_expectation(x: Array) -> Array:
        sums = sum_segments(_multiply_no_nan(x, y), offsets, order)
        return expand_segments(sums, offsets, order, y.shape[0])

    y_grad = subtract(
        _multiply_no_nan(outer, subtract(grad, compute_expectation(grad))),
        _multiply_no_nan(grad, compute_expectation(outer)),
    )
    return y_grad, None, None, apply(SEGMENT_SOFTMAX_GRAD, (y, offsets, order, outer))[0]


def _log_softmax_vjp(context: BackwardContext) -> tuple[Array, ...]:
    (grad,), (_, offsets, order) = context.grads, context.operands
    return apply(SEGMENT_LOG_SOFTMAX_GRAD, (context.results[0], offsets, order, grad))


def _log_softmax_grad_vjp(context: BackwardContext) -> tuple[Array, ...]:
    (outer,), (y, offsets, order, grad) = context.grads, context.operands

    def expand_sums(x: Array) -> Array:
        return expand_segments(sum_segments(x, offsets, order), offsets, order, y.shape[0])

    weighted = _multiply_no_nan(outer, exp(y))
    y_grad = negative(_multiply_no_nan(expand_sums(grad), weighted))
    grad_grad = subtract(zero_dropped_rows(outer, offsets, order), expand_sums(weighted))
    return y_grad, None, None, grad_grad


# Operands: float x, offsets, order, and None or one row per segment to multiply the softmax by.
SEGMENT_SOFTMAX = Primitive(
    "segment_softmax",
    _infer_softmax,
    vjp=_softmax_vjp,
    saved_operands=(0, 1, 2, 3),
    saved_results=(0,),
    index_operands=(1, 2),
    empty_planner=lambda x, offsets, *_: plan_zeros_without_segments(x, offsets),
)
# Operands: the softmax y, offsets, order, grad. The result is y * (grad - segment sum of y * grad).
SEGMENT_SOFTMAX_GRAD = Primitive(
    "segment_softmax_grad",
    infer_same,
    vjp=_softmax_grad_vjp,
    saved_operands=(0, 1, 2, 3),
    index_operands=(1, 2),
    empty_planner=lambda y, offsets, *_: plan_zeros_without_segments(y, offsets),
)
SEGMENT_LOG_SOFTMAX = Primitive(
    "segment_log_softmax",
    _infer_log_softmax,
    vjp=_log_softmax_vjp,
    saved_operands=(1, 2),
    saved_results=(0,),
    index_operands=(1, 2),
    empty_planner=lambda x, offsets, *_: plan_zeros_without_segments(x, offsets),
)
# Operands: the log-softmax y, offsets, order, grad. The result is grad - exp(y) * segment sum of
# grad.
SEGMENT_LOG_SOFTMAX_GRAD = Primitive(
    "segment_log_softmax_grad",
    infer_same,
    vjp=_log_softmax_grad_vjp,
    saved_operands=(0, 1, 2, 3),
    index_operands=(1, 2),
    empty_planner=lambda y, offsets, *_: plan_zeros_without_segments(y, offsets),
)
SEGMENT_LOGSUMEXP = Primitive(
    "segment_logsumexp",
    _infer_logsumexp,
    vjp=lambda context: apply(SEGMENT_SOFTMAX, (*context.operands, context.grads[0])),
    saved_operands=(0, 1, 2),
    index_operands=(1, 2),
    empty_planner=_plan_empty_logsumexp,
)
