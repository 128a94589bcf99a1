"""Counts, variances, first and last values, and the reductions that skip NaN.

`primitives` describes the `offsets` and `order` operands.
"""

import functools
import math
from typing import Any

import numpy as np

from cuops.core.dispatch import apply
from cuops.core.dtypes import get_dtype, is_complex, widen_dtype
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array
from cuops.ops.cast import astype
from cuops.ops.elementwise.arithmetic import (
    apply_bitwise,
    compare,
    divide,
    divide_by_count,
    multiply,
    subtract,
    where,
)
from cuops.ops.gather import scatter_unique
from cuops.ops.segment.operators import Statistic
from cuops.ops.segment.primitives import (
    SEGMENT_EXTREMUM_GRAD,
    SEGMENT_REDUCE,
    compute_arg_reduce_grad,
    expand_segments,
    infer_arg_reduce,
    infer_reduce,
    plan_empty_reduce,
    sum_segments,
)


def compute_statistic(
    x: Array,
    offsets: Array,
    order: Array,
    fill: np.generic,
    statistic: Statistic,
    skipna: bool,
    correction: float = 0,
) -> Array:
    """One row per segment, of the dtype of `fill`. Only inexact values take `skipna`."""
    if is_complex(get_dtype(x)):
        return _compute_complex_statistic(x, offsets, order, fill, statistic, skipna)
    if statistic.reduction and not skipna:
        return apply(SEGMENT_REDUCE, (x, offsets, order, fill), (statistic.reduction,))[0]
    params = (statistic, skipna, float(correction))
    return apply(SEGMENT_STATISTIC, (x, offsets, order, fill), params)[0]


def divide_by_nonzero_count(x: Array, counts: Array) -> Array:
    """`x / counts`, or `x` where the count is 0."""
    return divide_by_count(x, where(compare("equal", counts, 0), 1, counts))


def _compute_complex_statistic(
    x: Array, offsets: Array, order: Array, fill: Any, statistic: Statistic, skipna: bool
) -> Array:
    """The kernels take the two parts as separate columns, but a NaN in either skips both."""
    is_valid = compare("equal", x, x)
    if not skipna:
        return compute_statistic(is_valid, offsets, order, fill, Statistic.COUNT, False)
    result = counts = compute_statistic(is_valid, offsets, order, np.int64(0), Statistic.SUM, False)
    if statistic is not Statistic.COUNT:
        result = sum_segments(where(is_valid, x, 0), offsets, order)
    if statistic is Statistic.MEAN:
        result = divide_by_nonzero_count(result, counts)
    return where(compare("equal", counts, 0), fill, result)


def _count_items(x: Array, offsets: Array, order: Array, skipna: bool) -> Array:
    return compute_statistic(x, offsets, order, np.int64(0), Statistic.COUNT, skipna)


def _compute_dispersion_grad(
    context: BackwardContext, statistic: Statistic, skipna: bool, correction: float
) -> Array:
    """It is 0 where the count leaves no degrees of freedom, or a standard deviation is 0."""
    x, offsets, order, _ = context.operands
    dtype, row_count = get_dtype(x), x.shape[0]
    wide = widen_dtype(dtype)
    x, grad = astype(x, wide), astype(context.grads[0], wide)
    counts = _count_items(x, offsets, order, skipna)
    has_grad = compare("greater", counts, max(math.floor(correction), 0))
    divisor = subtract(astype(counts, wide), correction)
    if statistic is Statistic.STD:
        std = astype(context.results[0], wide)
        has_grad = apply_bitwise("bitwise_and", has_grad, compare("not_equal", std, 0))
        divisor = multiply(divisor, where(has_grad, std, 1))
    else:
        divisor = multiply(divisor, 0.5)
    scale = divide(grad, where(has_grad, divisor, 1))

    is_used = expand_segments(has_grad, offsets, order, row_count)
    if skipna:
        is_used = apply_bitwise("bitwise_and", is_used, compare("equal", x, x))
    means = compute_statistic(x, offsets, order, wide.type(0), Statistic.MEAN, skipna)
    deviations = subtract(x, expand_segments(means, offsets, order, row_count))
    # Masking both factors keeps NaN out of the higher derivatives too.
    scales = where(is_used, expand_segments(scale, offsets, order, row_count), 0)
    return astype(multiply(where(is_used, deviations, 0), scales), dtype)


def _compute_skipna_grad(context: BackwardContext, reduction: Reduction) -> Array:
    (grad,), (x, offsets, order, _) = context.grads, context.operands
    is_valid = compare("equal", x, x)
    if reduction.is_extremum:
        # Each NaN becomes an infinity that does not tie with its segment's extremum.
        extrema, identity = context.results[0], reduction.get_identity(get_dtype(x))
        infinities = where(compare("equal", extrema, identity), -identity, identity)
        x = where(is_valid, x, expand_segments(infinities, offsets, order, x.shape[0]))
        return apply(SEGMENT_EXTREMUM_GRAD, (x, offsets, order, extrema, grad))[0]
    if reduction is Reduction.PROD:
        from cuops.ops.segment.prod_grad import SEGMENT_PROD_GRAD

        (rows,) = apply(SEGMENT_PROD_GRAD, (where(is_valid, x, 1), offsets, order, grad))
        return where(is_valid, rows, 0)
    if reduction is Reduction.MEAN:
        grad = divide_by_nonzero_count(grad, _count_items(x, offsets, order, True))
    return where(is_valid, expand_segments(grad, offsets, order, x.shape[0]), 0)


def _statistic_vjp(
    context: BackwardContext, statistic: Statistic, skipna: bool, correction: float
) -> tuple[Array]:
    if statistic.reduction:
        return (_compute_skipna_grad(context, statistic.reduction),)
    if statistic.is_dispersion:
        return (_compute_dispersion_grad(context, statistic, skipna, correction),)
    x, offsets, order, _ = context.operands
    operands = (x, offsets, order, get_dtype(x).type(0))
    _, indices = apply(SEGMENT_SELECT, operands, (statistic, skipna))
    return (scatter_unique(context.grads[0], indices, 0, x.shape[0]),)


# Operands: real x, offsets, order, and the value for empty segments, a scalar of the result's
# dtype. Params: the `Statistic`, skipna, correction. A `Reduction` comes here only with skipna.
SEGMENT_STATISTIC = Primitive(
    "segment_statistic",
    infer_reduce,
    vjp=_statistic_vjp,
    saved_operands=(0, 1, 2),
    saved_results=(0,),
    index_operands=(1, 2),
    empty_planner=functools.partial(plan_empty_reduce, False),
)
# The same operands. Results: the first or last value, or with skipna an extremum, and its row of
# x, or -1. Params: the `Statistic`, skipna.
SEGMENT_SELECT = Primitive(
    "segment_select",
    infer_arg_reduce,
    vjp=compute_arg_reduce_grad,
    saved_results=(1,),
    index_operands=(1, 2),
    empty_planner=functools.partial(plan_empty_reduce, True),
)
