"""Host overhead of a small call, through each interface."""

import functools
import importlib
import timeit
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

import cuops
from benchmarks.results import describe_error
from benchmarks.tables import format_microseconds, format_table
from benchmarks.timing import Machine
from cuops.core.spec import Array

SHAPE = (64, 256)
SEGMENT_COUNT = 8
BATCHES = 25

Op = Callable[[Array], Any]


def print_call_times(machine: Machine, call_count: int) -> None:
    measure_seconds = functools.partial(_measure_host_seconds, machine, call_count)
    xp, library_name = machine.xp, "NumPy" if machine.xp is np else "CuPy"
    x, ops = make_operands(xp)[0], make_small_ops(*make_operands(xp)[1:])
    print(f"Microseconds per call on float32 {SHAPE}, on {machine.name}.")
    if xp is not np:
        timing_note = "Kernels are skipped" if machine.is_simulated else "Nothing synchronizes"
        print(f"{timing_note}; times on NumPy arrays and CPU tensors include the work.")
    rows = []
    try:
        for label, interface_ops, argument in _iterate_interfaces(machine, x, ops):
            times = [measure_seconds(functools.partial(op, argument)) for op in interface_ops]
            rows.append([label, *map(format_microseconds, times)])
    except Exception as error:
        print(f"The remaining interfaces are left out: {describe_error(error)}")
    print()
    print(format_table(["Interface", *ops], rows))
    argmax_time = format_microseconds(measure_seconds(lambda: x.argmax(axis=1)))
    print(f"\n{library_name}'s own argmax(axis=1): {argmax_time} us")
    run_pipeline = functools.partial(_run_pipeline, ops)
    graph = cuops.jit.to_static(run_pipeline, cuda_graph=True)
    eager_seconds = measure_seconds(lambda: run_pipeline(x))
    graph_seconds = measure_seconds(lambda: graph(x))
    print(
        f"Ten ops: {format_microseconds(eager_seconds)} us one by one, "
        f"{format_microseconds(graph_seconds)} us by "
        f"to_static(cuda_graph=True), which is {graph_seconds / eager_seconds:.2f} of the time"
    )


def make_operands(xp: ModuleType) -> list[Array]:
    """`x`, a scatter's targets and index, and offsets."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(SHAPE, np.float32)
    base = np.zeros((SEGMENT_COUNT, SHAPE[1]), np.float32)
    offsets = np.arange(SEGMENT_COUNT + 1) * (SHAPE[0] // SEGMENT_COUNT)
    return [
        xp.asarray(array) for array in (x, base, rng.integers(SEGMENT_COUNT, size=SHAPE), offsets)
    ]


def make_small_ops(base: Array, index: Array, offsets: Array) -> dict[str, Op]:
    segments = cuops.Segments.from_offsets(offsets)
    return {
        "max_with_index": lambda x: cuops.max_with_index(x, 1),
        "compat.sort": lambda x: cuops.compat.sort(x),
        "topk": lambda x: cuops.topk(x, 8),
        "scatter_reduce": lambda x: cuops.scatter_reduce(base, 0, index, x, "sum", mode="drop"),
        "segment_reduce": lambda x: cuops.segment_reduce(x, segments, "sum"),
    }


def _iterate_interfaces(
    machine: Machine, x: Array, ops_by_name: dict[str, Op]
) -> Iterator[tuple[str, list[Op], Array]]:
    ops = list(ops_by_name.values())
    if machine.xp is not np:
        yield "CuPy array", ops, x
    host_x, *others = make_operands(np)
    yield "NumPy array", list(make_small_ops(*others).values()), host_x
    yield "Tensor", ops, cuops.as_tensor(x)
    leaf_tensor = cuops.as_tensor(x, stop_gradient=False)
    yield (
        "Tensor, forward and backward",
        [functools.partial(_run_backward, op) for op in ops],
        leaf_tensor,
    )
    yield "to_static", [cuops.jit.to_static(op) for op in ops], x

    torch = importlib.import_module("torch")
    tensor, base, index, offsets = map(torch.from_dlpack, make_operands(machine.xp))
    torch_ops: list[Op] = [
        lambda x: torch.max(x, 1),
        lambda x: torch.sort(x, stable=True),
        lambda x: torch.topk(x, 8),
        lambda x: torch.scatter_reduce(base, 0, index, x, "sum"),
        lambda x: torch.segment_reduce(x, "sum", offsets=offsets, unsafe=True),
    ]
    yield f"PyTorch's own op ({tensor.device})", torch_ops, tensor
    interop_ops = make_small_ops(base, index, offsets)
    yield f"PyTorch tensor ({tensor.device})", list(interop_ops.values()), tensor


def _run_backward(op: Op, leaf_tensor: cuops.Tensor) -> None:
    result = op(leaf_tensor)
    (result[0] if isinstance(result, tuple) else result).backward()
    leaf_tensor.grad = None


def _run_pipeline(ops: dict[str, Op], x: Array) -> Array:
    sorted_x = cuops.sort(x)
    maxima = cuops.maximum(ops["scatter_reduce"](sorted_x), ops["segment_reduce"](sorted_x))
    top = cuops.compat.sort(cuops.topk(maxima, 32).values).values
    bounds = cuops.minimum(cuops.max_with_index(top, 1).values, cuops.mean(top, 1))
    return cuops.sum(bounds)


def _measure_host_seconds(machine: Machine, call_count: int, call: Callable[[], Any]) -> float:
    """The minimum over `BATCHES` batches, each too short to fill the GPU's launch queue."""
    call()  # compiles, traces and captures
    call()
    with machine.skip_kernels():
        batch_seconds = timeit.repeat(call, machine.synchronize, repeat=BATCHES, number=call_count)
        return min(batch_seconds) / call_count
