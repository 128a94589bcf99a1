"""Type promotion of arrays and scalars."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuops.core import dtypes
from cuops.core.dim import Dim
from cuops.core.dispatch import HANDLERS, validate_operand
from cuops.core.dtypes import DType, get_dtype, is_complex, is_inexact
from cuops.ops.arguments import as_scalar, is_scalar, is_symbolic
from cuops.ops.cast import astype
from cuops.ops.fill import make_extent_array


def promote_operands(*values: Any, inexact: bool = False, precise: bool = False) -> Sequence[Any]:
    """Operands in their common dtype. A number widens the kind of an array, never its size.

    If `precise`, a number beside a half type is float32, so that the result is rounded only once.
    """
    kinds = list(map(_get_kind, values))
    dtype = _get_common_dtype(inexact, *kinds)
    for value in values if len(set(kinds)) > 1 or inexact else ():
        if handler := HANDLERS.get(type(value)):
            dtype = handler.promote_dtypes(values, inexact=inexact) or dtype
    converted = list(values)
    for k, kind in enumerate(kinds):
        if kind is Dim:
            like = next(
                v for v, other in zip(values, kinds, strict=True) if not isinstance(other, type)
            )
            converted[k] = make_extent_array(values[k], dtype, like)
        elif isinstance(kind, type):
            scalar_dtype = dtypes.widen_dtype(dtype) if precise else dtype
            converted[k] = as_scalar(values[k], scalar_dtype, "a number")
        elif kind is not dtype:
            converted[k] = astype(values[k], dtype)
    return converted


def _get_kind(value: Any) -> Any:
    if is_scalar(value):
        return type(value)
    return Dim if is_symbolic(value) else get_dtype(validate_operand(value, "an operand"))


@functools.lru_cache(maxsize=1024, typed=True)
def _get_common_dtype(inexact: bool, *kinds: DType | type) -> DType:
    """Arrays are given by their dtypes, and numbers by their types."""
    numbers = [kind for kind in kinds if isinstance(kind, type)]
    array_dtypes = [kind for kind in kinds if not isinstance(kind, type)]
    array_dtypes = array_dtypes or [
        np.dtype(kind) for kind in numbers if issubclass(kind, np.generic)
    ]
    default = dtypes.float32 if float in numbers else dtypes.bool_
    dtype = functools.reduce(dtypes.promote_dtypes, array_dtypes) if array_dtypes else default
    for number in (dtypes.int64 if kind is Dim else _get_scalar_dtype(kind) for kind in numbers):
        if is_complex(number):
            dtype = dtypes.promote_dtypes(dtypes.get_mean_dtype(dtype), dtypes.complex64)
        elif is_inexact(number):
            dtype = dtypes.get_mean_dtype(dtype)
        elif dtype == dtypes.bool_ != number:
            dtype = dtypes.int64
    return dtypes.get_mean_dtype(dtype) if inexact else dtype


def _get_scalar_dtype(kind: type) -> DType:
    """Subclasses, such as an `IntEnum`, count as their base."""
    return np.dtype(next(base for base in (kind, *kind.__mro__) if np.dtype(base) != np.object_))
