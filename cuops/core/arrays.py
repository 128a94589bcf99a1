"""Queries and copies that treat NumPy and CuPy arrays alike."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from cuops.core.dtypes import as_dtype
from cuops.core.spec import Array, Layout
from cuops.core.types import DeviceArray

CPU = -1  # as a device id


def is_cupy(value: object) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def get_array_module(array: object) -> ModuleType:
    """`cupy` for a CuPy array, and `numpy` for anything else."""
    return sys.modules["cupy"] if is_cupy(array) else np


def get_device_id(array: Array) -> int:
    return array.data.device_id if is_cupy(array) else CPU


def get_address(array: Array) -> int:
    return array.data.ptr if is_cupy(array) else array.ctypes.data


def format_device(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def get_layout(x: DeviceArray) -> Layout:
    strides = tuple(stride // x.itemsize for stride in x.strides)
    return Layout(x.shape, x.dtype, strides, get_address(x) % 16 if is_cupy(x) else 0)


def collapse_broadcast(x: Array) -> Array:
    """A view with each broadcast axis cut to one element."""
    return x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]


def restore_broadcast(collapsed: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `collapse_broadcast`, for a copy of its result."""
    is_whole = collapsed.shape == shape
    return collapsed if is_whole else get_array_module(collapsed).broadcast_to(collapsed, shape)


def upload_array(x: Array) -> Array:
    """A NumPy array on the current GPU. A broadcast element is transferred once."""
    collapsed = np.asarray(collapse_broadcast(x), as_dtype(x.dtype), order="C")
    return restore_broadcast(sys.modules["cupy"].asarray(collapsed), x.shape)


def shares_memory(first: DeviceArray, second: DeviceArray) -> bool:
    """Whether two arrays have a byte in common. NumPy decides it from their addresses alone."""

    def describe_addresses(x: DeviceArray) -> Array:
        interface = {"shape": x.shape, "strides": x.strides, "typestr": f"V{x.itemsize}"}
        interface |= {"data": (get_address(x), True), "version": 3}  # type: ignore[dict-item]
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    if not first.size or not second.size or get_device_id(first) != get_device_id(second):
        return False
    return np.shares_memory(describe_addresses(first), describe_addresses(second))
