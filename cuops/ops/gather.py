"""Gather, and the scatters that are its gradients."""

import math
from types import ModuleType
from typing import Any

from cuops.core.arrays import get_array_module
from cuops.core.dim import is_provably_greater
from cuops.core.dispatch import HANDLERS, apply, prefers_determinism, validate_operand
from cuops.core.dtypes import get_dtype, int64, uint64
from cuops.core.errors import make_index_error
from cuops.core.planning import plan_fill
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Layout, Plan, Shape, Spec, get_reduced_shape, replace_extent
from cuops.core.types import ArrayT, Indices
from cuops.ops.arguments import as_axis, as_indices, parse_index_mode, require_integer
from cuops.ops.elementwise.arithmetic import compare, where
from cuops.ops.outputs import store_output
from cuops.ops.shape import broadcast_shapes, broadcast_to, reshape


def take_along_axis(
    arr: ArrayT,
    indices: Indices,
    axis: int,
    broadcast: bool = True,
    *,
    mode: str = "raise",
    wrap_negative: bool = True,
    out: ArrayT | None = None,
) -> ArrayT:
    """The elements of `arr` at `indices` along an axis.

    Args:
        arr: An array of any dtype.
        indices: Integers, with the rank of `arr`.
        axis: The axis to index.
        broadcast: Whether the other axes broadcast. If not, `indices` may be smaller than `arr`, as
            in `torch.gather`.
        mode: With "raise", an index out of range raises, which synchronizes with the GPU. With
            "drop", it gives 0.
        wrap_negative: Whether a negative index counts from the end. If not, it is out of range.
        out: An array to write the result into, or a `Tensor` to rebind to it.

    Returns:
        An array with the broadcast shape of `indices`, and the dtype of `arr`.

    Raises:
        IndexOutOfRange: An index is out of range.
        ValueError: The ranks differ, or the shapes do not fit.
        TypeError: `indices` is not integer.

    Example:
        >>> cuops.take_along_axis(np.array([[1, 2], [3, 4]]), [[-1], [0]], axis=1).tolist()
        [[2], [3]]
        >>> cuops.take_along_axis(np.array([7, 8]), [1, -1], 0, mode="drop", wrap_negative=False)
        array([8, 0])
    """
    arr = validate_operand(arr, "arr")
    index = as_indices(indices, "indices")
    if arr.ndim != index.ndim:
        raise ValueError(f"arr has {arr.ndim} dimensions, but indices has {index.ndim}")
    axis = as_axis(axis, arr.ndim)
    check = parse_index_mode(mode)
    if not wrap_negative:
        index = reject_negative_indices(index, arr.shape[axis] if arr.ndim else 1, check=check)
        check = False
    if not arr.ndim:
        result = gather(reshape(arr, (1,)), reshape(index, (1,)), 0, check=check)
        return store_output(reshape(result, ()), out)
    max_shape = replace_extent(arr.shape, axis, index.shape[axis])
    if broadcast:
        index = broadcast_to(index, broadcast_shapes(max_shape, index.shape))
    elif any(map(is_provably_greater, index.shape, max_shape)):
        raise ValueError(f"indices {index.shape} is larger than arr {arr.shape} off axis {axis}")
    return store_output(gather(arr, index, axis, check=check), out)


def take_slices(x: Array, indices: Array, axis: int, *, check: bool) -> Array:
    """Whole slices of `x` at `indices`, whose axes replace `axis`."""
    count = math.prod(indices.shape)
    column = reshape(indices, replace_extent((1,) * x.ndim, axis, count))
    taken = gather(x, broadcast_to(column, replace_extent(x.shape, axis, count)), axis, check=check)
    return reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def gather(x: Array, index: Array, axis: int, *, check: bool = False) -> Array:
    return apply(GATHER, (x, index), (axis, check))[0]


def reject_negative_indices(index: Array, extent: Any, *, check: bool) -> Array:
    """`index` for an op that drops: negative entries are out of range, and raise if `check`."""
    if not check and get_dtype(index).kind == "u":
        return index
    if not check and type(index) not in HANDLERS and index.dtype == int64:
        return index.view(uint64)  # negative entries become 2**63 or more, without a pass
    return apply(RESOLVE_INDICES, (index,), (extent, check, False))[0]


def scatter_unique(
    values: Array, index: Array, axis: int, extent: Any, *, is_permutation: bool = False
) -> Array:
    return apply(SCATTER_UNIQUE, (values, index), (axis, extent, is_permutation))[0]


def check_empty_axis_index(index: Array, check: bool) -> None:
    """Every index misses an axis with no elements."""
    if check and index.size:
        raise make_index_error(index[(0,) * index.ndim].item(), 0)


def _infer_gather(x: Spec, index: Spec, axis: int, check: bool) -> tuple[Spec]:
    require_integer(index.dtype, "indices")
    for k, (extent, index_extent) in enumerate(zip(x.shape, index.shape, strict=True)):
        if k != axis and is_provably_greater(index_extent, extent) and extent != 1:
            raise ValueError(f"indices {index.shape} is larger than {x.shape} off axis {axis}")
    return (Spec(index.shape, x.dtype),)


def _infer_resolved_indices(index: Spec, *_: Any) -> tuple[Spec]:
    require_integer(index.dtype, "the index")
    return (Spec(index.shape, int64),)


def _plan_resolve_on_empty_axis(index: Spec, extent: int, check: bool, _: bool) -> Plan | None:
    def resolve_to_zeros(indices: Array) -> tuple[Array]:
        check_empty_axis_index(indices, check)
        return (get_array_module(indices).zeros(index.shape, int64),)

    return None if extent else resolve_to_zeros


def _plan_empty_gather(x: Spec, index: Spec, axis: int, check: bool) -> Plan | None:
    def gather_zeros(array: Array, indices: Array) -> tuple[Array]:
        check_empty_axis_index(indices, check)
        return (get_array_module(array).zeros(index.shape, x.dtype),)

    return None if x.shape[axis] else gather_zeros


def _plan_empty_scatter_unique(
    values: Spec, index: Spec, axis: int, extent: int, _: bool
) -> Plan | None:
    if 0 not in values.shape:
        return None
    return plan_fill(replace_extent(values.shape, axis, extent), values.dtype.type(0))


def _plan_gather_grad(
    xp: ModuleType, grad: Layout, index: Layout, axis: int, shape: Shape, is_deterministic: bool
) -> Plan:
    from cuops.ops.reduce.values import sum as reduce_sum
    from cuops.ops.scatter import DETERMINISTIC_SCATTER, SCATTER

    primitive = DETERMINISTIC_SCATTER if is_deterministic else SCATTER
    all_axes = range(len(shape))
    constant_axes = tuple(
        k
        for k in all_axes
        if not index.strides[k] and (k == axis or shape[k] == 1) and grad.shape[k] > 1
    )
    grad = grad._replace(shape=get_reduced_shape(grad.shape, constant_axes, True))
    # Axes that the gather broadcast merge with the scattered axis.
    broadcast_axes = [k for k, n in enumerate(shape) if k != axis and n == 1 != grad.shape[k]]
    before = [k for k in range(axis) if k not in broadcast_axes]
    after = [k for k in range(axis + 1, len(shape)) if k not in broadcast_axes]
    order = (*before, axis, *broadcast_axes, *after)
    merged_extent = math.prod(grad.shape[k] for k in (axis, *broadcast_axes))
    merged_shape = tuple(
        merged_extent if k == axis else 1 if k in broadcast_axes else n
        for k, n in enumerate(grad.shape)
    )

    def scatter_grad(items: Array, indices: Array) -> tuple[Array]:
        if constant_axes:  # their elements share one target, so they are added first
            items = reduce_sum(items, constant_axes, keepdim=True)
            indices = indices[tuple(slice(1 if k in constant_axes else None) for k in all_axes)]
        if broadcast_axes:
            items, indices = (a.transpose(order).reshape(merged_shape) for a in (items, indices))
        zeros = xp.broadcast_to(xp.zeros((), items.dtype), shape)
        return apply(primitive, (zeros, indices, items), (axis, Reduction.SUM, True, False))

    return scatter_grad


def _gather_vjp(context: BackwardContext, axis: int, check: bool) -> tuple[Array, ...]:
    x, index = context.operands
    grad = context.grads[0]
    return apply(GATHER_GRAD, (grad, index), (axis, tuple(x.shape), prefers_determinism(grad)))


def _scatter_unique_vjp(
    context: BackwardContext, axis: int, extent: Any, is_permutation: bool
) -> tuple[Array]:
    index = context.operands[1]
    taken = gather(context.grads[0], index, axis)
    return (taken if is_permutation else where(compare("less", index, 0), 0, taken),)


# The result has the shape of `index`. Off `axis`, x is at least as large, or has extent 1.
# An index outside -n..n-1 raises if `check`, and otherwise gives 0.
GATHER = Primitive(
    "gather",
    _infer_gather,
    vjp=_gather_vjp,
    checks_indices=lambda axis, check: check,
    saved_operands=(1,),
    index_operands=(1,),
    empty_planner=_plan_empty_gather,
)
# Params: extent, check, wrap_negative. The result is in 0..extent-1, and stays broadcast. An index
# out of range raises if `check`, and otherwise gives `extent`.
RESOLVE_INDICES = Primitive(
    "resolve_indices",
    _infer_resolved_indices,
    empty_planner=_plan_resolve_on_empty_axis,
    checks_indices=lambda extent, check, wrap_negative: check,
    is_elementwise=True,
)
GATHER_GRAD = Primitive(
    "gather_grad",
    lambda grad, index, axis, shape, is_deterministic: (Spec(shape, grad.dtype),),
    vjp=lambda context, axis, *_: (gather(context.grads[0], context.operands[1], axis),),
    saved_operands=(1,),
    index_operands=(1,),
    generic_planner=_plan_gather_grad,
)
# Zeros of `extent` along `axis`, with each value at its int64 index. Indices are distinct along
# `axis`, or -1 to leave the value out. If `is_permutation`, no zero remains.
SCATTER_UNIQUE = Primitive(
    "scatter_unique",
    lambda values, index, axis, extent, is_permutation: (
        Spec(replace_extent(values.shape, axis, extent), values.dtype),
    ),
    vjp=_scatter_unique_vjp,
    saved_operands=(1,),
    empty_planner=_plan_empty_scatter_unique,
)
