"""Casts and copies."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from cuops.core.arrays import collapse_broadcast, get_device_id, restore_broadcast
from cuops.core.devices import move_to_device
from cuops.core.dispatch import HANDLERS, apply, get_concrete_array, validate_operand
from cuops.core.dtypes import (
    DType,
    as_dtype,
    get_dtype,
    is_bfloat16,
    is_complex,
    promote_dtypes,
    widen_dtype,
)
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.core.types import DTypeLike

_MIN_REPEATED_ELEMENTS = 4096


def astype(x: Array, dtype: DTypeLike) -> Array:
    """`x` cast to `dtype`, or `x` itself if it has that dtype."""
    x = validate_operand(x, "x")
    target = as_dtype(dtype)
    return x if get_dtype(x) == target else apply(ASTYPE, (x,), (target,))[0]


def get_common_dtype(operands: Sequence[Array]) -> DType:
    """NumPy's promotion, unless an operand's own library has another."""
    for x in operands:
        if (handler := HANDLERS.get(type(x))) and (dtype := handler.promote_dtypes(operands)):
            return dtype
    return functools.reduce(promote_dtypes, map(get_dtype, operands))


def copy_to_device(x: Array, device: int) -> Array:
    """`x` on a device. The gradient returns to the device of `x`."""
    source = get_device_id(get_concrete_array(x, "a tensor that changes device"))
    return x if source == device else apply(TO_DEVICE, (x,), (source, device))[0]


def materialize_array(x: Array, *, copy: bool = False) -> Array:
    """`x` with memory for every element: a copy if `copy`, or if it is a broadcast view."""
    return apply(MATERIALIZE, (x,), (copy,))[0]


def take_snapshot(x: Array) -> Array:
    """A copy in which broadcast axes stay broadcast."""
    return apply(SNAPSHOT, (x,))[0]


def plan_alias(xp: ModuleType, x: Layout, *params: object) -> Plan:
    return lambda array: (array,)


def _plan_astype(xp: ModuleType, x: Layout, dtype: DType) -> Plan:
    drops_imaginary = is_complex(x.dtype) and not is_complex(dtype) and dtype.kind != "b"
    # Neither library converts between bfloat16 and every other dtype directly.
    intermediate = widen_dtype(dtype) if is_bfloat16(dtype) else widen_dtype(x.dtype)
    is_indirect = any(map(is_bfloat16, (x.dtype, dtype))) and "f" not in x.dtype.kind + dtype.kind

    @np.errstate(all="ignore")
    def cast_array(array: Array) -> Array:
        array = normalize_bools(array.real if drops_imaginary else array)
        return (array.astype(intermediate) if is_indirect else array).astype(dtype)

    if 0 in x.strides:
        return lambda array: (restore_broadcast(cast_array(collapse_broadcast(array)), x.shape),)
    return lambda array: (cast_array(array),)


def normalize_bools(array: Array) -> Array:
    """For CuPy's kernels, which assume that a bool's byte is 0 or 1. NumPy's loops do not."""
    if array.dtype.kind != "b" or isinstance(array, np.ndarray | np.generic):
        return array
    return restore_broadcast(collapse_broadcast(array).view(np.uint8) != 0, array.shape)


def _plan_to_device(x: Any, source: int, target: int) -> Plan:
    return lambda array: (move_to_device(array, target),)


def _plan_materialize(xp: ModuleType, x: Layout, copy: bool) -> Plan:
    broadcast_axes = [k for k, n in enumerate(x.shape) if n > 1 and not x.strides[k]]

    def repeat_elements(array: Array) -> tuple[Array]:
        result = collapse_broadcast(array)
        for axis in reversed(broadcast_axes):
            result = result.repeat(x.shape[axis], axis)
        return (result,)

    # NumPy's `copy` of a broadcast is slow for short rows and bfloat16, but starts sooner.
    if xp is np and broadcast_axes and x.size >= _MIN_REPEATED_ELEMENTS:
        return repeat_elements
    if copy or 0 in x.strides or (xp is np and x.size == 1):  # NumPy marks any broadcast read-only
        return lambda array: (array.copy(),)
    return plan_alias(xp, x)


def _plan_snapshot(xp: ModuleType, x: Layout) -> Plan:
    def copy_bytes(array: Array) -> tuple[Array]:
        result = xp.ndarray(x.shape, x.dtype)
        result.data.copy_from_device_async(array.data, result.nbytes)
        return (result,)

    if xp is not np and x.is_contiguous:  # CuPy's `copy` takes several times the host time
        return copy_bytes
    if 0 in x.strides:
        return lambda array: (restore_broadcast(collapse_broadcast(array).copy(), x.shape),)
    return lambda array: (array.copy("K"),)


def infer_same(x: Spec, *_: object) -> tuple[Spec]:
    return (x,)


ASTYPE = Primitive(
    "astype",
    lambda x, dtype: (Spec(x.shape, dtype),),
    _plan_astype,
    vjp=lambda context, dtype: (astype(context.grads[0], get_dtype(context.operands[0])),),
    is_elementwise=True,
)
TO_DEVICE: Primitive = Primitive(
    "to_device",
    infer_same,
    vjp=lambda context, source, target: apply(TO_DEVICE, context.grads, (target, source)),
    empty_planner=_plan_to_device,  # it serves every call, so that empty results move too
    is_capturable=False,
)
MATERIALIZE = Primitive(
    "materialize", infer_same, _plan_materialize, lambda context, _: context.grads, may_alias=True
)
SNAPSHOT = Primitive("snapshot", infer_same, _plan_snapshot)
STOP_GRADIENT = Primitive("stop_gradient", infer_same, plan_alias, may_alias=True)
