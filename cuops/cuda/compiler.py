"""Compiling one specialisation of a kernel template, once per device."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import cupy
import numpy as np
from fastrlock.rlock import FastRLock

from cuops.core.dtypes import DType, is_bfloat16
from cuops.cuda.source import read_source

# Called as `kernel((blocks,), (threads,), args, shared_bytes)`, on the current stream. A Python
# int arrives as `i64`, an array or None as a pointer, and a `np.void` as a struct.
type Kernel = Callable[..., None]


class LaunchRecorder(Protocol):
    def wrap_kernel(self, kernel: Kernel) -> Kernel: ...
    def record_memset(self, memory: cupy.cuda.MemoryPointer, nbytes: int) -> None: ...


active_recorder: ContextVar[LaunchRecorder | None] = ContextVar("active_recorder", default=None)
_kernels: dict[tuple[int, str, str], Any] = {}
_lock = FastRLock()


def get_cuda_type(dtype: DType) -> str:
    """The name of a real dtype in `thread/types.cuh`."""
    if dtype.kind == "b":
        return "bool"
    return "bf16" if is_bfloat16(dtype) else f"{dtype.kind}{8 * dtype.itemsize}"


def format_template(name: str, *arguments: DType | bool | int | str) -> str:
    """A C++ template instance: `format_template("Sum", float32)` is `Sum<f32>`."""
    return f"{name}<{', '.join(map(_format_argument, arguments))}>" if arguments else name


def load_kernel(
    file: str, name: str, *arguments: DType | bool | int | str, shared_bytes: int = 0
) -> Kernel:
    """`name<arguments>` from a `.cu` file, allowed up to `shared_bytes` of dynamic memory."""
    kernel = _load_instance(file, format_template(name, *arguments), shared_bytes)
    recorder = active_recorder.get()
    return recorder.wrap_kernel(kernel) if recorder else kernel


def _format_argument(argument: DType | bool | int | str) -> str:
    if isinstance(argument, np.dtype):
        return get_cuda_type(argument)
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


def _load_instance(file: str, instance: str, shared_bytes: int) -> Kernel:
    key = (cupy.cuda.runtime.getDevice(), file, instance)
    with _lock:
        if key not in _kernels:
            module = cupy.RawModule(code=read_source(file), name_expressions=[instance])
            _kernels[key] = module.get_function(instance)
        kernel = _kernels[key]
        if shared_bytes and shared_bytes > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = shared_bytes
        # The inner function skips RawKernel's device lookup on each launch.
        return kernel.kernel
