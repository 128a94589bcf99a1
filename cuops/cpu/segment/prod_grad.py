"""Gradients of segment and scatter products, by division."""

from collections.abc import Callable, Sequence

import numpy as np

from cuops.core.dispatch import apply
from cuops.core.dtypes import float64
from cuops.core.primitive import register_planner
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan
from cuops.cpu.threads import ignore_float_errors
from cuops.ops.elementwise.arithmetic import multiply
from cuops.ops.gather import gather
from cuops.ops.scatter import scatter
from cuops.ops.segment.other_factors import multiply_other_factors
from cuops.ops.segment.primitives import SEGMENT_REDUCE, expand_segments
from cuops.ops.segment.prod_grad import (
    SCATTER_PROD_GRAD,
    SEGMENT_PROD_GRAD,
    compute_scatter_prod_grads_by_sort,
    number_groups,
)


@ignore_float_errors
def _compute_grads_by_division(
    factors: Sequence[Array],
    grad: Array,
    reduce_groups: Callable[..., Array],
    expanders: Sequence[Callable[[Array], Array]],
) -> tuple[Array, ...] | None:
    """The gradient of each array of `factors`, or None if a product leaves float64's range.

    `reduce_groups(reduction, *factors)` returns one value per group, and `expanders[k]` copies each
    group's value to its elements of `factors[k]`. Zeros and infinities are counted instead of
    multiplied, and a NaN counts as both.
    """
    masks = {0.0: [~(abs(x) > 0) for x in factors], np.inf: [~np.isfinite(x) for x in factors]}
    masks = {special: arrays for special, arrays in masks.items() if any(map(np.any, arrays))}
    for arrays in masks.values():
        pairs = zip(factors, arrays, strict=True)
        factors = [np.copysign(1, x, out=x.copy(), where=mask) for x, mask in pairs]
    product = reduce_groups(Reduction.PROD, *(x.astype(float64, copy=False) for x in factors))
    # If a product is out of float64's range, no narrower factor divides it into its dtype's range.
    is_in_range = np.isfinite(product) & (abs(product) >= np.finfo(float64).tiny)
    if not (is_in_range if grad.dtype == float64 else product == product).all():
        return None
    count_dtype = np.min_scalar_type(sum(x.size for x in factors))
    counts = {
        special: reduce_groups(Reduction.SUM, *(mask.astype(count_dtype) for mask in arrays))
        .clip(0, 2)
        .astype(np.uint8)
        for special, arrays in masks.items()
    }

    def compute_grad(k: int) -> Array:
        others = expanders[k](product)
        others /= factors[k]
        others_contain = {
            special: expanders[k](counts[special]) > masks[special][k] for special in masks
        }
        for special, mask in others_contain.items():
            np.copysign(special, others, out=others, where=mask)
        if len(masks) == 2:
            others[np.logical_and(*others_contain.values())] = np.nan
        grads = expanders[k](grad)
        return np.multiply(others, grads, out=grads, casting="unsafe")

    return tuple(map(compute_grad, range(len(factors))))


@register_planner(SEGMENT_PROD_GRAD, "cpu")
def plan_segment_prod_grad(*_: Layout | None) -> Plan:
    def run(x: Array, offsets: Array, order: Array, grad: Array) -> tuple[Array, ...]:
        def reduce_groups(reduction: Reduction, items: Array) -> Array:
            fill = np.float64(1) if reduction == Reduction.PROD else np.int64(0)
            return apply(SEGMENT_REDUCE, (items, offsets, order, fill), (reduction,))[0]

        def expand_groups(values: Array) -> Array:
            return expand_segments(values, offsets, order, len(x))

        return _compute_grads_by_division([x], grad, reduce_groups, [expand_groups]) or (
            multiply(
                expand_groups(grad), multiply_other_factors(number_groups(x, offsets, order), x)
            ),
        )

    return run


@register_planner(SCATTER_PROD_GRAD, "cpu")
def plan_scatter_prod_grad(
    grad: Layout, index: Layout, src: Layout, old: Layout | None, axis: int, _: bool
) -> Plan:
    def run(grad: Array, index: Array, src: Array, old: Array | None) -> tuple[Array, ...]:
        def reduce_groups(reduction: Reduction, items: Array, initial: Array = None) -> Array:
            if initial is None:
                initial = np.broadcast_to(reduction.get_identity(items.dtype), grad.shape)
            return scatter(initial, index, items, axis, reduction)

        factors = [src] if old is None else [src, old]
        expanders = (lambda values: gather(values, index, axis), np.copy)
        grads = _compute_grads_by_division(factors, grad, reduce_groups, expanders)
        return grads or compute_scatter_prod_grads_by_sort(grad, index, src, old, axis)

    return run
