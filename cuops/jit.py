"""Tracing a function once, and replaying it."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cuops.autograd.storage import Storage
from cuops.autograd.tape import Edge, Leaf, make_released_edge
from cuops.autograd.tensor import Tensor, get_storage, link_view
from cuops.core.arrays import CPU, get_device_id
from cuops.core.context import active_trace, grad_enabled
from cuops.core.devices import move_to_device
from cuops.core.dispatch import HANDLERS, unwrap_operand, validate_operand
from cuops.core.dtypes import is_inexact, is_integer
from cuops.core.spec import Array
from cuops.graph.guards import get_signature
from cuops.graph.inputs import InputSpec, require_match
from cuops.graph.schedule import Schedule
from cuops.graph.tracing import TracedCall, trace_call
from cuops.graph.trees import flatten_tree, has_expired, unflatten_tree

if TYPE_CHECKING:
    from cuops.graph.graph_cache import GraphCache

__all__ = ["to_static"]

MAX_TRACES_PER_FUNCTION = 64


def to_static(
    function: Callable[..., Any] | None = None,
    input_spec: Sequence[InputSpec] | None = None,
    *,
    cuda_graph: bool = False,
) -> Any:
    """A function with the same values and gradients, which replays a recorded program.

    Arrays and tensors among the arguments, also inside tuples, lists and dicts, are traced as
    symbolic tensors. The Python code runs again for a new signature, or when state that it reads
    may have changed. Without `function`, the result is a decorator.

    Args:
        function: Takes and returns arrays or tensors, and other values.
        input_spec: Describes the leading arrays, so that one trace serves every unknown extent.
        cuda_graph: Whether a GPU call that records no gradient for its caller is one launch.

    Returns:
        A function with the signature of `function`.

    Raises:
        RuntimeError: In a call, if `function` updates an argument or an outer tensor, or a symbolic
            tensor escapes from it.
        TypeError: In a call, if `function` branches on a symbolic value.

    Example:
        >>> double_max = cuops.jit.to_static(lambda x: 2 * x.max())
        >>> double_max(np.array([1, 4]))
        array(8)
    """
    if function is None:
        return functools.partial(to_static, input_spec=input_spec, cuda_graph=cuda_graph)
    specs = list(input_spec or [])
    if not callable(function) or not all(isinstance(spec, InputSpec) for spec in specs):
        raise TypeError("to_static takes a function, and a list of InputSpec as input_spec")
    static = _StaticFunction(function, specs, uses_graphs=cuda_graph)

    @functools.wraps(function)
    def call_static(*args: Any, **kwargs: Any) -> Any:
        return static.call_function(args, kwargs)

    return call_static


class _StaticFunction:
    def __init__(
        self, function: Callable[..., Any], specs: list[InputSpec], *, uses_graphs: bool
    ) -> None:
        self._function = function
        self._specs = specs
        self._uses_graphs = uses_graphs
        self._traces: dict[Any, TracedCall] = {}
        self._schedules: dict[tuple[Any, ...], Schedule] = {}
        self._graphs: GraphCache | None = None
        self._lock = threading.Lock()

    def call_function(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves: list[Array] = []
        roots: list[object] = [self._function]
        positional = flatten_tree(args, leaves, roots)
        keywords = flatten_tree(kwargs, leaves, roots) if kwargs else (dict, ())
        structure = (tuple, (positional, keywords))
        leaves = [validate_operand(leaf, "an argument") for leaf in leaves]
        payloads = [type(x.payload if isinstance(x, Tensor) else x) for x in leaves]
        # An outer trace records the ops itself, and other libraries' arrays have their own graphs.
        if active_trace.get() is not None or not HANDLERS.keys().isdisjoint(payloads):
            return self._function(*args, **kwargs)
        traced, captured = self._get_trace(roots, structure, leaves)
        inputs = leaves + captured
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        edges = [x.edge for x in tensors if x.edge]
        if traced.calls_grad and not _are_distinct_leaves(edges):
            return self._function(*args, **kwargs)
        records_grad = bool(edges) and any(output.is_differentiable for output in traced.outputs)
        results = self._run_trace(traced, [inputs[k] for k in traced.sources], records_grad)
        for k, output in enumerate(traced.outputs):
            # A result that is a constant of the trace must not be the caller's to change.
            if not output.depends_on_arguments and not output.is_differentiable:
                results[k] = unwrap_operand(results[k]).copy()
        if tensors or not leaves:
            results = _wrap_results(traced, results, leaves, edges)
        return unflatten_tree(traced.structure, iter(results))

    def _get_trace(
        self, roots: list[object], structure: Any, leaves: list[Array]
    ) -> tuple[TracedCall, list[Tensor]]:
        """The trace for this call, and its hidden inputs."""
        signatures = list(map(get_signature, leaves))
        if len(leaves) < len(self._specs):
            raise TypeError(f"input_spec describes {len(self._specs)} arrays; got {len(leaves)}")
        for k, spec in enumerate(self._specs):
            require_match(leaves[k], spec, f"the argument {spec.name or k}")
            stop_gradient = signatures[k][2] and (spec.stop_gradient or not is_inexact(spec.dtype))
            signatures[k] = (spec.shape, spec.dtype, stop_gradient)
        key: Any = (structure, grad_enabled.get(), *signatures)
        try:
            traced = self._traces.get(key)
        except TypeError:  # an unhashable argument
            key = (None, *key[1:])
            traced = None
        if traced and (captured := traced.get_valid_captures(roots)) is not None:
            return traced, captured
        specs = [InputSpec(shape, dtype, None, stop) for shape, dtype, stop in signatures]
        builds_guard = key[0] is not None and (traced is None or traced.guard is not None)
        traced = trace_call(roots, structure, specs, builds_guard=builds_guard)
        self._store_trace(key, traced)
        return traced, [reference() for reference, _ in traced.captured]  # type: ignore[misc]

    def _store_trace(self, key: Any, traced: TracedCall) -> None:
        """Keep a new trace, and free the traces and graphs that no call can use again."""
        with self._lock:
            if self._uses_graphs:  # an equal schedule brings its graphs
                schedule = traced.schedule
                traced.schedule = self._schedules.setdefault(schedule.compute_key(), schedule)
            kept = [item for item in self._traces.items() if not has_expired(item[0][0])]
            self._traces = dict([*kept, (key, traced)][-MAX_TRACES_PER_FUNCTION:])
            schedules = {each.schedule for each in self._traces.values()}
            self._schedules = {k: each for k, each in self._schedules.items() if each in schedules}
            if self._graphs:
                self._graphs.retain_schedules(schedules)

    def _run_trace(
        self, traced: TracedCall, inputs: list[Array], records_grad: bool
    ) -> list[Array]:
        arrays = list(map(unwrap_operand, inputs))
        inputs = inputs if records_grad else arrays
        devices = set(map(get_device_id, arrays))
        device = max(devices, default=CPU)
        constants = traced.constants.get_arrays(None if device == CPU else device)
        if device != CPU and CPU in devices:  # host indices follow the data, as the constants do
            for k, array in enumerate(arrays):
                if get_device_id(array) == CPU and is_integer(array.dtype):
                    inputs[k] = arrays[k] = move_to_device(array, device)
            devices = set(map(get_device_id, arrays))
        if device == CPU or not self._uses_graphs or records_grad or len(devices) > 1:
            return traced.schedule.compute_outputs(inputs + constants)
        if self._graphs is None:
            from cuops.graph.graph_cache import GraphCache  # it needs CuPy

            self._graphs = GraphCache()
        return self._graphs.run_schedule(traced.schedule, arrays, constants, device)


def _are_distinct_leaves(edges: list[Edge]) -> bool:
    """A traced `grad` assumes this of the inputs."""
    return len(set(edges)) == len(edges) and all(type(origin) is Leaf for origin, _ in edges)


def _wrap_results(
    traced: TracedCall, results: list[Array], arguments: list[Array], edges: list[Edge]
) -> list[Tensor]:
    """New tensors that share memory with the arguments and each other as the function's would."""
    values = list(arguments)
    for result, output in zip(results, traced.outputs, strict=True):
        edge = make_released_edge(edges) if output.is_released and edges else None
        if isinstance(result, Tensor):
            edge = result.edge if output.is_differentiable else edge
            tensor = Tensor(result.payload, edge, get_storage(result))
        else:
            tensor = Tensor(result, edge)
        if output.alias < len(values):
            if isinstance(base := values[output.alias], Tensor):
                link_view(tensor, base)
            else:
                tensor.storage = Storage(is_exposed=True)
        values.append(tensor)
    return values[len(arguments) :]
