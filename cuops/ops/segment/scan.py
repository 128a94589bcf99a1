"""Running reductions within segments. `reduce` describes the `offsets` and `order` operands."""

from typing import Any

import numpy as np

from cuops.core.dispatch import apply
from cuops.core.dtypes import DType, get_dtype, get_sum_dtype, is_complex, is_inexact, widen_dtype
from cuops.core.planning import plan_fill
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Plan, Spec
from cuops.core.types import ArrayT
from cuops.ops.arguments import require_real
from cuops.ops.cast import astype, infer_same
from cuops.ops.elementwise.arithmetic import add, compare, divide, multiply, where
from cuops.ops.elementwise.min_max import ELEMENTWISE_EXTREMUM_GRAD, maximum
from cuops.ops.fill import broadcast_scalar
from cuops.ops.segment.descriptor import (
    SegmentsLike,
    get_segment_layout,
    validate_segmented_operand,
)
from cuops.ops.segment.primitives import (
    broadcast_per_row,
    expand_segments,
    plan_zeros_without_segments,
)
from cuops.ops.shape import move_axis

_REDUCTIONS = {
    "sum": Reduction.SUM,
    "prod": Reduction.PROD,
    "min": Reduction.AMIN,
    "max": Reduction.AMAX,
    "amin": Reduction.AMIN,
    "amax": Reduction.AMAX,
}


def segment_scan(
    x: ArrayT,
    segments: SegmentsLike,
    reduce: str = "sum",
    *,
    exclusive: bool = False,
    axis: int = 0,
    skipna: bool = False,
) -> ArrayT:
    """The running sum, product, minimum or maximum within each segment.

    Rows that tie for a running minimum or maximum share its gradient equally.

    Args:
        x: A real array with one row for each row of `segments`; it may be complex for a sum.
        segments: A `Segments`, or its offsets.
        reduce: "sum", "prod", "amin" (or "min") or "amax" (or "max").
        exclusive: Whether each result leaves out its own row, so that a segment starts with the
            identity.
        axis: The axis of the rows.
        skipna: Whether a NaN counts as the identity, and gets no gradient. Otherwise it propagates
            to the end of its segment.

    Returns:
        An array with the shape of `x`. A sum or product has the dtype that `sum` would give. A
        dropped row is the identity.

    Raises:
        ValueError: `segments` does not describe the rows of `x`, `axis` is out of range, or
            `reduce` is unknown.

    Example:
        >>> cuops.segment_scan(np.array([1, 2, 3, 4, 5]), [0, 3, 5])
        array([1, 3, 6, 4, 9])
    """
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    x, segments = validate_segmented_operand(x, segments, axis)
    if skipna and is_complex(get_dtype(x)):  # the kernels scan the two parts separately
        x, skipna = where(_is_nan(x), 0, x), False
    skipna = bool(skipna) and is_inexact(get_dtype(x))
    params = (_REDUCTIONS[reduce], bool(exclusive), skipna, False)
    (result,) = apply(SEGMENT_SCAN, (x, *get_segment_layout(segments, x)), params)
    return move_axis(result, 0, axis)


def scan_exclusive(
    x: Array, offsets: Array, order: Array, reduce: Reduction, reverse: bool, skipna: bool = False
) -> Array:
    return apply(SEGMENT_SCAN, (x, offsets, order), (reduce, True, skipna, reverse))[0]


def solve_recurrence(
    terms: Array, offsets: Array, order: Array, factors: Array, reverse: bool
) -> Array:
    return apply(SEGMENT_RECURRENCE, (terms, offsets, order, factors), (reverse,))[0]


def zero_dropped_rows(x: Array, offsets: Array, order: Array) -> Array:
    if order is None:
        return x
    flags = broadcast_scalar(np.True_, (offsets.shape[0] - 1,), x)
    is_kept = expand_segments(flags, offsets, order, x.shape[0])
    return where(broadcast_per_row(is_kept, x.shape), x, 0)


def get_scan_dtype(reduce: Reduction, dtype: DType) -> DType:
    return dtype if reduce.is_extremum else get_sum_dtype(dtype)


def _is_nan(x: Array) -> Array:
    return compare("not_equal", x, x)


def _infer_scan(x: Spec, offsets: Spec, order: Any, reduce: Reduction, *_: bool) -> tuple[Spec]:
    if reduce is not Reduction.SUM:
        require_real(x, f"a running {reduce}")
    return (Spec(x.shape, get_scan_dtype(reduce, x.dtype)),)


def _plan_empty_scan(
    x: Spec, offsets: Spec, order: Any, reduce: Reduction, *_: bool
) -> Plan | None:
    identity = reduce.get_identity(get_scan_dtype(reduce, x.dtype))
    return plan_fill(x.shape, identity) if offsets.shape[0] == 1 else None


def _scan_vjp(
    context: BackwardContext, reduce: Reduction, exclusive: bool, skipna: bool, reverse: bool
) -> tuple[Array]:
    (grad,), (x, offsets, order) = context.grads, context.operands
    if reduce is Reduction.SUM:
        params = (reduce, exclusive, False, not reverse)
        (x_grad,) = apply(SEGMENT_SCAN, (grad, offsets, order), params)
    else:
        dtype = widen_dtype(get_dtype(x))
        items = astype(x, dtype)
        if skipna and reduce is Reduction.PROD:
            items = where(_is_nan(x), 1, items)
        arguments = (items, offsets, order, astype(grad, dtype), exclusive, reverse)
        if reduce is Reduction.PROD:
            x_grad = _compute_product_grad(*arguments)
        else:
            x_grad = _compute_extremum_grad(*arguments, reduce, skipna)
        if not exclusive:
            x_grad = zero_dropped_rows(x_grad, offsets, order)
        x_grad = astype(x_grad, get_dtype(x))
    return (where(_is_nan(x), 0, x_grad) if skipna else x_grad,)


def _compute_product_grad(
    x: Array, offsets: Array, order: Array, grad: Array, exclusive: bool, reverse: bool
) -> Array:
    """The product of the earlier rows, times the later results' grads and their other factors.

    Nothing is divided, so it is right at zeros.
    """
    terms = grad if exclusive else multiply(grad, x)
    later = solve_recurrence(terms, offsets, order, x, not reverse)
    earlier = scan_exclusive(x, offsets, order, Reduction.PROD, reverse)
    return multiply(earlier, later if exclusive else add(later, grad))


def _compute_extremum_grad(
    x: Array,
    offsets: Array,
    order: Array,
    grad: Array,
    exclusive: bool,
    reverse: bool,
    reduce: Reduction,
    skipna: bool,
) -> Array:
    """Shares each result's grad among its tied rows.

    A run is a sequence of rows with one running extremum. A zero factor at the first row of each
    run confines both the tie counts and the sums of grads to it.
    """
    previous = scan_exclusive(x, offsets, order, reduce, reverse, skipna)
    # 1 where the row beats the previous extremum, 0.5 where it ties, and 0 where it loses. Unlike a
    # comparison, this keeps subnormals apart.
    params = (reduce is Reduction.AMAX,)
    one = broadcast_scalar(get_dtype(x).type(1), x.shape, x)
    (outcome,) = apply(ELEMENTWISE_EXTREMUM_GRAD, (x, previous, one), params)
    if skipna:
        outcome = where(_is_nan(x), 0, outcome)
    is_tied, continues_run = compare("greater", outcome, 0), compare("less", outcome, 1)
    ties, factors = astype(is_tied, get_dtype(x)), astype(continues_run, get_dtype(x))
    tie_counts = solve_recurrence(ties, offsets, order, factors, reverse)
    if not exclusive:
        tie_counts = add(multiply(tie_counts, factors), ties)
    tie_grads = divide(grad, maximum(tie_counts, 1))
    terms = tie_grads if exclusive else where(continues_run, tie_grads, 0)
    later = solve_recurrence(terms, offsets, order, factors, not reverse)
    return where(is_tied, later if exclusive else add(later, tie_grads), 0)


def _recurrence_vjp(context: BackwardContext, reverse: bool) -> tuple[Array, ...]:
    (grad,), (_, offsets, order, factors) = context.grads, context.operands
    terms_grad = solve_recurrence(grad, offsets, order, factors, not reverse)
    factors_grad = multiply(context.results[0], terms_grad) if context.needs_grad[3] else None
    return terms_grad, None, None, factors_grad


# Operands: x, offsets, order. Params: the reduction, exclusive, skipna (for real floats only), and
# reverse, which scans each segment from its last row. A dropped row gets the identity.
SEGMENT_SCAN = Primitive(
    "segment_scan",
    _infer_scan,
    vjp=_scan_vjp,
    saved_operands=(0, 1, 2),
    is_linear=lambda reduce, exclusive, skipna, reverse: reduce is Reduction.SUM and not skipna,
    index_operands=(1, 2),
    empty_planner=_plan_empty_scan,
)
# Operands: terms, offsets, order, factors; both float32 or both float64. Param: reverse. The result
# is 0 at a segment's first row, and then `result[r + 1] = factors[r] * result[r] + terms[r]`, where
# a product with zero is zero. Its transpose is the same recurrence in reverse.
SEGMENT_RECURRENCE = Primitive(
    "segment_recurrence",
    infer_same,
    vjp=_recurrence_vjp,
    saved_operands=(1, 2, 3),
    saved_results=(0,),
    index_operands=(1, 2),
    empty_planner=lambda terms, offsets, *_: plan_zeros_without_segments(terms, offsets),
)
