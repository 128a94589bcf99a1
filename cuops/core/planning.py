"""Making a plan for concrete arrays: the slow path behind the plan cache."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cuops.core.arrays import (
    CPU,
    collapse_broadcast,
    format_device,
    get_array_module,
    get_device_id,
    get_layout,
    is_cupy,
    restore_broadcast,
    upload_array,
)
from cuops.core.dtypes import as_dtype
from cuops.core.primitive import Planner, Primitive
from cuops.core.spec import Array, Layout, Plan, Spec

# No device has this much memory. Below it, no workspace size can overflow 64 bits.
MAX_RESULT_BYTES = 2**52


def plan_fill(shape: tuple[int, ...], *values: np.generic) -> Plan:
    """The plan whose results are constants, on the first operand's device."""
    return lambda x, *_: tuple(get_array_module(x).full(shape, v, v.dtype) for v in values)


def require_addressable(spec: Spec, description: str) -> int:
    """The bytes of an array, or a ValueError that names `description` if they overflow."""
    byte_count = math.prod(max(extent, 1) for extent in spec.shape) * spec.dtype.itemsize
    if byte_count > sys.maxsize:
        raise ValueError(
            f"{description} is too large: {spec.dtype} of shape {spec.shape} exceeds 2**63 bytes"
        )
    return 0 if 0 in spec.shape else byte_count


def make_plan(primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]) -> Plan:
    """Validate a call, and return a plan for all operands with these layouts and devices."""
    specs = [None if x is None else Spec(x.shape, as_dtype(x.dtype)) for x in operands]
    results = primitive.infer(*specs, *params)
    for spec in results:
        byte_count = require_addressable(spec, f"the result of {primitive.name}")
        if byte_count > MAX_RESULT_BYTES and not primitive.may_alias:
            raise MemoryError(
                f"{primitive.name} cannot allocate {spec.dtype} of shape {spec.shape}"
            )
    device = _get_common_device(primitive, operands)
    xp = np if device == CPU else sys.modules["cupy"]

    def plan_layouts(*layouts: Layout | None) -> Plan:
        if primitive.empty_planner and (plan := primitive.empty_planner(*specs, *params)):
            return plan
        if all(0 in spec.shape for spec in results):
            return lambda *_: tuple(xp.empty(*spec) for spec in results)
        return primitive.get_planner("cpu" if device == CPU else "cuda")(*layouts, *params)

    if device == CPU:
        return _plan_normalized(plan_layouts, operands, device)
    with xp.cuda.Device(device):
        try:
            return _add_launch_checks(_plan_normalized(plan_layouts, operands, device), device)
        except ValueError:  # the cause of a grid that is too large is usually such a result
            for spec in results:
                xp.empty(*spec)
            raise


def _add_launch_checks(plan: Plan, device: int) -> Plan:
    cupy = sys.modules["cupy"]
    cuda = cupy.cuda
    get_current_stream = cuda.get_current_stream
    default_malloc = cupy.get_default_memory_pool().malloc

    def run_checked(*arrays: Array) -> tuple[Array, ...]:
        stream = get_current_stream(device)
        # The pool would hand the graph's temporaries to later arrays, which a replay overwrites.
        if stream.ptr and cuda.get_allocator() == default_malloc and stream.is_capturing():
            raise RuntimeError(
                "cuops cannot be captured with CuPy's default memory pool. Capture inside "
                "cupy.cuda.using_allocator(pool.malloc), with a pool that only the graph uses, or "
                "use cuops.jit.to_static(..., cuda_graph=True)"
            )
        return plan(*arrays)

    def run_on_device(*arrays: Array) -> tuple[Array, ...]:
        if cuda.runtime.getDevice() == device:
            return run_checked(*arrays)
        with cuda.Device(device):
            return run_checked(*arrays)

    return run_checked if cuda.runtime.getDeviceCount() == 1 else run_on_device


def _get_common_device(primitive: Primitive, operands: Sequence[Array]) -> int:
    devices = {
        get_device_id(x)
        for k, x in enumerate(operands)
        if is_cupy(x) or (isinstance(x, np.ndarray) and k not in primitive.index_operands)
    }
    if len(devices) > 1:
        names = " and ".join(map(format_device, sorted(devices)))
        raise ValueError(f"{primitive.name}: the operands are on different devices, {names}")
    return devices.pop() if devices else CPU


def _plan_normalized(planner: Planner, operands: Sequence[Array], device: int) -> Plan:
    copies = [_choose_normalization(x, device) for x in operands]

    def normalize_layouts(arrays: Sequence[Array]) -> list[Array]:
        return [copy(x) if copy else x for copy, x in zip(copies, arrays, strict=True)]

    plan = planner(*[None if x is None else get_layout(x) for x in normalize_layouts(operands)])
    if not any(copies):
        return plan
    return lambda *arrays: plan(*normalize_layouts(arrays))


def _choose_normalization(x: Array, device: int) -> Callable[[Array], Array] | None:
    """The copy, if any, that turns an operand into one that planners accept."""
    if x is None or isinstance(x, np.generic):
        return None
    is_misaligned = any(stride % x.itemsize for stride in x.strides)
    if is_cupy(x):
        return _copy_to_aligned_layout if is_misaligned or x.data.ptr % x.itemsize else None
    if device != CPU:
        return upload_array
    return _copy_to_native_layout if is_misaligned or not x.dtype.isnative else None


def _copy_to_native_layout(x: Array) -> Array:
    return restore_broadcast(collapse_broadcast(x).astype(as_dtype(x.dtype), order="C"), x.shape)


def _copy_to_aligned_layout(x: Array) -> Array:
    cupy = sys.modules["cupy"]
    shape = collapse_broadcast(x).shape
    as_bytes = cupy.ndarray((*shape, x.itemsize), np.uint8, x.data, (*x.strides, 1))
    return restore_broadcast(cupy.ndarray(shape, x.dtype, as_bytes.copy().data), x.shape)
