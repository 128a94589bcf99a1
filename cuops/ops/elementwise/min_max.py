"""The elementwise minimum and maximum of two arrays."""

from typing import Any

import numpy as np

from cuops.core.dispatch import apply
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Spec
from cuops.core.types import ArrayT, Scalar
from cuops.ops.arguments import accept_aliases, is_scalar, require_real
from cuops.ops.elementwise.promotion import promote_operands
from cuops.ops.fill import broadcast_scalar
from cuops.ops.outputs import store_output
from cuops.ops.shape import broadcast_shapes, sum_to_shape


@accept_aliases("input", "other")
def minimum(x: ArrayT | Scalar, y: ArrayT | Scalar, *, out: ArrayT | None = None) -> ArrayT:
    """The smaller of each pair of elements, or NaN if either is. A tie halves the gradient.

    Args:
        x: A real array or a number.
        y: A real array or a number, which broadcasts against `x`.
        out: An array to write the result into, or a `Tensor` to rebind to it.

    Returns:
        An array of the broadcast shape and the common dtype.

    Raises:
        ValueError: The shapes do not broadcast.
        TypeError: Both are numbers.

    Example:
        >>> cuops.minimum(np.array([1, 5]), 3)
        array([1, 3])
    """
    return store_output(_select_extremum(x, y, largest=False), out)


@accept_aliases("input", "other")
def maximum(x: ArrayT | Scalar, y: ArrayT | Scalar, *, out: ArrayT | None = None) -> ArrayT:
    """The larger of each pair of elements, or NaN if either is. A tie halves the gradient.

    Args:
        x: A real array or a number.
        y: A real array or a number, which broadcasts against `x`.
        out: An array to write the result into, or a `Tensor` to rebind to it.

    Returns:
        An array of the broadcast shape and the common dtype.

    Raises:
        ValueError: The shapes do not broadcast.
        TypeError: Both are numbers.

    Example:
        >>> cuops.maximum(np.array([1, 5]), 3)
        array([3, 5])
    """
    return store_output(_select_extremum(x, y, largest=True), out)


def _select_extremum(x: Any, y: Any, *, largest: bool) -> Array:
    if is_scalar(x) and is_scalar(y):
        raise TypeError("x or y must be an array or a tensor; both are numbers")
    x, y = promote_operands(x, y)
    x = broadcast_scalar(x, (), y) if isinstance(x, np.generic) else x
    y = broadcast_scalar(y, (), x) if isinstance(y, np.generic) else y
    return apply(ELEMENTWISE_EXTREMUM, (x, y), (largest,))[0]


def _infer_extremum(x: Spec, y: Spec, largest: bool) -> tuple[Spec]:
    require_real(x, "maximum" if largest else "minimum")
    return (Spec(broadcast_shapes(x.shape, y.shape), x.dtype),)


def _compute_extremum_grad(x: Array, y: Array, grad: Array, largest: bool) -> Array:
    return apply(ELEMENTWISE_EXTREMUM_GRAD, (x, y, grad), (largest,))[0]


def _extremum_vjp(context: BackwardContext, largest: bool) -> list[Array]:
    (grad,), (x, y) = context.grads, context.operands
    return [
        sum_to_shape(_compute_extremum_grad(operand, other, grad, largest), operand.shape)
        if is_needed
        else None
        for operand, other, is_needed in zip((x, y), (y, x), context.needs_grad, strict=True)
    ]


def _extremum_grad_vjp(context: BackwardContext, largest: bool) -> tuple[None, None, Array]:
    return (
        None,
        None,
        _compute_extremum_grad(context.operands[0], context.operands[1], context.grads[0], largest),
    )


# x and y have one dtype, and broadcast against each other.
ELEMENTWISE_EXTREMUM = Primitive(
    "elementwise_extremum",
    _infer_extremum,
    vjp=_extremum_vjp,
    is_elementwise=True,
    saved_operands=(0, 1),
)
# `grad` where x is the extremum, half of it on a tie and zero elsewhere, in the broadcast shape.
ELEMENTWISE_EXTREMUM_GRAD = Primitive(
    "elementwise_extremum_grad",
    lambda x, y, grad, largest: (grad,),
    vjp=_extremum_grad_vjp,
    saved_operands=(0, 1),
)
