"""The part of a program that some outputs need, as a flat list of steps over numbered slots."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuops.core.arrays import CPU, get_array_module, is_cupy
from cuops.core.context import grad_enabled, override_context
from cuops.core.devices import move_to_device, use_device
from cuops.core.dim import Dim, bind_dims, iterate_named_dims
from cuops.core.dispatch import apply
from cuops.core.ownership import freeze_arrays, get_allocation_id, is_mutable
from cuops.core.primitive import Primitive
from cuops.core.spec import Array
from cuops.graph.program import Instruction, Program, Symbol


class Step(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]
    params: tuple[Any, ...]
    has_dims: bool
    results: tuple[int, ...]
    last_uses: tuple[int, ...]  # slots to empty afterwards, so that memory is freed early
    is_differentiable: bool


class Constants:
    """The constant arrays of a schedule, with their copies on other devices."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays: dict[int | None, list[Array]] = {None: arrays}

    def replace_copies(self, sources: Mapping[int, Array], outer_arrays: Iterable[Array]) -> bool:
        """Read `outer_arrays` in place. False if the schedule lacks a view of one of them.

        `sources` has the array behind each constant that is a copy, by the copy's id.
        """
        allocations = set(map(get_allocation_id, outer_arrays))
        views = {k: x for k, x in sources.items() if get_allocation_id(x) in allocations}
        arrays = [views.get(id(x), x) for x in self._arrays[None]]
        if not allocations.issubset(map(get_allocation_id, arrays)):
            return False
        self._arrays = {None: arrays}
        return True

    def get_arrays(self, device: int | None) -> list[Array]:
        """The arrays on `device`; for None, where they were recorded."""
        if device is None or device in self._arrays:
            return self._arrays[device]
        arrays = [_copy_constant(x, device) for x in self._arrays[None]]
        pairs = zip(arrays, self._arrays[None], strict=True)
        # A copy of an outer array from another device would become stale.
        if not any(copy is not x and is_mutable(x) for copy, x in pairs):
            self._arrays[device] = arrays
        return arrays


class Schedule:
    """Steps over slots, of which the first hold the inputs and then the constant arrays.

    It refers to no symbol and no array, so equal programs can share one, with its CUDA graphs.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        inputs: Sequence[Symbol],
        constants: Sequence[Array],
        outputs: Sequence[Array],
    ) -> None:
        slots = {id(value): k for k, value in enumerate([*inputs, *constants])}
        self._scalars: list[Array] = []  # the initial values of the other slots

        def assign_slot(value: Array) -> int:
            if id(value) not in slots:
                slots[id(value)] = len(slots)
                self._scalars.append(None if type(value) is Symbol else value)
            return slots[id(value)]

        self.outputs = list(map(assign_slot, outputs))
        self.steps: list[Step] = []
        live = set(self.outputs)
        for primitive, operands, params, results, is_differentiable in reversed(instructions):
            reads = tuple(map(assign_slot, operands))
            writes = tuple(map(assign_slot, results))
            last_uses = tuple({*reads, *writes} - live)
            live.update(last_uses)
            has_dims = any(True for _ in iterate_named_dims(params))
            self.steps.append(
                Step(primitive, reads, params, has_dims, writes, last_uses, is_differentiable)
            )
        self.steps.reverse()
        self._dims = [
            (extent, k, axis)
            for k, symbol in enumerate(inputs)
            for axis, extent in enumerate(symbol.shape)
            if type(extent) is Dim
        ]

    def compute_key(self) -> tuple[Any, ...]:
        """A value that is equal for schedules that compute the same function of their arrays."""
        # The text of a `Dim` does not depend on its program.
        steps = [each._replace(params=(repr(each.params),)) for each in self.steps]
        scalars = [None if x is None else (x.dtype, x.tobytes()) for x in self._scalars]
        return repr(self._dims), *steps, *scalars, *self.outputs

    def make_slots(self, arrays: Sequence[Array]) -> list[Array]:
        return [*arrays, *self._scalars]

    def get_sizes(self, arrays: Sequence[Array]) -> dict[Dim, int]:
        return {extent: arrays[k].shape[axis] for extent, k, axis in self._dims}

    def compute_outputs(self, arrays: Sequence[Array]) -> list[Array]:
        """`arrays` are the inputs and the constants. Tensors among them record gradients."""
        slots = self.make_slots(arrays)
        run_steps(self.steps, slots, self.get_sizes(arrays) if self._dims else {})
        return [slots[k] for k in self.outputs]


def make_schedule(
    program: Program, outputs: Sequence[Array]
) -> tuple[Schedule, list[Symbol], Constants]:
    """The schedule of `outputs`, the inputs that they depend on, and their constant arrays."""
    instructions, needed = _select_instructions(program, outputs)
    inputs = [symbol for symbol in program._inputs.values() if symbol in needed]
    values = [*outputs, *(x for instruction in instructions for x in instruction.operands)]
    arrays = [*{id(x): x for x in values if isinstance(x, np.ndarray) or is_cupy(x)}.values()]
    return Schedule(instructions, inputs, arrays, outputs), inputs, Constants(arrays)


def run_steps(steps: Iterable[Step], slots: list[Array], sizes: Mapping[Dim, int]) -> None:
    for primitive, reads, params, has_dims, writes, last_uses, is_differentiable in steps:
        operands = [slots[k] for k in reads]
        params = bind_dims(params, sizes) if has_dims else params
        if is_differentiable:
            results = apply(primitive, operands, params)
        else:
            with override_context(grad_enabled, False):
                results = apply(primitive, operands, params)
        for k, result in zip(writes, results, strict=True):
            slots[k] = result
        for k in last_uses:
            slots[k] = None


def _copy_constant(constant: Array, device: int) -> Array:
    result = move_to_device(constant, device)
    if result is not constant and device != CPU:
        # The copy is kept, and any stream may be the next to read it.
        with use_device(device):
            get_array_module(result).cuda.get_current_stream().synchronize()
        freeze_arrays(result)
    return result


def _select_instructions(
    program: Program, outputs: Sequence[Array]
) -> tuple[list[Instruction], set[Symbol]]:
    owners = {
        extent: symbol
        for symbol in program._inputs.values()
        for extent in symbol.shape
        if type(extent) is Dim
    }
    needed = {value for value in outputs if type(value) is Symbol}
    if any(symbol.program is not program for symbol in needed):
        raise ValueError("a symbolic result belongs to another program")
    instructions = []
    for instruction in reversed(program._instructions):
        if not needed.isdisjoint(instruction.results):
            instructions.append(instruction)
            needed.update(x for x in instruction.operands if type(x) is Symbol)
            needed.update(owners[extent] for extent in iterate_named_dims(instruction.params))
    return instructions[::-1], needed
