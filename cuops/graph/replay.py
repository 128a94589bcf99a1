"""Capturing a schedule as CUDA graphs, and replaying them."""

import bisect
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence

import cupy

from cuops.core.arrays import collapse_broadcast, is_cupy, upload_array
from cuops.core.dim import Dim
from cuops.core.integer_math import ceil_div
from cuops.core.ownership import is_mutable
from cuops.core.spec import Array
from cuops.cuda.index_check import IndexCheck, defer_index_checks
from cuops.cuda.memory import copy_contiguous
from cuops.graph.schedule import Schedule, Step, run_steps

_BLOCK_ALIGNMENT = 512  # as in CuPy's pool
_get_size = operator.attrgetter("size")


class GraphAllocator:
    """Memory that stays reserved until this object dies, since a graph keeps its addresses.

    A `cupy.cuda.MemoryPool` would free idle blocks under memory pressure, and not when dropped.
    """

    def __init__(self) -> None:
        self._free_blocks: list[cupy.cuda.Memory] = []  # sorted by size

    def allocate_block(self, size: int) -> cupy.cuda.MemoryPointer:
        size = ceil_div(size or 1, _BLOCK_ALIGNMENT) * _BLOCK_ALIGNMENT
        index = bisect.bisect_left(self._free_blocks, size, key=_get_size)
        if index < len(self._free_blocks):
            block = self._free_blocks.pop(index)
        else:
            try:
                block = cupy.cuda.Memory(size)
            except cupy.cuda.runtime.CUDARuntimeError:  # the default pool may hold idle memory
                cupy.get_default_memory_pool().free_all_blocks()
                block = cupy.cuda.Memory(size)
        lease = _Lease(block, self._free_blocks)
        memory = cupy.cuda.UnownedMemory(block.ptr, size, lease, block.device_id)
        return cupy.cuda.MemoryPointer(memory, 0)


class _Lease:
    """Returns a block to the free list when the last array in it dies."""

    def __init__(self, block: cupy.cuda.Memory, free_blocks: list[cupy.cuda.Memory]) -> None:
        self._block = block
        self._free_blocks = free_blocks

    def __del__(self) -> None:
        bisect.insort(self._free_blocks, self._block, key=_get_size)


class Replay:
    """One schedule for one set of layouts, on the stream and thread that made it.

    A graph freezes addresses, so all that it touches is in memory that this object owns. Inputs
    are copied in and outputs are copied out.
    """

    def __init__(self, schedule: Schedule, arrays: list[Array], constants: list[Array]) -> None:
        # Holding the stream stops a new one from taking its handle, which keys this replay.
        self._stream = cupy.cuda.get_current_stream()
        self._stages: list[Callable[[], None]] = []
        self._checks: list[IndexCheck] = []
        self._allocator = GraphAllocator()
        operands = arrays + constants
        self._buffers = [self._allocate_like(collapse_broadcast(array)) for array in operands]
        self._loaded_constants: list[Callable[[], Array]] = [lambda: None] * len(constants)
        self._copy_inputs(arrays, constants)
        shapes = [array.shape for array in operands]
        slots = schedule.make_slots(list(map(cupy.broadcast_to, self._buffers, shapes)))
        sizes = schedule.get_sizes(arrays)
        # The default stream cannot be captured. Nothing runs on this one: it only records.
        self._capture_stream = cupy.cuda.Stream(non_blocking=True)
        for is_capturable, steps in itertools.groupby(schedule.steps, _is_capturable):
            add_stage = self._add_graph_stage if is_capturable else self._add_eager_stage
            add_stage(list(steps), slots, sizes)
        self._outputs = [slots[k] for k in schedule.outputs]

    def launch_graphs(self, arrays: Sequence[Array], constants: Sequence[Array]) -> list[Array]:
        self._copy_inputs(arrays, constants)
        for stage in self._stages:
            stage()
        return self.copy_results()

    def copy_results(self) -> list[Array]:
        """The outputs of the latest run. Constructing a replay runs it once."""
        for check in self._checks:
            check.raise_if_failed()
        return [_copy_array(cupy.ndarray(x.shape, x.dtype), x) for x in self._outputs]

    def _allocate_like(self, array: Array) -> Array:
        memory = self._allocator.allocate_block(array.nbytes)
        return cupy.ndarray(array.shape, array.dtype.type, memory)

    def _copy_inputs(self, arrays: Sequence[Array], constants: Sequence[Array]) -> None:
        for buffer, array in zip(self._buffers, arrays, strict=False):
            _copy_array(buffer, array)
        for k, constant in enumerate(constants):
            if self._loaded_constants[k]() is not constant:
                _copy_array(self._buffers[len(arrays) + k], constant)
                if not is_mutable(constant):  # an outer array is loaded on each call
                    self._loaded_constants[k] = weakref.ref(constant)

    def _add_graph_stage(
        self, steps: list[Step], slots: list[Array], sizes: Mapping[Dim, int]
    ) -> None:
        run_steps(steps, slots.copy(), sizes)  # compiles every kernel, and raises any error
        allocator = cupy.cuda.using_allocator(self._allocator.allocate_block)
        with self._capture_stream as stream, allocator, defer_index_checks() as checks:
            stream.begin_capture()
            try:
                run_steps(steps, slots, sizes)
            finally:
                graph = stream.end_capture()
        graph.launch()  # the next stage warms up on real values
        self._stages.append(graph.launch)
        self._checks += checks

    def _add_eager_stage(
        self, steps: list[Step], slots: list[Array], sizes: Mapping[Dim, int]
    ) -> None:
        initial_slots = slots.copy()
        run_steps(steps, slots, sizes)
        buffers = {}
        for k in {k for step in steps for k in step.results if slots[k] is not None}:
            buffers[k] = slots[k] = _copy_array(self._allocate_like(slots[k]), slots[k])

        def run_stage() -> None:
            current_slots = initial_slots.copy()
            run_steps(steps, current_slots, sizes)
            for k, buffer in buffers.items():
                _copy_array(buffer, current_slots[k])

        self._stages.append(run_stage)


def _is_capturable(step: Step) -> bool:
    return step.primitive.is_capturable


def _copy_array(buffer: Array, array: Array) -> Array:
    array = array if is_cupy(array) else upload_array(array)
    if not array.flags.c_contiguous:
        array = copy_contiguous(collapse_broadcast(array) if buffer.shape != array.shape else array)
    buffer.data.copy_from_device_async(array.data, buffer.nbytes)
    return buffer
