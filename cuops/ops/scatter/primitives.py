"""The scatter primitives and their gradients."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from cuops.core.arrays import collapse_broadcast, get_array_module
from cuops.core.dim import is_provably_greater
from cuops.core.dispatch import apply
from cuops.core.dtypes import (
    get_dtype,
    get_real_dtype,
    int32,
    int64,
    is_inexact,
    widen_dtype,
)
from cuops.core.errors import IndexOutOfRange
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, Spec, replace_extent
from cuops.ops.arguments import (
    require_integer,
    require_real,
)
from cuops.ops.elementwise.arithmetic import compare, divide_by_count, multiply, where
from cuops.ops.fill import ones_like
from cuops.ops.gather import check_empty_axis_index, gather


def scatter(x: Array, index: Array, src: Array, axis: int, reduce: Reduction) -> Array:
    """`scatter_reduce` for operands that fit each other, dropping what is out of range."""
    return apply(SCATTER, (x, index, src), (axis, reduce, True, False))[0]


def is_order_dependent(reduce: Reduction, dtype: np.dtype) -> bool:
    """Whether the result depends on the order of the items."""
    return not reduce.is_extremum and is_inexact(dtype)


def count_items(shape: Any, index: Array, axis: int, like: Array) -> Array:
    """How many items each target gets, as a view of `shape`."""
    return apply(COUNT_ITEMS, (like, index), (axis, tuple(shape)))[0]


def compute_item_counts(
    xp: ModuleType, shape: Any, index: Array, axis: int, max_count: int
) -> Array:
    """For plans: each target's count of items, in 32 bits if those hold `max_count`."""
    dtype = int32 if max_count < 2**31 else int64
    zeros = xp.broadcast_to(xp.zeros((), dtype), shape)
    return scatter(
        zeros, index, xp.broadcast_to(xp.ones((), dtype), index.shape), axis, Reduction.SUM
    )


def split_complex(x: Array, index: Array, src: Array) -> tuple[Array, Array, Array]:
    """Real views with a last axis for the two parts, along which `index` is broadcast."""
    dtype = get_real_dtype(x.dtype)
    index = get_array_module(index).broadcast_to(index[..., None], (*index.shape, 2))
    return x[..., None].view(dtype), index, src[..., None].view(dtype)


def plan_complex_scatter(primitive: Primitive, params: tuple[Any, ...]) -> Plan:
    """For planners: a complex sum or mean as one real scatter."""

    def scatter_parts(x: Array, index: Array, src: Array) -> tuple[Array]:
        (parts,) = apply(primitive, split_complex(x, index, src), params)
        return (parts.view(x.dtype).reshape(x.shape),)

    return scatter_parts


def require_within(index: Any, limit: Any, name: str) -> None:
    if any(map(is_provably_greater, index, limit)):
        raise IndexOutOfRange(
            f"index of shape {tuple(index)} is larger than {name} of shape {tuple(limit)}"
        )


def infer_scatter(
    x: Spec, index: Spec, src: Spec, axis: int, reduce: Reduction, *_: Any
) -> tuple[Spec]:
    if not Reduction(reduce).is_linear:
        require_real(x, f'scatter_reduce with reduce="{reduce}"')
    require_integer(index.dtype, "index")
    require_within(index.shape, src.shape, "src")
    max_shape = replace_extent(x.shape, axis, index.shape[axis])
    require_within(index.shape, max_shape, f"input, off dim {axis},")
    return (x,)


def _plan_empty_scatter(
    x: Spec, index: Spec, src: Spec, axis: int, reduce: Reduction, include_self: bool, check: bool
) -> Plan | None:
    def copy_input(array: Array, indices: Array, items: Array) -> tuple[Array]:
        check_empty_axis_index(indices, check)
        return (array.copy(),)

    return copy_input if 0 in x.shape + index.shape else None


def _plan_empty_extremum_x_grad(x: Spec, index: Spec, *_: Any) -> Plan | None:
    return (lambda *arrays: (arrays[-1].copy(),)) if 0 in x.shape + index.shape else None


def _plan_empty_extremum_grad(x: Spec, index: Spec, src: Spec, *_: Any) -> Plan | None:
    def pass_grad(*arrays: Array) -> tuple[Array, Array]:
        return arrays[-1].copy(), get_array_module(arrays[0]).zeros(*src)

    return pass_grad if 0 in x.shape + index.shape else None


def _plan_count_items(xp: ModuleType, like: Layout, index: Layout, axis: int, shape: Any) -> Plan:
    # Slices that share one broadcast index share their counts too.
    shared = [
        k != axis and not index.strides[k] and index.shape[k] == n for k, n in enumerate(shape)
    ]
    key = tuple(slice(1 if is_shared else None) for is_shared in shared)
    targets = tuple(1 if is_shared else n for is_shared, n in zip(shared, shape, strict=True))

    def count_targets(_: Array, indices: Array) -> tuple[Array]:
        counts = compute_item_counts(xp, targets, indices[key], axis, index.shape[axis])
        return (xp.broadcast_to(counts.astype(int64, copy=False), shape),)

    return count_targets


def _plan_mean_divisors(
    xp: ModuleType, counts: Layout, include_self: bool, dtype: np.dtype
) -> Plan:
    function = xp.add if include_self else xp.maximum

    def convert_counts(array: Array) -> tuple[Array]:
        collapsed = collapse_broadcast(array)
        divisors = function(collapsed, 1, out=xp.empty(collapsed.shape, dtype), casting="unsafe")
        return (xp.broadcast_to(divisors, counts.shape),)

    return convert_counts


def _plan_mean_with_counts(
    xp: ModuleType, x: Layout, index: Layout, src: Layout, *params: Any
) -> Plan:
    on_gpu = xp is not np
    keeps_counts = (True,) if on_gpu else ()
    mean = SCATTER.get_planner("cuda" if on_gpu else "cpu")(x, index, src, *params, *keeps_counts)
    return _add_item_counts(mean, params[0])


def _plan_empty_mean_with_counts(x: Spec, index: Spec, src: Spec, *params: Any) -> Plan | None:
    mean = _plan_empty_scatter(x, index, src, *params)
    return mean and _add_item_counts(mean, params[0])


def _add_item_counts(mean: Plan, axis: int) -> Plan:
    def compute_mean(array: Array, indices: Array, items: Array) -> tuple[Array, Array]:
        result, *counts = mean(array, indices, items)
        return result, counts[0] if counts else count_items(array.shape, indices, axis, array)

    return compute_mean


def _scatter_vjp(
    context: BackwardContext,
    axis: int,
    reduce: Reduction,
    include_self: bool,
    _: bool,
    *,
    is_deterministic: bool = False,
) -> Sequence[Array]:
    grad, (x, index, src) = context.grads[0], context.operands
    needs_src_grad = context.needs_grad[2]
    if reduce.is_extremum and (needs_src_grad or include_self):
        operands = (x, index, src, context.results[0], grad)
        primitive = SCATTER_EXTREMUM_GRAD if needs_src_grad else SCATTER_EXTREMUM_X_GRAD
        x_grad, *src_grads = apply(primitive, operands, (axis, include_self))
        return x_grad, None, src_grads[0] if src_grads else None
    counts = context.results[1] if len(context.results) > 1 else None
    if counts is None and (
        reduce is Reduction.MEAN or (context.needs_grad[0] and not include_self)
    ):
        counts = count_items(x.shape, index, axis, grad)
    x_grad, src_grad = grad, None
    if reduce is Reduction.PROD and needs_src_grad:
        from cuops.ops.segment.prod_grad import compute_scatter_prod_grads

        x_grad, src_grad = compute_scatter_prod_grads(
            x if include_self else None, index, src, grad, axis, is_deterministic=is_deterministic
        )
    elif reduce is Reduction.PROD and include_self:
        primitive = DETERMINISTIC_SCATTER if is_deterministic else SCATTER
        (x_grad,) = apply(primitive, (grad, index, src), (axis, reduce, True, False))
    elif reduce.is_linear:
        if reduce is Reduction.MEAN:
            dtype = get_real_dtype(widen_dtype(get_dtype(grad)))
            (divisors,) = apply(MEAN_DIVISORS, (counts,), (include_self, dtype))
            x_grad = divide_by_count(grad, divisors)
        src_grad = gather(x_grad, index, axis) if needs_src_grad else None
    if context.needs_grad[0] and not include_self:
        x_grad = where(compare("equal", counts, 0), x_grad, 0)
    return x_grad, None, src_grad


def _extremum_grad_vjp(
    context: BackwardContext, axis: int, include_self: bool
) -> tuple[Array, ...]:
    x, index, src, result, _ = context.operands
    ones = ones_like(result)
    weights = apply(SCATTER_EXTREMUM_GRAD, (x, index, src, result, ones), (axis, include_self))
    weighted_x, weighted_src = (
        multiply(weight, 0 if grad is None else grad)
        for weight, grad in zip(weights, context.grads, strict=True)
    )
    return None, None, None, None, scatter(weighted_x, index, weighted_src, axis, Reduction.SUM)


def _extremum_x_grad_vjp(context: BackwardContext, *params: Any) -> tuple[Array, ...]:
    # Each target's grad is only scaled, so this primitive is its own transpose.
    operands = (*context.operands[:4], context.grads[0])
    return None, None, None, None, apply(SCATTER_EXTREMUM_X_GRAD, operands, params)[0]


_SCATTER_RULES: dict[str, Any] = {
    "saved_operands": (0, 1, 2),
    "saved_results": (0,),
    "is_linear": lambda axis, reduce, *_: reduce.is_linear,
    "index_operands": (1,),
    "checks_indices": lambda *params: params[-1],
    "empty_planner": _plan_empty_scatter,
}
# Operands: x, index, and src with the shape of index and the dtype of x. Off `axis`, index may be
# smaller than x. An index outside -n..n-1 raises if `check`, and is otherwise left out.
SCATTER = Primitive(
    "scatter",
    infer_scatter,
    vjp=_scatter_vjp,
    **_SCATTER_RULES,
)
# A mean that also gives its gradient the counts of `count_items`, which the GPU mostly has anyway.
SCATTER_MEAN_WITH_COUNTS = Primitive(
    "scatter_mean_with_counts",
    lambda x, *rest: (*infer_scatter(x, *rest), Spec(x.shape, int64)),
    vjp=_scatter_vjp,
    saved_operands=(1,),
    saved_results=(1,),
    index_operands=(1,),
    empty_planner=_plan_empty_mean_with_counts,
    checks_indices=lambda *params: params[-1],
    generic_planner=_plan_mean_with_counts,
)
# The CPU planner always adds in one order.
DETERMINISTIC_SCATTER = Primitive(
    "deterministic_scatter",
    infer_scatter,
    vjp=functools.partial(_scatter_vjp, is_deterministic=True),
    **_SCATTER_RULES,
)
# Operands: x, index, src, the amin or amax result, and its grad. Results: the grads of x and src.
# The items tied with a target's result, and its old value if included, share its grad equally.
# A target that gets no item passes its grad to x, and an item that was left out gets 0.
SCATTER_EXTREMUM_GRAD = Primitive(
    "scatter_extremum_grad",
    lambda x, index, src, *_: (x, src),
    vjp=_extremum_grad_vjp,
    saved_operands=(0, 1, 2, 3),
    index_operands=(1,),
    empty_planner=_plan_empty_extremum_grad,
)
# Only the first result of SCATTER_EXTREMUM_GRAD, with no array of the size of src.
SCATTER_EXTREMUM_X_GRAD = Primitive(
    "scatter_extremum_x_grad",
    lambda x, *_: (x,),
    vjp=_extremum_x_grad_vjp,
    saved_operands=(0, 1, 2, 3),
    index_operands=(1,),
    empty_planner=_plan_empty_extremum_x_grad,
)
COUNT_ITEMS = Primitive(
    "count_items",
    lambda like, index, axis, shape: (Spec(shape, int64),),
    index_operands=(1,),
    generic_planner=_plan_count_items,
)
# What a mean divided each target by, from its count. Broadcast counts are converted only once.
MEAN_DIVISORS = Primitive(
    "mean_divisors",
    lambda counts, include_self, dtype: (Spec(counts.shape, dtype),),
    generic_planner=_plan_mean_divisors,
)
