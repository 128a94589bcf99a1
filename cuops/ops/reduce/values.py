"""Sums, means, minima and maxima over any axes."""

import math
from collections.abc import Sequence
from typing import Any

from cuops.core import dtypes
from cuops.core.dim import is_provably_equal
from cuops.core.dispatch import apply, validate_operand
from cuops.core.dtypes import DType, as_dtype, get_dtype, is_float, is_inexact
from cuops.core.planning import plan_fill
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Plan, Spec, get_reduced_shape
from cuops.core.types import ArrayT, Axes, DTypeLike
from cuops.ops.arguments import accept_aliases, as_axes, require_real
from cuops.ops.cast import astype, infer_same
from cuops.ops.elementwise.arithmetic import divide_by_count, divide_toward_zero, multiply
from cuops.ops.fill import ones_like
from cuops.ops.outputs import MinMax, store_output, store_output_pair
from cuops.ops.shape import broadcast_to, reshape, unsqueeze


@accept_aliases("input", "dim", "keepdims")
def sum(
    x: ArrayT,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdim: bool = False,
    *,
    out: ArrayT | None = None,
) -> ArrayT:
    """The sum over axes.

    Half types accumulate in float32, and bool and integers in 64 bits.

    Args:
        x: A real or complex array.
        axis: An int, or a list, tuple or tensor of ints. None and `[]` mean all axes, and `()`
            none.
        dtype: The dtype to cast the elements to before they are added.
        keepdim: Whether reduced axes stay, with extent 1.
        out: An array to write the result into, or a `Tensor` to rebind to it.

    Returns:
        An array of `dtype`; by default that of `x`, or int64 for bool and narrower integers.

    Raises:
        ValueError: An axis is out of range or repeated.

    Example:
        >>> cuops.sum(np.array([[1, 2], [3, 4]], "int8"), axis=0)
        array([4, 6])
    """
    x = validate_operand(x, "x")
    if dtype is None:
        return store_output(
            _reduce_axes(x, Reduction.SUM, axis, keepdim, dtypes.get_sum_dtype(get_dtype(x))), out
        )
    dtype = as_dtype(dtype)
    total = _reduce_axes(
        _cast_for_accumulation(x, dtype), Reduction.SUM, axis, keepdim, dtypes.get_sum_dtype(dtype)
    )
    return store_output(astype(total, dtype), out)


@accept_aliases("input", "dim", "keepdims")
def mean(
    x: ArrayT,
    axis: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """The mean over axes; NaN for no elements.

    Args:
        x: A real or complex array.
        axis: An int, or a list, tuple or tensor of ints. None and `[]` mean all axes, and `()`
            none.
        keepdim: Whether reduced axes stay, with extent 1.
        dtype: The dtype to cast the elements to. An integer mean is truncated toward zero, and a
            bool one is true if any element is.
        out: An array to write the result into, or a `Tensor` to rebind to it.

    Returns:
        An array of `dtype`; by default that of `x`, or float64 for bool and integers.

    Raises:
        ValueError: An axis is out of range or repeated.

    Example:
        >>> cuops.mean(np.array([[1, 2], [3, 5]]), axis=1)
        array([1.5, 4. ])
    """
    x = validate_operand(x, "x")
    if dtype is None:
        return store_output(
            _reduce_axes(x, Reduction.MEAN, axis, keepdim, dtypes.get_mean_dtype(get_dtype(x))), out
        )
    dtype = as_dtype(dtype)
    if is_inexact(dtype):
        return store_output(
            _reduce_axes(_cast_for_accumulation(x, dtype), Reduction.MEAN, axis, keepdim, dtype),
            out,
        )
    axes = as_axes(axis, x.ndim)
    total = sum(astype(x, dtype), axes, keepdim=keepdim)
    if dtype != dtypes.bool_:
        total = divide_toward_zero(total, math.prod(x.shape[k] for k in axes))
    return store_output(astype(total, dtype), out)


@accept_aliases("keepdims", refuse=("input", "dim"), twin="cuops.compat.min")
def min(x: ArrayT, axis: Axes = None, keepdim: bool = False) -> ArrayT:
    """The smallest value over axes, or NaN if there is one. Tied elements share the gradient.

    Args:
        x: A real array.
        axis: An int, or a list, tuple or tensor of ints. None and `[]` mean all axes, and `()`
            none.
        keepdim: Whether reduced axes stay, with extent 1.

    Returns:
        An array of the dtype of `x`.

    Raises:
        ValueError: An axis is out of range or repeated, or a reduced axis is empty.

    Example:
        >>> cuops.min(np.array([[3, 1], [0, 5]]), axis=1)
        array([1, 0])
    """
    return _reduce_extremum(x, Reduction.AMIN, axis, keepdim)


@accept_aliases("keepdims", refuse=("input", "dim"), twin="cuops.compat.max")
def max(x: ArrayT, axis: Axes = None, keepdim: bool = False) -> ArrayT:
    """The largest value over axes, or NaN if there is one. Tied elements share the gradient.

    Args:
        x: A real array.
        axis: An int, or a list, tuple or tensor of ints. None and `[]` mean all axes, and `()`
            none.
        keepdim: Whether reduced axes stay, with extent 1.

    Returns:
        An array of the dtype of `x`.

    Raises:
        ValueError: An axis is out of range or repeated, or a reduced axis is empty.

    Example:
        >>> cuops.max(np.array([[3, 1], [0, 5]]), axis=1)
        array([3, 5])
    """
    return _reduce_extremum(x, Reduction.AMAX, axis, keepdim)


@accept_aliases("input", "dim", "keepdims")
def amin(
    x: ArrayT, axis: Axes = None, keepdim: bool = False, *, out: ArrayT | None = None
) -> ArrayT:
    """The smallest value over axes, or NaN if there is one. Tied elements share the gradient.

    Args:
        x: A real array.
        axis: An int, or a list, tuple or tensor of ints. None and `[]` mean all axes, and `()`
            none.
        keepdim: Whether reduced axes stay, with extent 1.
        out: An array to write the result into, or a `Tensor` to rebind to it.

    Returns:
        An array of the dtype of `x`.

    Raises:
        ValueError: An axis is out of range or repeated, or a reduced axis is empty.

    Example:
        >>> cuops.amin(np.array([[3, 1], [0, 5]]), dim=1)
        array([1, 0])
    """
    return store_output(_reduce_extremum(x, Reduction.AMIN, axis, keepdim), out)


@accept_aliases("input", "dim", "keepdims")
def amax(
    x: ArrayT, axis: Axes = None, keepdim: bool = False, *, out: ArrayT | None = None
) -> ArrayT:
    """The largest value over axes, or NaN if there is one. Tied elements share the gradient.

    Args:
        x: A real array.
        axis: An int, or a list, tuple or tensor of ints. None and `[]` mean all axes, and `()`
            none.
        keepdim: Whether reduced axes stay, with extent 1.
        out: An array to write the result into, or a `Tensor` to rebind to it.

    Returns:
        An array of the dtype of `x`.

    Raises:
        ValueError: An axis is out of range or repeated, or a reduced axis is empty.

    Example:
        >>> cuops.amax(np.array([[3, 1], [0, 5]]), dim=1)
        array([3, 5])
    """
    return store_output(_reduce_extremum(x, Reduction.AMAX, axis, keepdim), out)


@accept_aliases("input", "dim", "keepdims")
def aminmax(
    x: ArrayT, axis: Axes = None, keepdim: bool = False, *, out: Sequence[ArrayT] | None = None
) -> MinMax[ArrayT]:
    """`amin` and `amax` in one pass.

    Args:
        x: A real array.
        axis: An int, or a list, tuple or tensor of ints. None and `[]` mean all axes, and `()`
            none.
        keepdim: Whether reduced axes stay, with extent 1.
        out: Two arrays to write the results into, or two `Tensor`s to rebind to them.

    Returns:
        `min` and `max`. An empty axis gives the dtype's largest and smallest value.

    Raises:
        ValueError: An axis is out of range or repeated, or the targets share memory.

    Example:
        >>> cuops.aminmax(np.array([3, 1, 5]))
        MinMax(min=array(1), max=array(5))
    """
    x, axes, keepdim = normalize_reduction_axes(validate_operand(x, "x"), axis, keepdim)
    return store_output_pair(MinMax(*apply(AMINMAX, (x,), (axes, keepdim))), out)


def normalize_reduction_axes(
    x: Array, axis: Axes, keepdim: bool
) -> tuple[Array, tuple[int, ...], bool]:
    """The arguments of a reduction, with a new axis of one element instead of no axis."""
    axes = as_axes(axis, x.ndim)
    return (x, axes, bool(keepdim)) if axes else (unsqueeze(x, -1), (x.ndim,), False)


def require_nonempty_axes(x: Spec, axes: tuple[int, ...], name: str) -> None:
    require_real(x, name)
    for axis in axes:
        if is_provably_equal(x.shape[axis], 0):
            raise ValueError(f"{name} of no elements: axis {axis} of shape {x.shape} is empty")


def _reduce_extremum(x: Array, reduction: Reduction, axis: Axes, keepdim: bool) -> Array:
    x = validate_operand(x, "x")
    return _reduce_axes(x, reduction, axis, keepdim, get_dtype(x))


def _reduce_axes(x: Array, reduction: Reduction, axis: Axes, keepdim: bool, dtype: DType) -> Array:
    x, axes, keepdim = normalize_reduction_axes(x, axis, keepdim)
    return apply(
        REDUCE_EXTREMUM if reduction.is_extremum else REDUCE_SUM,
        (x,),
        (reduction, axes, keepdim, dtype),
    )[0]


def _cast_for_accumulation(x: Array, dtype: DType) -> Array:
    """`x` as `dtype`, unless the kernel can widen it on the way."""
    source = get_dtype(x)
    widens = is_float(source) and is_float(dtype) and source.itemsize < dtype.itemsize
    return x if widens else astype(x, dtype)


def _infer_reduce(
    x: Spec, reduction: Reduction, axes: tuple[int, ...], keepdim: bool, dtype: DType
) -> tuple[Spec]:
    if reduction.is_extremum:
        require_nonempty_axes(x, axes, reduction[1:])
    return (Spec(get_reduced_shape(x.shape, axes, keepdim), dtype),)


def _infer_aminmax(x: Spec, axes: tuple[int, ...], keepdim: bool) -> tuple[Spec, ...]:
    require_real(x, "aminmax")
    return (Spec(get_reduced_shape(x.shape, axes, keepdim), x.dtype),) * 2


def _plan_empty_sum(
    x: Spec, reduction: Reduction, axes: tuple[int, ...], keepdim: bool, dtype: DType
) -> Plan | None:
    if 0 not in x.shape:
        return None
    return plan_fill(get_reduced_shape(x.shape, axes, keepdim), reduction.get_identity(dtype))


def _plan_empty_aminmax(x: Spec, axes: tuple[int, ...], keepdim: bool) -> Plan | None:
    if 0 not in x.shape:
        return None
    shape = get_reduced_shape(x.shape, axes, keepdim)
    return plan_fill(
        shape, Reduction.AMIN.get_identity(x.dtype), Reduction.AMAX.get_identity(x.dtype)
    )


def _sum_vjp(
    context: BackwardContext, reduction: Reduction, axes: tuple[int, ...], *_: Any
) -> tuple[Array]:
    (grad,), (x,) = context.grads, context.operands
    if reduction is Reduction.MEAN:
        grad = divide_by_count(grad, math.prod(x.shape[k] for k in axes))
    grad = reshape(astype(grad, get_dtype(x)), get_reduced_shape(x.shape, axes, True))
    return (broadcast_to(grad, x.shape),)


def _extrema_vjp(context: BackwardContext, axes: tuple[int, ...]) -> tuple[Array, ...]:
    (x,) = context.operands
    kept_shape = get_reduced_shape(x.shape, axes, True)
    pairs = [
        pair for pair in zip(context.results, context.grads, strict=True) if pair[1] is not None
    ]
    operands = [reshape(array, kept_shape) for pair in pairs for array in pair]
    return apply(EXTREMUM_GRAD, (x, *operands, None, None)[:5], (axes,))


def _extremum_grad_vjp(context: BackwardContext, axes: tuple[int, ...]) -> list[Array]:
    x = context.operands[0]

    def compute_adjoint(extremum: Array) -> Array:
        ones = ones_like(extremum)
        (weights,) = apply(EXTREMUM_GRAD, (x, extremum, ones, None, None), (axes,))
        return sum(multiply(weights, context.grads[0]), axes, keepdim=True)

    return [
        compute_adjoint(context.operands[k - 1]) if k in (2, 4) and context.needs_grad[k] else None
        for k in range(5)
    ]


# `axes` is sorted and never empty. `dtype` is the default result dtype, or a wider float.
REDUCE_SUM = Primitive(
    "reduce_sum",
    _infer_reduce,
    vjp=_sum_vjp,
    empty_planner=_plan_empty_sum,
)
REDUCE_EXTREMUM = Primitive(
    "reduce_extremum",
    _infer_reduce,
    vjp=lambda context, reduction, axes, *_: _extrema_vjp(context, axes),
    saved_operands=(0,),
    saved_results=(0,),
)
AMINMAX = Primitive(
    "aminmax",
    _infer_aminmax,
    vjp=lambda context, axes, keepdim: _extrema_vjp(context, axes),
    saved_operands=(0,),
    saved_results=(0, 1),
    empty_planner=_plan_empty_aminmax,
)
# Operands: x, extremum, grad, and a second extremum and grad or two Nones, with `axes` kept at
# extent 1. The elements tied with an extremum share its grad equally; the two gradients add up.
EXTREMUM_GRAD = Primitive(
    "extremum_grad",
    infer_same,
    vjp=_extremum_grad_vjp,
    saved_operands=(0, 1, 3),
)
