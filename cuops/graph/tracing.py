"""Recording one call of a Python function as a schedule."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuops.autograd.storage import Storage
from cuops.autograd.tape import Node
from cuops.autograd.tensor import Tensor, get_payload, get_storage
from cuops.core.context import active_trace, override_context
from cuops.core.devices import resolve_device
from cuops.core.primitive import Primitive
from cuops.core.spec import Array
from cuops.graph.guards import Guard, GuardRecorder, get_signature
from cuops.graph.inputs import InputSpec
from cuops.graph.program import Program, Symbol, as_constant, current_program
from cuops.graph.schedule import Constants, Schedule, make_schedule
from cuops.graph.trees import flatten_tree, unflatten_tree
from cuops.ops.cast import take_snapshot

type TensorReference = Callable[[], Tensor | None]


class Trace:
    """The `Tracer` of one call. It turns each concrete tensor that is used into a hidden input.

    A parameter that the function closes over is then read afresh on every call.
    """

    def __init__(self) -> None:
        self.program = Program()
        self.captured: dict[Tensor, Symbol] = {}
        self.reads: list[tuple[TensorReference, Array]] = []  # whose values Python has seen
        self.calls_grad = False
        self.default_device: int | None = None
        self._updates: list[tuple[TensorReference, Tensor]] = []

    def get_symbol(self, tensor: Tensor) -> Symbol:
        if type(tensor.payload) is Symbol:
            return tensor.payload
        if tensor not in self.captured:
            name = f"captured{len(self.captured)}"
            self.captured[tensor] = self.program._add_input(name, tensor.shape, tensor.dtype)
        return self.captured[tensor]

    def record_read(self, value: object, *, exposes: bool = False) -> None:
        if isinstance(value, Tensor):
            self.reads.append((weakref.ref(value), value.payload))
            if exposes and value in self.captured:  # earlier ops must not see a later write
                snapshot = Tensor(take_snapshot(value.payload), value.edge)
                self.captured[snapshot] = self.captured.pop(value)

    def record_update(self, tensor: Tensor) -> None:
        if type(tensor.payload) is Symbol and tensor.name not in self.program._inputs:
            return
        previous = Tensor(tensor.payload, tensor.edge, get_storage(tensor))
        # The hidden input keeps the old value, and the tensor is free to die with the function.
        if tensor in self.captured:
            self.captured[previous] = self.captured.pop(tensor)
        self._updates.append((weakref.ref(tensor), previous))

    def record_call(self, primitive: Primitive, params: tuple[Any, ...]) -> tuple[Symbol, ...]:
        return self.program._record_op(primitive, (), params)

    def undo_updates(self) -> bool:
        """Restore the updated tensors that outlive the function; True if there were any."""
        has_survivor = False
        while self._updates:
            reference, previous = self._updates.pop()
            if (tensor := reference()) is not None:
                tensor.payload = previous.payload
                tensor.edge = previous.edge
                tensor.storage = previous.storage
                has_survivor = True
        return has_survivor


class Output(NamedTuple):
    is_differentiable: bool
    is_released: bool  # it had a gradient, whose saved values a `grad` in the function freed
    depends_on_arguments: bool  # otherwise it may be a constant of the trace
    # The first argument or output whose memory it may share, numbering the arguments first.
    alias: int


@dataclass(slots=True)
class TracedCall:
    schedule: Schedule
    constants: Constants
    sources: list[int]  # each schedule input's index among the arguments and then the captured
    structure: Any  # of the results
    outputs: list[Output]
    calls_grad: bool
    default_device: int | None
    captured: list[tuple[TensorReference, tuple[Any, ...]]]  # each with its signature
    reads: list[tuple[TensorReference, Array]]
    guard: Guard | None = None  # None if the Python code must run on each call

    def get_valid_captures(self, roots: Sequence[object]) -> list[Tensor] | None:
        """The hidden inputs, or None unless the function would do again what was recorded."""
        if self.guard is None or not self.guard.is_satisfied(roots):
            return None
        if self.default_device is not None and self.default_device != resolve_device(None):
            return None
        for reference, payload in self.reads:
            tensor = reference()
            if tensor is None or tensor.payload is not payload or get_storage(tensor).is_exposed:
                return None
        tensors = []
        for reference, signature in self.captured:
            tensor = reference()
            if tensor is None or get_signature(tensor) != signature:
                return None
            tensors.append(tensor)
        return tensors


def trace_call(
    roots: Sequence[Any], structure: Any, specs: Sequence[InputSpec], *, builds_guard: bool
) -> TracedCall:
    """Trace the function `roots[0]`, whose non-array arguments are the other roots."""
    trace = Trace()
    program = trace.program
    sources = program._constant_sources = {}
    recorder = GuardRecorder(roots) if builds_guard else None
    try:
        traced = _record_call(trace, roots[0], structure, specs, recorder)
        symbols = list(map(weakref.ref, _list_symbols(program)))
    finally:
        # A program and its symbols form a cycle, which would keep the constants until a collection.
        program._instructions.clear()
        program._inputs.clear()
        program._constant_sources = None
    if any(symbol() for symbol in symbols):
        gc.collect()
        if any(symbol() for symbol in symbols):
            raise RuntimeError(
                "a symbolic tensor escaped from a to_static function, into an attribute, an outer "
                "variable or a result of another type; return it in a tuple, list or dict"
            )
    traced.guard = recorder.build_guard() if recorder else None
    outer_arrays = recorder.outer_arrays if recorder else []
    if outer_arrays and not traced.constants.replace_copies(sources, outer_arrays):
        traced.guard = None
    return traced


def _record_call(
    trace: Trace,
    function: Callable[..., Any],
    structure: Any,
    specs: Sequence[InputSpec],
    recorder: GuardRecorder | None,
) -> TracedCall:
    program = trace.program
    arguments = [Tensor(program._add_input(f"x{k}", s.shape, s.dtype)) for k, s in enumerate(specs)]
    for tensor, spec in zip(arguments, specs, strict=True):
        tensor.stop_gradient = spec.stop_gradient
    symbols = [tensor.payload for tensor in arguments]
    storages: list[Storage | None] = list(map(get_storage, arguments))
    call = unflatten_tree(structure, iter(arguments))
    initial_ids = _list_item_ids(call)
    try:
        with override_context(active_trace, trace), override_context(current_program, program):
            results: list[Array] = []
            with recorder or contextlib.nullcontext():
                result_structure = flatten_tree(function(*call[0], **call[1]), results)
            values = [as_constant(get_payload(result)) for result in results]
        edges = [getattr(result, "edge", None) for result in results]
        storages += [get_storage(x) if isinstance(x, Tensor) else Storage() for x in results]
        results.clear()
    finally:
        has_updates = trace.undo_updates()
    if has_updates or _list_item_ids(call) != initial_ids:
        raise RuntimeError(
            "a to_static function cannot update its arguments or outer tensors in place; "
            "return the new values, or the gradients, and update outside"
        )
    schedule, inputs, constants = make_schedule(program, values)
    dependents = _find_dependents(symbols, program)
    outputs = []
    for value, edge, storage in zip(values, edges, storages[len(specs) :], strict=True):
        is_released = edge is not None and type(edge[0]) is Node and edge[0].is_released
        is_dependent = type(value) is Symbol and value in dependents
        is_differentiable = edge is not None and not is_released
        outputs.append(
            Output(is_differentiable, is_released, is_dependent, storages.index(storage))
        )
    indices = {symbol: k for k, symbol in enumerate([*symbols, *trace.captured.values()])}
    sources = [indices[symbol] for symbol in inputs]
    captured = _release_captured(trace)
    reads = [(reference, payload) for reference, payload in trace.reads if reference() is not None]
    flags = (trace.calls_grad, trace.default_device)
    return TracedCall(
        schedule, constants, sources, result_structure, outputs, *flags, captured, reads
    )


def _list_item_ids(value: Any) -> list[Any]:
    """A value that changes when a list or dict in the arguments does."""
    if isinstance(value, dict):
        return [*value, *map(_list_item_ids, value.values())]
    return [*map(_list_item_ids, value)] if isinstance(value, list | tuple) else [id(value)]


def _list_symbols(program: Program) -> list[Symbol]:
    results = (symbol for instruction in program._instructions for symbol in instruction.results)
    return [*program._inputs.values(), *results]


def _release_captured(trace: Trace) -> list[tuple[TensorReference, tuple[Any, ...]]]:
    """Weak references to the outer tensors, and strong ones to those that the function made."""
    pairs = [(weakref.ref(x), Tensor(x.payload, x.edge, get_storage(x))) for x in trace.captured]
    trace.captured.clear()
    return [
        (_hold_tensor(copy) if reference() is None else reference, get_signature(copy))
        for reference, copy in pairs
    ]


def _hold_tensor(tensor: Tensor) -> TensorReference:
    return lambda: tensor


def _find_dependents(symbols: Sequence[Symbol], program: Program) -> set[Symbol]:
    dependents = set(symbols)
    for instruction in program._instructions:
        if any(type(x) is Symbol and x in dependents for x in instruction.operands):
            dependents.update(instruction.results)
    return dependents
