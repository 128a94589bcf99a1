"""The gradients of segment and scatter products, exact at zeros and infinities."""

import math
from typing import Any

from cuops.core.dispatch import apply
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Spec
from cuops.ops.cast import infer_same
from cuops.ops.elementwise.arithmetic import add, multiply
from cuops.ops.fill import make_iota, zeros_like
from cuops.ops.gather import gather
from cuops.ops.scatter import scatter_reduce
from cuops.ops.segment.descriptor import sort_ids
from cuops.ops.segment.other_factors import multiply_other_factors
from cuops.ops.segment.primitives import expand_segments, plan_zeros_without_segments, sum_segments
from cuops.ops.shape import concat, reshape, slice_axis


def compute_scatter_prod_grads(
    old: Array | None, index: Array, src: Array, grad: Array, axis: int, *, is_deterministic: bool
) -> tuple[Array, Array]:
    """The gradients of the old values and of the items. The first is `grad` if `old` is None."""
    operands = (grad, index, src, old)
    src_grad, *old_grad = apply(SCATTER_PROD_GRAD, operands, (axis, is_deterministic))
    return old_grad[0] if old_grad else grad, src_grad


def number_groups(x: Array, offsets: Array, order: Array) -> Array:
    numbers = make_iota((offsets.shape[0] - 1,), x, 1)
    return expand_segments(numbers, offsets, order, x.shape[0])


def _segment_prod_grad_vjp(context: BackwardContext) -> tuple[Array, ...]:
    (outer,), (x, offsets, order, grad) = context.grads, context.operands
    groups = number_groups(x, offsets, order)
    direction = multiply(outer, expand_segments(grad, offsets, order, x.shape[0]))
    grad_grad = sum_segments(multiply(outer, multiply_other_factors(groups, x)), offsets, order)
    return multiply_other_factors(groups, x, direction), None, None, grad_grad


def _flatten_array(x: Array) -> Array:
    return reshape(x, (math.prod(x.shape),))


def _join_factors(items: Array, old: Array | None) -> Array:
    """A scatter's factors in one row."""
    return (
        _flatten_array(items)
        if old is None
        else concat([_flatten_array(old), _flatten_array(items)])
    )


def _split_factors(row: Array, items: Array, old: Array | None) -> tuple[Array, ...]:
    """The inverse of `_join_factors`."""
    if old is None:
        return (reshape(row, items.shape),)
    count = math.prod(old.shape)
    return (
        reshape(slice_axis(row, 0, count, None), items.shape),
        reshape(slice_axis(row, 0, 0, count), old.shape),
    )


def _gather_per_factor(values: Array, index: Array, old: Array | None, axis: int) -> Array:
    """For each joined factor, its target's element of `values`; 0 for a dropped item."""
    return _join_factors(gather(values, index, axis), None if old is None else values)


def compute_scatter_prod_grads_by_sort(
    grad: Array, index: Array, src: Array, old: Array | None, axis: int
) -> tuple[Array, ...]:
    count = grad.size
    # Targets are numbered up to -1, so that a dropped item, which gathers 0, is in no segment.
    ids = _gather_per_factor(make_iota(grad.shape, grad, -count), index, old, axis)
    offsets, order = sort_ids(add(ids, count), count)
    (row,) = apply(
        SEGMENT_PROD_GRAD, (_join_factors(src, old), offsets, order, _flatten_array(grad))
    )
    return _split_factors(row, src, old)


def _scatter_prod_grad_vjp(context: BackwardContext, axis: int, _: bool) -> tuple[Array, ...]:
    grad, index, src, old = context.operands
    outer_src, outer_old = (
        zeros_like(x) if outer is None and x is not None else outer
        for outer, x in zip((*context.grads, None), (src, old), strict=False)
    )
    outer, factors = _join_factors(outer_src, outer_old), _join_factors(src, old)
    groups = _gather_per_factor(make_iota(grad.shape, grad, 1), index, old, axis)
    direction = multiply(outer, _gather_per_factor(grad, index, old, axis))
    from_src, *from_old = _split_factors(
        multiply(outer, multiply_other_factors(groups, factors)), src, old
    )
    start = from_old[0] if from_old else zeros_like(grad)
    grad_grad = scatter_reduce(start, axis, index, from_src, "sum", mode="drop", deterministic=True)
    return (
        grad_grad,
        None,
        *_split_factors(multiply_other_factors(groups, factors, direction), src, old),
    )


def _infer_scatter_prod_grad(
    grad: Spec, index: Spec, src: Spec, old: Any, *_: Any
) -> tuple[Spec, ...]:
    return (src,) if old is None else (src, old)


# Operands: x, offsets, order, and each segment's grad, which a row gets times the other factors.
SEGMENT_PROD_GRAD = Primitive(
    "segment_prod_grad",
    infer_same,
    vjp=_segment_prod_grad_vjp,
    saved_operands=(0, 1, 2, 3),
    index_operands=(1, 2),
    empty_planner=lambda x, offsets, *_: plan_zeros_without_segments(x, offsets),
)
# Operands: each target's grad, index, src, and the old values or None. Results: the grads of the
# last two. Params: axis, and whether the results must be bitwise reproducible.
SCATTER_PROD_GRAD = Primitive(
    "scatter_prod_grad",
    _infer_scatter_prod_grad,
    vjp=_scatter_prod_grad_vjp,
    saved_operands=(0, 1, 2, 3),
    index_operands=(1,),
)
