"""Named results, and storing results through `out=`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cuops.core.arrays import format_device, get_device_id, shares_memory
from cuops.core.dispatch import (
    find_handler,
    get_concrete_array,
    is_concrete,
    is_operand,
    unwrap_operand,
    use_operand_stream,
    validate_operand,
)
from cuops.core.spec import Array, Shape
from cuops.core.types import DeviceArray


class ValuesIndices[T](NamedTuple):
    values: T
    indices: T


class MinMax[T](NamedTuple):
    min: T
    max: T


def store_output(result: Array, out: Array | None) -> Array:
    if out is None:
        return result
    _prepare_store(out, result)()
    return out


def store_output_pair(pair: Any, out: Any) -> Any:
    if out is None:
        return pair
    if not isinstance(out, list | tuple) or len(out) != 2:
        raise TypeError("out must be a list or tuple of two arrays or tensors, one per result")
    # Both are validated before either is written.
    stores = [_prepare_store(*each) for each in zip(out, pair, strict=True)]
    if out[0] is out[1] or (
        all(map(is_concrete, out)) and shares_memory(*map(unwrap_operand, out))
    ):
        raise ValueError("out[0] and out[1] must not share memory")
    for store in stores:
        store()
    return type(pair)(*out)


def require_same_layout(target: DeviceArray, result: DeviceArray) -> None:
    """Check that `result` can be copied into `target`."""
    if target.shape != result.shape or target.dtype.type != result.dtype.type:
        raise ValueError(
            f"out is {target.dtype} of shape {target.shape}, "
            f"but the result is {result.dtype} of shape {result.shape}"
        )
    if get_device_id(target) != get_device_id(result):
        raise ValueError(
            f"out is on {format_device(get_device_id(target))}, "
            f"but the result is on {format_device(get_device_id(result))}"
        )
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ValueError(f"out must be writable, got a read-only array of shape {target.shape}")
    reject_broadcast_output(target.shape, target.strides)


def reject_broadcast_output(shape: Shape, strides: tuple[int, ...]) -> None:
    axes = zip(shape, strides, strict=True)
    if any(not stride and extent > 1 for extent, stride in axes) and 0 not in shape:
        raise ValueError(f"out must not be a broadcast view, got strides {strides} for {shape}")


def _prepare_store(target: Any, result: Array) -> Callable[[], object]:
    if not is_operand(target):
        raise TypeError(f"out must be an array or a tensor, not {type(target).__name__}")
    if handler := find_handler(target):
        return handler.prepare_store(target, result)
    target = validate_operand(target, "out")
    array = get_concrete_array(result, "a result stored in an array")
    require_same_layout(target, array)
    return functools.partial(_copy_into, target, array)


def _copy_into(target: Array, result: Array) -> None:
    with use_operand_stream(target):
        target[...] = result
