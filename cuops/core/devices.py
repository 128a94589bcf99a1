"""The default device, and moving arrays between devices."""

import contextlib
import functools
import importlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from cuops.core.arrays import (
    CPU,
    collapse_broadcast,
    get_device_id,
    restore_broadcast,
    upload_array,
)
from cuops.core.context import active_trace, override_context
from cuops.core.spec import Array

_default_device: ContextVar[str | None] = ContextVar("chosen_device", default=None)


@functools.cache
def diagnose_gpu() -> str | None:
    """The reason that no GPU can be used, and what to install, or None if one works."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        if error.name == "cupy":
            return (
                "CuPy is not installed. Install cupy-cuda13x[ctk], or cupy-cuda12x[ctk] if "
                "nvidia-smi shows CUDA 12"
            )
        return _describe_missing_libraries(error)
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        major = cupy.cuda.driver.get_build_version() // 1000
        return (
            f"CuPy finds no NVIDIA driver or GPU that it can use ({error}). "
            f"Install a driver for CUDA {major} or later"
        )
    try:
        cupy.cuda.nvrtc.getVersion()
        # CuPy's own kernels include the toolkit's headers.
        cupy.zeros(1, np.float16).astype(np.float32)
    except (ImportError, OSError, RuntimeError, cupy.cuda.compiler.CompileException) as error:
        return _describe_missing_libraries(error)
    return None


def resolve_device(name: str | None) -> int:
    """The id of "cpu", "cuda" or "cuda:1", or of the default device for None."""
    if name is None:
        name = _default_device.get() or os.environ.get("CUOPS_DEVICE")
        device = resolve_device(name or ("cpu" if diagnose_gpu() else "cuda"))
        if trace := active_trace.get():
            trace.default_device = device
        return device
    if name == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::(\d+))?", name) if isinstance(name, str) else None
    if not match:
        raise ValueError(
            f'a device (or CUOPS_DEVICE) must be "cpu", "cuda" or "cuda:N", not {name!r}'
        )
    if problem := diagnose_gpu():
        raise RuntimeError(f"device {name!r} is not available: {problem}")
    runtime = importlib.import_module("cupy").cuda.runtime
    if match[1] and int(match[1]) >= runtime.getDeviceCount():
        raise ValueError(f"there is no {name}: CuPy sees {runtime.getDeviceCount()} GPUs")
    return int(match[1]) if match[1] else runtime.getDevice()


@contextlib.contextmanager
def device(name: str) -> Iterator[None]:
    """A `with` block inside which this thread's new tensors go to one device.

    Args:
        name: "cpu", "cuda" or "cuda:N".

    Raises:
        ValueError: `name` is not a device.
        RuntimeError: No GPU works; the message says why.

    Example:
        >>> with cuops.device("cpu"):
        ...     cuops.zeros([2]).device
        'cpu'
    """
    resolve_device(name)
    with override_context(_default_device, name):
        yield


def use_device(device: int) -> contextlib.AbstractContextManager[object]:
    if device == CPU:
        return contextlib.nullcontext()
    return importlib.import_module("cupy").cuda.Device(device)


def move_to_device(array: Array, device: int) -> Array:
    """A NumPy or CuPy array on `device`: a copy, unless it is there already."""
    source = get_device_id(array)
    if source == device:
        return array
    if source != CPU:
        # Between GPUs this goes through the host, which orders it after the source's stream.
        with use_device(source):
            array = restore_broadcast(collapse_broadcast(array).get(), array.shape)
    if device == CPU:
        return array
    with use_device(device):
        return upload_array(array)


def _describe_missing_libraries(error: Exception) -> str:
    cause = next((line for line in str(error).splitlines() if line.strip("= ")), "")
    return (
        f"CuPy is installed, but its CUDA libraries are missing ({cause.strip()}). "
        "Install CuPy with its [ctk] extra, as in cupy-cuda13x[ctk]"
    )
