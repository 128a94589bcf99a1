"""Elementwise arithmetic and comparisons, which NumPy and CuPy compute."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from cuops.core import dtypes
from cuops.core.dispatch import apply, validate_operand
from cuops.core.dtypes import DType, get_dtype, is_complex, is_inexact
from cuops.core.primitive import BackwardContext, Primitive
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.core.types import ArrayT, Scalar
from cuops.ops.arguments import is_scalar, is_symbolic
from cuops.ops.cast import astype, normalize_bools
from cuops.ops.elementwise.promotion import promote_operands
from cuops.ops.shape import broadcast_shapes, sum_to_shape


def add(x: Any, y: Any) -> Array:
    return _apply_elementwise(ADD, *promote_operands(x, y, precise=True))


def subtract(x: Any, y: Any) -> Array:
    return _apply_elementwise(SUBTRACT, *promote_operands(x, y, precise=True))


def multiply(x: Any, y: Any) -> Array:
    return _apply_elementwise(MULTIPLY, *promote_operands(x, y, precise=True))


def divide(x: Any, y: Any) -> Array:
    return _apply_elementwise(DIVIDE, *promote_operands(x, y, inexact=True, precise=True))


def power(x: Any, y: Any) -> Array:
    return _apply_elementwise(POWER, *promote_operands(x, y, precise=True))


def negative(x: Array) -> Array:
    return _apply_elementwise(NEGATIVE, x)


def abs(x: ArrayT) -> ArrayT:
    """The absolute value of each element. Its gradient at zero is zero.

    Args:
        x: A real or complex array.

    Returns:
        An array like `x`; real for complex input.

    Raises:
        TypeError: `x` is not an array or a tensor.

    Example:
        >>> cuops.abs(np.array([-2, 3]))
        array([2, 3])
    """
    return _apply_elementwise(ABSOLUTE, validate_operand(x, "x"))


def exp(x: ArrayT) -> ArrayT:
    """e to the power of each element.

    Args:
        x: A real or complex array.

    Returns:
        An array like `x`; float64 for bool and integers.

    Raises:
        TypeError: `x` is not an array or a tensor.

    Example:
        >>> cuops.exp(np.array([0]))
        array([1.])
    """
    return _apply_elementwise(EXP, as_inexact(x))


def log(x: ArrayT) -> ArrayT:
    """The natural logarithm of each element.

    Args:
        x: A real or complex array.

    Returns:
        An array like `x`; float64 for bool and integers.

    Raises:
        TypeError: `x` is not an array or a tensor.

    Example:
        >>> cuops.log(np.array([1, 0]))
        array([  0., -inf])
    """
    return _apply_elementwise(LOG, as_inexact(x))


def sqrt(x: ArrayT) -> ArrayT:
    """The square root of each element.

    Args:
        x: A real or complex array.

    Returns:
        An array like `x`; float64 for bool and integers.

    Raises:
        TypeError: `x` is not an array or a tensor.

    Example:
        >>> cuops.sqrt(np.array([4, 9]))
        array([2., 3.])
    """
    return _apply_elementwise(SQRT, as_inexact(x))


def where(condition: ArrayT, x: ArrayT | Scalar, y: ArrayT | Scalar) -> ArrayT:
    """`x` where `condition` is true, and `y` elsewhere.

    Args:
        condition: A bool array.
        x: An array or a number.
        y: An array or a number.

    Returns:
        An array of the broadcast shape, and the common dtype of `x` and `y`.

    Raises:
        TypeError: `condition` is not bool.
        ValueError: The shapes do not broadcast.

    Example:
        >>> cuops.where(np.array([True, False]), np.array([1, 2]), -1)
        array([ 1, -1])
    """
    condition = validate_operand(condition, "condition")
    if get_dtype(condition) != dtypes.bool_:
        raise TypeError(f"where: condition must be bool, not {get_dtype(condition)}")
    return _apply_elementwise(WHERE, condition, *promote_operands(x, y))


def compare(relation: str, x: Any, y: Any) -> Array:
    """Apply one of NumPy's comparisons, by name."""
    try:
        x, y = promote_operands(x, y)
    except ValueError:  # an integer beyond the array's dtype still has an answer
        x, y = promote_operands(x, y, inexact=True)
    return _apply_elementwise(COMPARISONS[relation], x, y)


def apply_bitwise(name: str, *operands: Any) -> Array:
    promoted = promote_operands(*operands)
    if is_inexact(get_dtype(promoted[0])):
        raise TypeError(f"{name} needs bool or integers, not {get_dtype(promoted[0])}")
    return _apply_elementwise(BITWISE[name], *promoted)


def conjugate(x: Any) -> Array:
    return _apply_elementwise(CONJUGATE, x) if is_complex(get_dtype(x)) else x


def divide_by_count(x: Array, count: Any) -> Array:
    """`x / count`, rounded once. A count may be too large for a half type."""
    wide = dtypes.widen_dtype(get_dtype(x))
    if not is_scalar(count) and not is_symbolic(count):
        count = astype(count, wide)
    return astype(divide(astype(x, wide), count), get_dtype(x))


def divide_toward_zero(x: Array, count: Any) -> Array:
    """Integers divided by a count, as C divides them."""
    x, count = promote_operands(x, count)
    quotient = _apply_elementwise(FLOOR_DIVIDE, x, count)
    rounded_away = compare("not_equal", multiply(quotient, count), x)
    return add(quotient, apply_bitwise("bitwise_and", rounded_away, compare("less", x, 0)))


def as_inexact(x: Array) -> Array:
    x = validate_operand(x, "x")
    return astype(x, dtypes.get_mean_dtype(get_dtype(x)))


def _apply_elementwise(primitive: Primitive, *operands: Any) -> Any:
    result = apply(primitive, operands)[0]
    # Numbers alone give a number, which can then meet an array on any device.
    is_number = isinstance(operands[0], np.generic) and isinstance(operands[-1], np.generic)
    return result[()] if is_number else result


def _define_elementwise(
    name: str,
    partials: Sequence[Callable[..., Array] | None] = (),
    result_dtype: Callable[[DType], DType] = lambda dtype: dtype,
    *,
    refuses_bool: bool = False,
    **saved: Any,
) -> Primitive:
    """The primitive for `xp.<name>`. `partials[k](grad, result, *operands)` is a gradient."""

    def infer_result(*operands: Any) -> tuple[Spec]:
        dtype = _get_value_dtype(operands)
        if refuses_bool and dtype == dtypes.bool_:
            raise TypeError(f"{name} is not defined for bool; cast to a number type first")
        return (Spec(broadcast_shapes(*(x.shape for x in operands)), result_dtype(dtype)),)

    def plan_ufunc(xp: ModuleType, *operands: Layout) -> Plan:
        (result,), function = infer_result(*operands), getattr(xp, name)

        def call_ufunc(*arrays: Any) -> tuple[Array]:
            return (xp.asarray(function(*arrays), result.dtype),)

        def call_in_float32(*arrays: Any) -> tuple[Array]:
            out = xp.empty(*result)
            return (function(*arrays, out=out, dtype=dtypes.float32, casting="unsafe"),)

        chosen = call_in_float32 if operands[-1].dtype != operands[-2:][0].dtype else call_ufunc
        if xp is np:
            return np.errstate(all="ignore")(chosen)
        if operands[-1].dtype == dtypes.bool_:
            return lambda *arrays: chosen(*map(normalize_bools, arrays))
        return chosen

    def compute_grads(context: BackwardContext) -> list[Array]:
        args = (context.grads[0], context.results[0], *context.operands)
        return [
            sum_to_shape(partial(*args), x.shape) if partial and is_needed else None
            for partial, x, is_needed in zip(
                partials, context.operands, context.needs_grad, strict=True
            )
        ]

    return Primitive(
        name,
        infer_result,
        vjp=compute_grads if partials else None,
        generic_planner=plan_ufunc,
        is_elementwise=True,
        **saved,
    )


def _get_value_dtype(operands: Sequence[Spec]) -> DType:
    """The dtype of the last two operands; the narrower, if one is a float32 number."""
    return min((x.dtype for x in operands[-2:]), key=lambda dtype: dtype.itemsize)


def _multiply_by_derivative(grad: Array, derivative: Any) -> Array:
    return multiply(grad, conjugate(derivative))


def _compute_power_base_grad(grad: Array, result: Array, x: Any, y: Any) -> Array:
    # The derivative of x ** 0 is zero, but 0 * x ** -1 would be NaN at x = 0.
    if is_scalar(y):
        return _multiply_by_derivative(grad, multiply(y, power(x, subtract(y, 1) if y else y)))
    singular = apply_bitwise("bitwise_and", compare("equal", x, 0), compare("equal", y, 0))
    return _multiply_by_derivative(grad, multiply(y, power(x, where(singular, 0, subtract(y, 1)))))


def _compute_power_exponent_grad(grad: Array, result: Array, x: Any, y: Any) -> Array:
    # 0 ** y is flat, so its logarithm must not enter.
    return _multiply_by_derivative(
        grad, multiply(result, _apply_elementwise(LOG, add(x, compare("equal", x, 0))))
    )


def _compute_absolute_grad(grad: Array, result: Array, x: Array) -> Array:
    if is_complex(get_dtype(x)):
        return multiply(grad, divide(x, add(result, compare("equal", result, 0))))
    return where(compare("equal", x, 0), 0, where(compare("less", x, 0), negative(grad), grad))


ADD = _define_elementwise("add", [lambda g, *_: g, lambda g, *_: g])
SUBTRACT = _define_elementwise(
    "subtract", [lambda g, *_: g, lambda g, *_: negative(g)], refuses_bool=True
)
MULTIPLY = _define_elementwise(
    "multiply",
    [
        lambda g, r, x, y: _multiply_by_derivative(g, y),
        lambda g, r, x, y: _multiply_by_derivative(g, x),
    ],
    is_bilinear=True,
)
DIVIDE = _define_elementwise(
    "divide",
    [
        lambda g, r, x, y: divide(g, conjugate(y)),
        lambda g, r, x, y: negative(_multiply_by_derivative(g, divide(r, y))),
    ],
    saved_operands=(1,),
    saved_results=(0,),
)
FLOOR_DIVIDE = _define_elementwise("floor_divide")
POWER = _define_elementwise(
    "power",
    [_compute_power_base_grad, _compute_power_exponent_grad],
    refuses_bool=True,
    saved_operands=(0, 1),
    saved_results=(0,),
)
NEGATIVE = _define_elementwise("negative", [lambda g, *_: negative(g)], refuses_bool=True)
CONJUGATE = _define_elementwise("conjugate", [lambda g, *_: conjugate(g)])
ABSOLUTE = _define_elementwise(
    "absolute",
    [_compute_absolute_grad],
    dtypes.get_real_dtype,
    saved_operands=(0,),
    saved_results=(0,),
)
EXP = _define_elementwise(
    "exp", [lambda g, r, x: _multiply_by_derivative(g, r)], saved_results=(0,)
)
LOG = _define_elementwise("log", [lambda g, r, x: divide(g, conjugate(x))], saved_operands=(0,))
SQRT = _define_elementwise(
    "sqrt", [lambda g, r, x: divide(g, conjugate(add(r, r)))], saved_results=(0,)
)
WHERE = _define_elementwise(
    "where",
    [None, lambda g, r, c, *_: where(c, g, 0), lambda g, r, c, *_: where(c, 0, g)],
    saved_operands=(0,),
)
COMPARISONS = {
    name: _define_elementwise(name, result_dtype=lambda _: dtypes.bool_)
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
}
BITWISE = {
    name: _define_elementwise(name)
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
}
