"""Running a primitive on the memory of plain tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cuops.core import dispatch
from cuops.core.arrays import get_layout, is_cupy
from cuops.core.dispatch import MAX_PLANS_PER_PRIMITIVE, apply
from cuops.core.dtypes import as_dtype
from cuops.core.errors import make_index_error
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Layout
from cuops.interop.torch.memory import (
    StreamHandle,
    adopt_result,
    get_torch_dtype,
    load_cupy,
    use_torch_stream,
    view_as_array,
)

# Takes the array operands' addresses, each rounded down to 16 bytes.
type DirectPlan = Callable[[list[int]], tuple[torch.Tensor, ...] | None]

_NO_PLAN: tuple[None, list[int], bool, tuple[()]] = (None, [], False, ())
_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_get_stream_handle = functools.lru_cache(maxsize=256)(StreamHandle)


def run_primitive(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
) -> tuple[torch.Tensor, ...]:
    """The results as new tensors, with no gradient."""
    plan, addresses, *_ = find_direct_plan(primitive, operands, params)
    return (plan and plan(addresses)) or run_on_views(primitive, operands, params)


def find_direct_plan(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
) -> tuple[DirectPlan | None, list[int], bool, tuple[Array, ...]]:
    """The plan, its addresses, whether an operand requires a gradient, and the CuPy operands.

    There is no plan unless every array is plain CUDA memory.
    """
    key: list[Any] = [torch, params]
    addresses = []
    requires_grad = False
    arrays: tuple[Array, ...] = ()
    for x in operands:
        kind = type(x)
        if kind is _Tensor or kind is _Parameter:
            if not x.is_cuda:
                return _NO_PLAN
            requires_grad |= x.requires_grad
            try:
                address = x.data_ptr()
                key += (x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg(), address & 15)
            except RuntimeError:  # it is sparse or nested
                return _NO_PLAN
        elif x is None:
            key += (None,)
            continue
        elif kind is dispatch._cupy_array:
            arrays += (x,)
            data = x.data
            address = data.ptr
            key += (x.shape, x.strides, x.dtype, data.device_id, address & 15)
        elif isinstance(x, np.generic):
            key += (kind, x.tobytes())
            continue
        else:
            return _NO_PLAN
        addresses.append(address & -16)
    plans: dict[Any, Any] = primitive.plans
    plan = plans.get(signature := tuple(key))
    if plan is None:
        if torch.cuda.is_current_stream_capturing():
            return _NO_PLAN
        plan = _make_direct_plan(primitive, operands, params)
        if len(plans) >= MAX_PLANS_PER_PRIMITIVE:
            plans.clear()
        plan.saved_calls = {}  # type: ignore[attr-defined]  # filled by `EagerFunction`
        plans[signature] = plan
    return plan, addresses, requires_grad, arrays


def run_on_views(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
) -> tuple[torch.Tensor, ...]:
    arrays = [view_as_array(x) if isinstance(x, _Tensor) else x for x in operands]
    for array in arrays:
        if is_cupy(array):
            with use_torch_stream(array.data.device_id):
                return tuple(map(adopt_result, apply(primitive, arrays, params)))
    return tuple(map(adopt_result, apply(primitive, arrays, params)))


def _describe_operand(x: Array) -> Layout | np.generic | None:
    if isinstance(x, torch.Tensor):
        return Layout(tuple(x.shape), as_dtype(x.dtype), x.stride(), x.data_ptr() & 15)
    return get_layout(x) if is_cupy(x) else x


def _make_direct_plan(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
) -> DirectPlan:
    """A function that launches the plan's kernels, or returns None if views must be used."""
    cupy = load_cupy()
    from cuops.cuda.recording import record_plan  # it needs CuPy

    arrays = [x for x in operands if is_cupy(x)]
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    devices = {x.get_device() for x in tensors}
    device, *other_devices = devices | {x.data.device_id for x in arrays}
    is_misaligned = any(s % x.itemsize for x in arrays for s in (*x.strides, x.data.ptr))
    # Only a complex tensor can be lazily conjugated, which its key does not show.
    needs_views = any(x.is_complex() or x.is_neg() for x in tensors)
    if other_devices or is_misaligned or needs_views or not primitive.is_capturable:
        return lambda addresses: None
    with cupy.cuda.Device(device):
        recording = record_plan(primitive, list(map(_describe_operand, operands)), params, device)
    if recording is None:
        return lambda addresses: None
    allocations = [
        (shape, Layout.from_shape(shape, dtype).strides, get_torch_dtype(dtype))
        for shape, dtype in recording.allocations
    ]
    _, _, results, index_checks = recording
    launches: list[Any] = list(map(tuple, recording.launches))  # exact tuples unpack faster
    returns_all = results == list(range(len(allocations)))
    # These skip the dispatcher and the Python wrappers, as the code that Inductor generates does.
    allocate = torch._C._dynamo.guards._empty_strided_cuda
    get_device = torch._C._cuda_getDevice
    get_stream = torch._C._cuda_getCurrentRawStream

    def launch_kernels(addresses: list[int]) -> tuple[torch.Tensor, ...] | None:
        if get_device() != device or (index_checks and torch.cuda.is_current_stream_capturing()):
            return None
        buffers: tuple[torch.Tensor, ...] = ()
        for shape, strides, dtype in allocations:
            buffers += (tensor := allocate(shape, strides, dtype),)
            addresses.append(tensor.data_ptr())
        stream = _get_stream_handle(get_stream(device))
        for function, grid, block, template, shared_bytes, pointers in launches:
            arguments = template.copy()
            for index, buffer, offset in pointers:
                arguments[index] = addresses[buffer] + offset
            function(grid, block, tuple(arguments), shared_bytes, stream)
        for word, extent in index_checks:
            if value := buffers[word].item():
                raise make_index_error(value, extent)
        return buffers if returns_all else tuple([buffers[k] for k in results])

    return launch_kernels
