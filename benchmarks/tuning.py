"""Timing cases under other tuning constants: kernel variants, and sweeps of one constant."""

import collections
import importlib.util
import pkgutil
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import variants
from benchmarks.cases import Case
from benchmarks.checks import ExpectedResult
from benchmarks.cuops_calls import make_cuops_call
from benchmarks.inputs import generate_inputs
from benchmarks.results import Row, describe_error
from benchmarks.tables import format_table
from benchmarks.timing import Gpu
from cuops.core.primitive import clear_plans

DEFAULT = "default"
# The defaults are timed again last, and the difference is the noise.
REPEATED_DEFAULT = "default again"


class Experiment(NamedTuple):
    case: Case
    family: str  # the module of `cuops.cuda.tuning`
    settings: Mapping[str, Mapping[str, Any]]  # overrides, by label
    is_variant: bool = False


def list_variant_experiments() -> list[Experiment]:
    return [
        Experiment(case, family, {f"{each.name}, not {each.replacement}": each.overrides}, True)
        for _, family, _ in pkgutil.iter_modules(variants.__path__)
        for each in importlib.import_module(f"{variants.__name__}.{family}").VARIANTS
        for case in each.cases
    ]


def list_sweep_experiments(
    cases: Sequence[Case], constants: Sequence[str] = (), max_constants: int | None = None
) -> list[Experiment]:
    """Each case under each `SWEEP` value of `constants`, by default its family's first few."""
    experiments = []
    for case in cases:
        if importlib.util.find_spec(name := f"cuops.cuda.tuning.{case.family}"):
            module = importlib.import_module(name)
            settings = {
                f"{constant} = {value}": {constant: value}
                for constant in constants or list(module.SWEEP)[:max_constants]
                for value in module.SWEEP.get(constant, ())
                if value != getattr(module, constant)
            }
            experiments += [Experiment(case, case.family, settings)] if settings else []
    return experiments


def run_experiments(gpu: Gpu, experiments: Sequence[Experiment]) -> Iterator[Row]:
    """For each experiment, the device time of its case under each setting."""
    gpu.max_repeats = min(gpu.max_repeats, 5)
    for case, family, settings, is_variant in experiments:
        module = importlib.import_module(f"cuops.cuda.tuning.{family}")
        data = generate_inputs(case, gpu.xp)
        expected = ExpectedResult(case, data)
        call = make_cuops_call(case, data)
        row: Row = {"number": case.number, "name": case.name, "family": family}
        row |= {"is_variant": is_variant, "seconds": {}, "problems": {}}
        for label, overrides in {DEFAULT: {}, **settings, REPEATED_DEFAULT: {}}.items():
            clear_plans()
            try:
                with mock.patch.dict(vars(module), overrides):
                    expected.check_results(call())
                    row["seconds"][label] = gpu.time_device(call)
            except Exception as error:
                row["problems"][label] = describe_error(error)
        yield row


def format_variant_table(rows: Sequence[Row]) -> str:
    cells = (
        [label, row["name"], f"{1 / speedup:.2f}x"]
        for row in rows
        if row["is_variant"]
        for label, speedup in _get_speedups(row).items()
        if label != REPEATED_DEFAULT
    )
    return format_table(["Variant", "Case", "Speedup of the variant"], cells)


def format_sweep_table(rows: Sequence[Row], min_speedup: float = 0) -> str:
    """The settings under which some case is at least `min_speedup` times as fast."""
    speedups: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
    for row in (row for row in rows if not row["is_variant"]):
        for label, speedup in _get_speedups(row).items():
            speedups[row["family"], label][row["number"]] = speedup
    cells = []
    for (family, label), by_case in speedups.items():
        ranked = sorted(by_case, key=by_case.__getitem__)
        if by_case[ranked[-1]] >= min_speedup:
            extrema = [f"{by_case[n]:.2f}x (case {n})" for n in (ranked[0], ranked[-1])]
            mean = statistics.geometric_mean(by_case.values())
            cells.append([family, label, f"{mean:.3f}x", *extrema])
    return format_table(["Family", "Setting", "Mean speedup", "Worst", "Best"], cells)


def _get_speedups(row: Row) -> dict[str, float]:
    seconds = dict(row.get("seconds", {}))
    default = seconds.pop(DEFAULT, None)
    return {label: default / time for label, time in seconds.items()} if default else {}
