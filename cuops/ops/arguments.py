"""Turning what users pass into the operands and params of a primitive."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cuops.core.dim import Dim
from cuops.core.dispatch import get_concrete_array, is_operand, validate_operand
from cuops.core.dtypes import DType, int64, is_complex, is_inexact, is_integer
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Shape, Spec
from cuops.core.types import Axes

_REDUCTIONS = {reduction.value: reduction for reduction in Reduction}
_SCALARS = (int, float, complex, np.generic)
_ALIASES = {"input": "x", "dim": "axis", "keepdims": "keepdim", "other": "y"}
_COUNTERPARTS = {"input": "x", "dim": "axis", "x": "input", "axis": "dim"}


def accept_aliases[**P, R](
    *aliases: str, refuse: tuple[str, ...] = (), twin: str = ""
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator that accepts PyTorch's or NumPy's keywords, which are keys of `_ALIASES`.

    A function whose namesake in the other API style has other results must `refuse` that style's
    keywords; the error names this `twin`.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        special = frozenset([*aliases, *refuse])
        positional_names = tuple(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            if kwargs and not special.isdisjoint(kwargs):
                for keyword in sorted(special.intersection(kwargs)):
                    if keyword in refuse:
                        raise TypeError(
                            f"{function.__name__}() takes {_COUNTERPARTS[keyword]!r}, "
                            f"not {keyword!r}; did you mean {twin}?"
                        )
                    name = _ALIASES[keyword]
                    if name in kwargs or name in positional_names[: len(args)]:
                        raise TypeError(
                            f"{function.__name__}() got {name!r} and its alias {keyword!r}"
                        )
                    kwargs[name] = kwargs.pop(keyword)
            return function(*args, **kwargs)

        if aliases and function.__doc__:
            listed = ", ".join(f"`{alias}` for `{_ALIASES[alias]}`" for alias in aliases)
            docstring = f"{inspect.cleandoc(function.__doc__)}\n\nAliases:\n    {listed}."
            call_function.__doc__ = function.__doc__ = docstring
        return call_function

    return decorate


def as_int(value: Any, name: str) -> int:
    """An int, or the value of a 0-d integer array or tensor on any device."""
    if is_operand(value) and not value.ndim:
        array = get_concrete_array(value, name)
        require_integer(array.dtype, name)
        return array.item()
    if isinstance(value, bool) or not (isinstance(value, int | np.integer) or is_symbolic(value)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def as_extent(value: Any, name: str) -> Any:
    """Like `as_int`, but a symbolic size stays symbolic."""
    return value if type(value) is int or is_symbolic(value) else as_int(value, name)


def is_symbolic(value: object) -> bool:
    """Whether `value` is a size that cuops or PyTorch is tracing."""
    return type(value) is Dim or type(value) is getattr(sys.modules.get("torch"), "SymInt", None)


def as_axis(axis: Any, ndim: int) -> int:
    """One axis, counted from the front. A 0-d array has the axis 0."""
    if type(axis) is not int:
        axis = as_int(axis, "an axis")
    rank = ndim or 1
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for an array of {ndim} dimensions")
    return axis % rank


def as_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    """The sorted axes of a reduction: all for None or `[]`, and none for `()`."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int:
        return (as_axis(axis, ndim),)[:ndim]
    listed: list[Any] = []
    for item in axis if isinstance(axis, list | tuple | range) else (axis,):
        is_array = is_operand(item)
        listed += get_concrete_array(item, "an axis").ravel().tolist() if is_array else (item,)
    axes = sorted(as_axis(item, ndim) for item in listed)
    if len(set(axes)) < len(axes):
        raise ValueError(f"an axis is repeated in {listed}")
    return tuple(axes[:ndim] if axes or isinstance(axis, tuple) else range(ndim))


def as_shape(shape: Any) -> Shape:
    """Extents as a tuple, which may hold symbolic sizes and -1."""
    extents = shape if isinstance(shape, (tuple, list)) else (shape,)
    return tuple([n if type(n) is int else as_extent(n, "an extent") for n in extents])


def as_indices(indices: Any, name: str) -> Array:
    """An operand, or an array made from nested lists."""
    if isinstance(indices, (list, tuple, range)):
        reject_masked_items(indices, name)
        array = np.array(indices)
        if not array.size:
            return array.astype(int64)
        return np.array(indices, object) if _is_lossy_conversion(indices, array) else array
    return validate_operand(indices, name)


def _is_lossy_conversion(items: Sequence[Any], array: np.ndarray) -> bool:
    """Whether promoting `items` to one dtype changed a value, which could merge distinct keys.

    NumPy converts the NaN of `["a", nan]` to a string, and `[2**53 + 1, 0.5]` to floats.
    """
    if array.dtype.kind not in "fSU" or array.ndim != 1:
        return False
    pairs = zip(items, array.tolist(), strict=True)
    return any(converted == converted and converted != item for item, converted in pairs)


def reject_masked_items(data: object, name: str) -> None:
    """`np.array` would drop the mask of an array inside nested lists."""
    if "numpy.ma" not in sys.modules or not isinstance(data, list | tuple):
        return
    kinds = set(map(type, data))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        raise TypeError(f"{name} holds a masked array, whose mask cuops would ignore; fill it")
    if any(issubclass(kind, list | tuple) for kind in kinds):
        for item in data:
            reject_masked_items(item, name)


def is_scalar(value: object) -> bool:
    return isinstance(value, _SCALARS)


def as_scalar(value: Any, dtype: DType, name: str) -> np.generic:
    """A number as `dtype`, which must be able to hold it."""
    if type(value) is dtype.type:
        return value
    if type(value) in (int, float) and -6e4 < value < 6e4 and is_inexact(dtype):  # cannot overflow
        return dtype.type(value)
    if not is_scalar(value):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    value = value.item() if isinstance(value, np.generic) else value
    try:
        with np.errstate(over="ignore"):
            scalar = dtype.type(float(value) if type(value) is int and is_inexact(dtype) else value)
        if is_inexact(dtype) or scalar == value:
            return scalar
    except (OverflowError, ValueError):
        pass
    raise ValueError(f"{name} is {value}, which {dtype} cannot hold")


def parse_index_mode(mode: object) -> bool:
    """Whether an index out of range raises."""
    if mode not in ("raise", "drop"):
        raise ValueError(f'mode must be "raise" or "drop", not {mode!r}')
    return mode == "raise"


def as_reduction(reduce: object) -> Reduction:
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(Reduction)}, not {reduce!r}")
    return _REDUCTIONS[reduce]


def require_real(x: Spec, op_name: str) -> None:
    if is_complex(x.dtype):
        raise TypeError(f"{op_name} needs real values, not {x.dtype}")


def require_integer(dtype: DType, name: str) -> None:
    if not is_integer(dtype):
        raise TypeError(f"{name} must hold integers, not {dtype}")
