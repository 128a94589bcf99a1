"""The basic primitives over segments of rows: reductions, expansion and their gradients.

Every primitive here takes `offsets` (int64, contiguous, validated) and `order`. With `order` None,
segment s is the rows `offsets[s]:offsets[s + 1]`. Otherwise `order` is an int64 permutation of all
rows, segment s is the ascending rows `order[offsets[s]:offsets[s + 1]]`, and the rows after
`offsets[-1]` belong to no segment: a result with one row per row of x holds zeros for them.
"""

import functools
from types import ModuleType
from typing import Any

import numpy as np

from cuops.core import dtypes
from cuops.core.dispatch import apply
from cuops.core.dtypes import get_dtype, int64
from cuops.core.planning import plan_fill
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, Shape, Spec
from cuops.ops.cast import infer_same
from cuops.ops.elementwise.arithmetic import divide_by_count, multiply
from cuops.ops.fill import ones_like
from cuops.ops.gather import scatter_unique
from cuops.ops.shape import broadcast_to, reshape


def expand_segments(values: Array, offsets: Array, order: Array, rows: Any) -> Array:
    return apply(SEGMENT_EXPAND, (values, offsets, order), (rows,))[0]


def sum_segments(x: Array, offsets: Array, order: Array) -> Array:
    return apply(SEGMENT_REDUCE, (x, offsets, order, get_dtype(x).type(0)), (Reduction.SUM,))[0]


def broadcast_per_row(vector: Array, shape: Shape) -> Array:
    """A view of `shape` in which each row repeats one element of `vector`."""
    return broadcast_to(reshape(vector, (shape[0], *[1] * (len(shape) - 1))), shape)


def get_segment_shape(x: Spec, offsets: Spec) -> Shape:
    return (offsets.shape[0] - 1, *x.shape[1:])


def plan_zeros_without_segments(x: Spec, offsets: Spec) -> Plan | None:
    """For results with one row per row of x: all of them are dropped if there is no segment."""
    return plan_fill(x.shape, x.dtype.type(0)) if offsets.shape[0] == 1 else None


def infer_reduce(x: Spec, offsets: Spec, order: Any, fill: Spec, *_: Any) -> tuple[Spec]:
    return (Spec(get_segment_shape(x, offsets), fill.dtype),)


def infer_arg_reduce(x: Spec, offsets: Spec, *_: Any) -> tuple[Spec, Spec]:
    shape = get_segment_shape(x, offsets)
    return Spec(shape, x.dtype), Spec(shape, int64)


def plan_empty_reduce(with_indices: bool, x: Spec, offsets: Spec, *_: Any) -> Plan | None:
    indices = [np.int64(-1)] if with_indices else []

    def fill_results(
        array: Array, offsets_: Array, order: Array, fill: np.generic
    ) -> tuple[Array, ...]:
        return plan_fill(get_segment_shape(x, offsets), fill, *indices)(array)

    return None if x.shape[0] else fill_results


def _plan_empty_expand(values: Spec, offsets: Spec, order: Any, rows: int) -> Plan | None:
    return plan_zeros_without_segments(Spec((rows, *values.shape[1:]), values.dtype), offsets)


def _infer_expand(values: Spec, offsets: Spec, order: Any, rows: Any) -> tuple[Spec]:
    return (Spec((rows, *values.shape[1:]), values.dtype),)


def _plan_mean_grad(xp: ModuleType, layout: Layout, offsets: Layout, order: Any, rows: int) -> Plan:
    def divide_and_expand(values: Array, offsets: Array, order: Array) -> tuple[Array]:
        lengths = xp.maximum(xp.diff(offsets), 1).reshape(-1, *[1] * (layout.ndim - 1))
        return (expand_segments(divide_by_count(values, lengths), offsets, order, rows),)

    def divide_among_ties(values: Array, offsets: Array, order: Array) -> tuple[Array, ...]:
        # In a constant every row ties, so the kernel for ties counts and divides in one pass.
        zero = xp.zeros((), layout.dtype)
        x, extremum = (broadcast_to(zero, (n, *layout.shape[1:])) for n in (rows, len(values)))
        return apply(SEGMENT_EXTREMUM_GRAD, (x, offsets, order, extremum, values))

    return divide_and_expand if xp is np or dtypes.is_complex(layout.dtype) else divide_among_ties


def _mean_grad_vjp(context: BackwardContext, rows: Any) -> tuple[Array, ...]:
    (grad,), (_, offsets, order) = context.grads, context.operands
    return apply(SEGMENT_REDUCE, (grad, offsets, order, get_dtype(grad).type(0)), (Reduction.MEAN,))


def compute_reduce_grad(context: BackwardContext, reduce: Reduction) -> tuple[Array, ...]:
    (grad,), (x, offsets, order, _) = context.grads, context.operands
    if reduce.is_extremum:
        return apply(SEGMENT_EXTREMUM_GRAD, (x, offsets, order, context.results[0], grad))
    if reduce is Reduction.MEAN:
        return apply(SEGMENT_MEAN_GRAD, (grad, offsets, order), (x.shape[0],))
    if reduce is Reduction.PROD:
        from cuops.ops.segment.prod_grad import SEGMENT_PROD_GRAD

        return apply(SEGMENT_PROD_GRAD, (x, offsets, order, grad))
    return (expand_segments(grad, offsets, order, x.shape[0]),)


def compute_arg_reduce_grad(context: BackwardContext, *_: Any) -> tuple[Array]:
    return (scatter_unique(context.grads[0], context.results[1], 0, context.operands[0].shape[0]),)


def _extremum_grad_vjp(context: BackwardContext) -> tuple[Array, ...]:
    x, offsets, order, extremum, _ = context.operands
    (weights,) = apply(SEGMENT_EXTREMUM_GRAD, (x, offsets, order, extremum, ones_like(extremum)))
    return (
        None,
        None,
        None,
        None,
        sum_segments(multiply(weights, context.grads[0]), offsets, order),
    )


# Operands: x, offsets, order, and the value for empty segments, a scalar of the result's dtype.
# x may be complex for a sum or a mean.
SEGMENT_REDUCE = Primitive(
    "segment_reduce",
    infer_reduce,
    vjp=compute_reduce_grad,
    saved_operands=(0, 1, 2),
    saved_results=(0,),
    is_linear=lambda reduce: reduce.is_linear,
    index_operands=(1, 2),
    empty_planner=functools.partial(plan_empty_reduce, False),
)
# The same operands. The indices are rows of x, or -1.
SEGMENT_ARG_REDUCE = Primitive(
    "segment_arg_reduce",
    infer_arg_reduce,
    vjp=compute_arg_reduce_grad,
    saved_results=(1,),
    index_operands=(1, 2),
    empty_planner=functools.partial(plan_empty_reduce, True),
)
# The values may have any dtype.
SEGMENT_EXPAND = Primitive(
    "segment_expand",
    _infer_expand,
    vjp=lambda context, rows: (sum_segments(context.grads[0], *context.operands[1:]),),
    saved_operands=(1, 2),
    index_operands=(1, 2),
    empty_planner=_plan_empty_expand,
)
# The same, with each value divided by its segment's length: the gradient of a mean.
SEGMENT_MEAN_GRAD = Primitive(
    "segment_mean_grad",
    _infer_expand,
    vjp=_mean_grad_vjp,
    saved_operands=(1, 2),
    index_operands=(1, 2),
    empty_planner=_plan_empty_expand,
    generic_planner=_plan_mean_grad,
)
# Operands: x, offsets, order, each segment's extremum, and its grad, which the tied rows share.
SEGMENT_EXTREMUM_GRAD = Primitive(
    "segment_extremum_grad",
    infer_same,
    vjp=_extremum_grad_vjp,
    saved_operands=(0, 1, 2, 3),
    index_operands=(1, 2),
    empty_planner=lambda x, offsets, *_: plan_zeros_without_segments(x, offsets),
)
