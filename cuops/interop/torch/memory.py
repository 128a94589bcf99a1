"""Sharing memory and streams with PyTorch."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from cuops.core.arrays import collapse_broadcast
from cuops.core.devices import resolve_device
from cuops.core.dtypes import DType, as_dtype, is_bfloat16
from cuops.core.spec import Array


@functools.cache
def get_torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def view_as_array(tensor: torch.Tensor) -> Array:
    """A NumPy or CuPy view of a tensor. On a GPU, use it inside `use_torch_stream`."""
    if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"cuops needs a dense CPU or CUDA tensor, not {tensor.layout} on {tensor.device}"
        )
    dtype = as_dtype(tensor.dtype)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_cuda:
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        return load_cupy().ndarray(tensor.shape, dtype, _make_pointer(tensor.detach()), strides)
    # Unlike `tensor.numpy()`, DLPack leaves the storage resizable. NumPy cannot import bfloat16.
    if is_bfloat16(dtype):
        return np.from_dlpack(_HostExporter(tensor.detach().view(torch.int16))).view(dtype)
    return np.from_dlpack(_HostExporter(tensor))


class _HostExporter:
    """DLPack for a CPU tensor, without the checks that make `Tensor.__dlpack__` slow."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, /, *, stream: Any = None, **_: Any) -> Any:
        return torch._C._to_dlpack_versioned(self._tensor)


def view_as_tensor(array: Array) -> torch.Tensor:
    """A tensor over the memory of an array, or over a copy if PyTorch cannot describe it."""
    dtype = as_dtype(array.dtype)
    is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    if (
        is_read_only
        or array.dtype != dtype
        or any(s < 0 or s % dtype.itemsize for s in array.strides)
    ):
        return view_as_tensor(collapse_broadcast(array).astype(dtype, order="C")).expand(
            array.shape
        )
    if is_bfloat16(dtype):
        return view_as_tensor(array.view(np.int16)).view(torch.bfloat16)
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    return torch.from_dlpack(array.__dlpack__(stream=-1))  # -1: already on the right stream


def adopt_result(array: Array) -> torch.Tensor:
    """An ordinary tensor of PyTorch's allocator, for a result made inside `use_torch_stream`."""
    if type(array) is np.ndarray and array.flags.carray and array.dtype.isbuiltin == 1:
        return torch.from_numpy(array).clone()  # NumPy's memory could not be resized
    block = None if isinstance(array, np.ndarray) else getattr(array.data.mem, "block", None)
    if block is None or any(stride < 0 for stride in array.strides):
        tensor = view_as_tensor(collapse_broadcast(array) if array.size else array).clone()
        return tensor if tensor.shape == array.shape else tensor.expand(array.shape)
    offset = (array.data.ptr - block.data_ptr()) // array.itemsize
    strides = [stride // array.itemsize for stride in array.strides]
    tensor = block.new_empty(0, dtype=get_torch_dtype(array.dtype))
    return tensor.set_(block.untyped_storage(), offset, array.shape, strides)


def share_array(tensor: torch.Tensor) -> Array:
    """A view of a tensor that is safe to use on CuPy's current stream."""
    if not tensor.is_cuda:
        with suspend_transforms():
            return view_as_array(tensor)
    cuda = load_cupy().cuda
    with suspend_transforms(), use_torch_stream(tensor.device.index):
        array = view_as_array(tensor)
        torch_stream = cuda.get_current_stream()
    with array.device:
        if cuda.get_current_stream().ptr != torch_stream.ptr:
            cuda.get_current_stream().wait_event(torch_stream.record())
    return array


@contextlib.contextmanager
def use_torch_stream(device: int) -> Iterator[None]:
    """Have CuPy use PyTorch's current stream and its allocator on a GPU."""
    cuda = load_cupy().cuda
    stream = cuda.Stream.from_external(StreamHandle(torch.cuda.current_stream(device).cuda_stream))
    with cuda.Device(device), stream, cuda.using_allocator(functools.partial(_allocate, device)):
        yield


@contextlib.contextmanager
def suspend_transforms() -> Iterator[None]:
    """A context in which PyTorch makes real tensors, even while it traces."""
    with torch._C._DisableFuncTorch():
        has_modes = torch._C._len_torch_dispatch_stack()
        with _disable_current_modes() if has_modes else contextlib.nullcontext():
            yield


class StreamHandle(NamedTuple):
    """A CUDA stream, as CuPy's launches and the CUDA stream protocol describe one."""

    ptr: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


@functools.cache
def load_cupy() -> Any:
    resolve_device("cuda")
    return importlib.import_module("cupy")


@functools.cache
def _get_memory_class() -> Any:
    """`UnownedMemory` with a `block` attribute: the tensor that cuops allocated, if it did."""
    return type("TorchMemory", (load_cupy().cuda.UnownedMemory,), {"block": None})


def _make_pointer(tensor: torch.Tensor) -> Any:
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    memory = _get_memory_class()(
        tensor.data_ptr(), max(size, 0) if tensor.numel() else 0, tensor, tensor.device.index
    )
    return load_cupy().cuda.MemoryPointer(memory, 0)


def _allocate(device: int, size: int) -> Any:
    # Two caching allocators on one GPU would each hold memory that the other needs.
    with suspend_transforms():
        pointer = _make_pointer(block := torch.empty(size, dtype=torch.uint8, device=device))
    pointer.mem.block = block
    return pointer
