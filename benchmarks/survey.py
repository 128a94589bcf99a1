"""Timing random cases through each interface, forward and backward."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import cuops
from benchmarks.baselines import Baseline, arrays
from benchmarks.cases import Case
from benchmarks.checks import ExpectedResult, WrongResult, as_tuple
from benchmarks.cuops_calls import make_cuops_call
from benchmarks.inputs import Inputs, generate_inputs
from benchmarks.random_shapes import CATEGORIES
from benchmarks.results import Row, describe_error
from benchmarks.tables import format_mean, format_microseconds, format_table
from benchmarks.timing import Call, Machine
from cuops.core.dtypes import is_float

# Each interface, and the timings whose minimum it is compared with.
INTERFACES = {
    "array": ("numpy", "torch"),
    "Tensor": ("numpy", "torch"),
    "torch.Tensor": ("torch",),
    "Tensor backward": ("torch backward",),
    "torch.Tensor backward": ("torch backward",),
}
# PyTorch breaks some ties differently, which moves a few gradient elements.
MAX_GRADIENT_MISMATCH_FRACTION = 1e-3


def run_survey(machine: Machine, cases: Iterable[tuple[str, Case]]) -> Iterator[Row]:
    for category, case in cases:
        row: Row = {"category": category, "name": case.name, "elements": case.element_count}
        row["seconds"] = {}
        try:
            with np.errstate(all="ignore"):  # the baselines overflow half types
                _measure_case(machine, case, row["seconds"])
        except Exception as error:
            row["error"] = describe_error(error)
        yield row


def get_speedup(row: Row, interface: str, baselines: Sequence[str] = ()) -> float | None:
    seconds = row.get("seconds", {})
    times = [seconds[name] for name in baselines or INTERFACES[interface] if name in seconds]
    return min(times) / seconds[interface] if times and interface in seconds else None


def format_survey_table(rows: Sequence[Row]) -> str:
    """The geometric mean speedup of each category through each interface."""
    columns: dict[str, tuple[str, Sequence[str]]] = {name: (name, ()) for name in INTERFACES}
    if any("numpy" in row.get("seconds", {}) for row in rows):
        columns["array, over NumPy alone"] = ("array", ["numpy"])
    groups = {name: [row for row in rows if row["category"] == name] for name in CATEGORIES}

    def format_cells(name: str, group: Sequence[Row]) -> list[object]:
        speedups = ([get_speedup(row, *column) for row in group] for column in columns.values())
        return [name, len(group), *(format_mean(filter(None, each)) for each in speedups)]

    cells = (format_cells(*item) for item in (groups | {"all": list(rows)}).items())
    return format_table(["Category", "Cases", *columns], cells)


def format_survey_losses(rows: Sequence[Row], count: int, min_elements: int = 0) -> str:
    timings = [
        (speedup, row["name"], interface, row["seconds"][interface])
        for row in rows
        for interface in INTERFACES
        if row["elements"] >= min_elements and (speedup := get_speedup(row, interface))
    ]
    cells = (
        [name, interface, format_microseconds(seconds), f"{speedup:.2f}x"]
        for speedup, name, interface, seconds in sorted(timings)[:count]
    )
    return format_table(["Case", "Interface", "cuops, us", "Speedup"], cells)


def _measure_case(machine: Machine, case: Case, seconds: dict[str, float]) -> None:
    data = generate_inputs(case, machine.xp)
    expected = ExpectedResult(case, data)

    def time_interface(name: str, inputs: Inputs, to_array: Any) -> None:
        call = Baseline(name, make_cuops_call(case, inputs), to_array)
        expected.check_results(call.compute_arrays())
        seconds[name] = machine.time_call(call.call)

    def time_fastest(name: str, baselines: Iterable[Baseline]) -> None:
        for baseline in baselines:
            with contextlib.suppress(Exception):  # it may lack a dtype, or its sums may stall
                expected.check_results(baseline.compute_arrays(), is_baseline=True)
                seconds[name] = min(machine.time_call(baseline.call), seconds.get(name, np.inf))

    time_interface("array", data, lambda array: array)
    time_interface("Tensor", data.map_arrays(cuops.as_tensor), lambda tensor: tensor.data)
    if machine.xp is np:
        time_fastest("numpy", arrays.iterate_baselines(case, data))
    if importlib.util.find_spec("torch"):
        from benchmarks.baselines import pytorch

        tensors = data.map_arrays(pytorch.convert_to_tensor)
        time_interface("torch.Tensor", tensors, pytorch.convert_to_array)
        time_fastest("torch", pytorch.iterate_tensor_baselines(case, tensors))
        if is_float(data.x.dtype) and case.kind != "argmax":
            _measure_backward(machine, case, data, seconds)


def _measure_backward(machine: Machine, case: Case, data: Inputs, seconds: Row) -> None:
    """Time the forward pass together with the gradient of its first result for `x`."""
    import torch

    from benchmarks.baselines import pytorch

    device = cuops.as_tensor(data.x).device
    tensors = data.map_arrays(functools.partial(cuops.to_tensor, device=device))
    tensors.x.stop_gradient = False
    torch_tensors = data.map_arrays(pytorch.convert_to_tensor)
    torch_tensors.x.requires_grad_()
    forward = make_cuops_call(case, tensors)
    result = as_tuple(forward())[0]
    weights = cuops.randn(result.shape, result.dtype, device=device)
    torch_weights = pytorch.convert_to_tensor(weights.detach().data.copy())

    def add_torch_backward(call: Call) -> Call:
        return lambda: torch.autograd.grad(as_tuple(call())[0], torch_tensors.x, torch_weights)[0]

    calls = {
        "Tensor backward": lambda: cuops.grad(as_tuple(forward())[0], tensors.x, weights)[0],
        "torch.Tensor backward": add_torch_backward(make_cuops_call(case, torch_tensors)),
    }
    gradients = [pytorch.convert_to_tensor(calls["Tensor backward"]().data)]
    gradients.append(calls["torch.Tensor backward"]())
    seconds |= {name: machine.time_call(call) for name, call in calls.items()}
    reference = None
    for baseline in pytorch.iterate_tensor_baselines(case, torch_tensors):
        with contextlib.suppress(RuntimeError):  # it may lack a dtype or a gradient
            call = add_torch_backward(baseline.call)
            gradient = call()
            reference = gradient if reference is None else reference
            time = machine.time_call(call)
            seconds["torch backward"] = min(time, seconds.get("torch backward", time))
    if reference is not None and data.x.itemsize > 2:  # half types have too many ties
        for gradient in gradients:
            mismatches = ~torch.isclose(gradient, reference, rtol=1e-2, atol=1e-4)
            if mismatches.float().mean() > MAX_GRADIENT_MISMATCH_FRACTION:
                raise WrongResult(f"{int(mismatches.sum())} gradient elements differ from PyTorch")
