"""Reducing a plan to its allocations and launches, which then run on any library's memory.

The plan runs twice on made-up addresses, with its kernels and memsets intercepted. The arguments
that differ between the runs are the pointers. A stream capture around the runs absorbs any other
device work, and the plan is recordable only if that capture stays empty.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from cuops.core.context import override_context
from cuops.core.dtypes import DType
from cuops.core.planning import make_plan
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Layout, Plan, Spec
from cuops.cuda.compiler import Kernel, active_recorder
from cuops.cuda.index_check import defer_index_checks

# A made-up address has its buffer's number, from 1, above these bits, and its run's above those.
_OFFSET_BITS = 48
_BUFFER_BITS = 12
_BYTE = np.dtype(np.uint8)


class Launch(NamedTuple):
    """Called as `function(grid, block, arguments, shared_bytes, stream)`."""

    function: Kernel
    grid: Any
    block: Any
    arguments: list[Any]
    shared_bytes: int
    pointers: list[tuple[int, int, int]]  # each argument's index, buffer and byte offset


class Recording(NamedTuple):
    """Buffers are numbered with the array operands first, and then the allocations."""

    allocations: list[Spec]
    launches: list[Launch]
    results: list[int]  # indices of allocations
    index_checks: list[tuple[int, int]]  # each status word's allocation, and the axis's extent


class _NotRecordableError(Exception):
    pass


def record_plan(
    primitive: Primitive,
    operands: Sequence[Layout | np.generic | None],
    params: tuple[Any, ...],
    device: int,
) -> Recording | None:
    """None if the plan does other device work. `device` must be current."""
    recorder = _Recorder(operands, device)
    with override_context(active_recorder, recorder):
        plan = make_plan(primitive, recorder.make_operands(0), params)
    recorder.is_planning = False
    if not recorder.has_kernels:
        return None
    try:
        other_launches, *_ = recorder.run_plan(plan, 1)
        launches, results, checks = recorder.run_plan(plan, 2)
        for launch, other in zip(launches, other_launches, strict=True):
            _find_pointers(launch, other)
        return Recording(recorder.allocations, launches, results, checks)
    except (_NotRecordableError, RuntimeError):  # CuPy refuses some calls during a capture
        return None


class _Recorder:
    def __init__(self, operands: Sequence[Layout | np.generic | None], device: int) -> None:
        self._operands = operands
        self._operand_count = sum(isinstance(x, Layout) for x in operands)
        self._device = device
        self._launches: list[Launch] = []
        self._run_number = 0
        self._buffer_count = 0
        self.allocations: list[Spec] = []
        self.is_planning = True
        self.has_kernels = False

    def wrap_kernel(self, kernel: Kernel) -> Kernel:
        def record_launch(grid: Any, block: Any, arguments: Any, shared_bytes: int = 0) -> None:
            values = list(map(_get_value, arguments))
            self._launches.append(Launch(kernel, grid, block, values, shared_bytes, []))

        if not self.is_planning:  # for the cached plan of a nested op
            return kernel
        self.has_kernels = True
        return record_launch

    def record_memset(self, memory: cupy.cuda.MemoryPointer, nbytes: int) -> None:
        self._launches.append(Launch(_launch_memset, nbytes, None, [memory.ptr], 0, []))

    def make_operands(self, run_number: int) -> list[Array]:
        self._run_number = run_number
        self._buffer_count = 0
        return [self._make_array(x) if isinstance(x, Layout) else x for x in self._operands]

    def run_plan(
        self, plan: Plan, run_number: int
    ) -> tuple[list[Launch], list[int], list[tuple[int, int]]]:
        operands = self.make_operands(run_number)
        self._launches = []
        self.allocations = []
        with (
            cupy.cuda.Stream(non_blocking=True) as stream,
            cupy.cuda.using_allocator(self._allocate_buffer),
            override_context(active_recorder, self),
            defer_index_checks() as checks,
        ):
            stream.begin_capture()
            try:
                arrays = plan(*operands)
            finally:
                graph = cupy.cuda.runtime.streamEndCapture(stream.ptr)
                is_empty = _is_graph_empty(graph)
                cupy.cuda.runtime.graphDestroy(graph)
        results = [self._claim_allocation(array, array.dtype) for array in arrays]
        if not is_empty or len(set(results)) < len(results):
            raise _NotRecordableError
        words = [(self._claim_allocation(c.word, c.word.dtype), c.extent) for c in checks]
        return self._launches, results, words

    def _make_pointer(self) -> cupy.cuda.MemoryPointer:
        self._buffer_count += 1
        address = (self._run_number << _BUFFER_BITS | self._buffer_count) << _OFFSET_BITS
        memory = cupy.cuda.UnownedMemory(address, 1 << _OFFSET_BITS, None, self._device)
        return cupy.cuda.MemoryPointer(memory, 0)

    def _make_array(self, layout: Layout) -> Array:
        strides = [stride * layout.dtype.itemsize for stride in layout.strides]
        pointer = self._make_pointer() + layout.misalignment
        return cupy.ndarray(layout.shape, layout.dtype, pointer, strides)

    def _allocate_buffer(self, size: int) -> cupy.cuda.MemoryPointer:
        self.allocations.append(Spec((size,), _BYTE))
        return self._make_pointer()

    def _claim_allocation(self, array: Array, dtype: DType) -> int:
        """Give an allocation the shape and dtype of the array that fills it."""
        buffer, offset = _split_address(array.data.ptr)
        index = buffer - self._operand_count
        is_whole = index >= 0 and self.allocations[index] == ((array.nbytes,), _BYTE)
        if offset or not is_whole or not array.flags.c_contiguous:
            raise _NotRecordableError
        self.allocations[index] = Spec(array.shape, dtype)
        return index


@functools.cache
def _load_runtime() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path)


def _is_graph_empty(graph: int) -> bool:
    """CuPy has no binding for this query."""
    count = ctypes.c_size_t()
    status = _load_runtime().cudaGraphGetNodes(ctypes.c_void_p(graph), None, ctypes.byref(count))
    return not status and not count.value


def _get_value(argument: Any) -> Any:
    argument = argument.data if isinstance(argument, cupy.ndarray) else argument
    return argument.ptr if isinstance(argument, cupy.cuda.MemoryPointer) else argument


def _split_address(address: int) -> tuple[int, int]:
    """The nearest buffer, and the offset from its start, which may be negative."""
    number = (address + (1 << _OFFSET_BITS - 1)) >> _OFFSET_BITS
    return number % (1 << _BUFFER_BITS) - 1, address - (number << _OFFSET_BITS)


def _find_pointers(launch: Launch, other: Launch) -> None:
    for k, (value, other_value) in enumerate(zip(launch.arguments, other.arguments, strict=True)):
        if isinstance(value, np.generic):
            if value.tobytes() != other_value.tobytes():  # a pointer inside a struct
                raise _NotRecordableError
        elif type(value) is int and value != other_value:
            launch.pointers.append((k, *_split_address(value)))
        elif type(value) is int:
            launch.arguments[k] = np.int64(value)  # what CuPy would make of it at each launch


def _launch_memset(nbytes: int, _: None, arguments: Any, __: int, stream: Any) -> None:
    cupy.cuda.runtime.memsetAsync(arguments[0], 0, nbytes, stream.ptr)
