"""Checking and timing cuops and its baselines on a list of cases."""

import math
import time
from collections.abc import Iterator, Sequence

from benchmarks.baselines import Baseline, load_baselines
from benchmarks.cases import Case
from benchmarks.checks import ExpectedResult, as_tuple
from benchmarks.cuops_calls import make_cuops_call
from benchmarks.inputs import Inputs, count_compulsory_bytes, generate_inputs
from benchmarks.results import Row, describe_error
from benchmarks.tables import format_microseconds
from benchmarks.timing import MIN_SINGLE_RUN_SECONDS, Machine

# A library that compiles is skipped unless this many seconds remain for each later case.
RESERVED_SECONDS_PER_CASE = {"jax.jit": 1.0, "cub": 1.0, "torch.compile": 2.0}


class Comparison:
    def __init__(self, machine: Machine, libraries: Sequence[str], timeout: float) -> None:
        self._machine = machine
        self._libraries = libraries
        self._deadline = time.monotonic() + timeout
        self.bandwidth = machine.measure_copy_bandwidth()

    def run_cases(self, cases: Sequence[Case], *, with_growth: bool = False) -> Iterator[Row]:
        """One row per case, printed as it completes. A row without "seconds" has an "error"."""
        for number, case in enumerate(cases):
            print(f"{case.number}. {case.name}", flush=True)
            row: Row = {"number": case.number, "name": case.name, "extra": case.extra}
            row |= {"kind": case.kind, "peers": {}, "peer_device_seconds": {}, "problems": {}}
            try:
                self._require_time(0)
                self._measure_case(case, row, len(cases) - number)
                if with_growth:
                    self._measure_growth(case, row)
                self._machine.free_memory()
            except Exception as error:
                row["error"] = describe_error(error)
            self._print_row(row)
            yield row

    def _require_time(self, seconds: float) -> None:
        if self._deadline - time.monotonic() <= seconds:
            raise TimeoutError("skipped, to finish within the timeout")

    def _measure_case(self, case: Case, row: Row, remaining_cases: int) -> None:
        machine = self._machine
        data = generate_inputs(case, machine.xp)
        expected = ExpectedResult(case, data)
        call = make_cuops_call(case, data)
        results = as_tuple(call())
        expected.check_results(results)
        row["bytes"] = count_compulsory_bytes(case, data, results)
        row["seconds"] = machine.time_call(call)
        row["device_seconds"] = machine.time_device(call)
        row["kernel_seconds"] = machine.time_kernels(call)
        throughput = row["bytes"] / (row["device_seconds"] or row["seconds"])
        row["share_of_bandwidth"] = throughput / self.bandwidth
        for library in self._libraries:
            try:
                self._require_time(RESERVED_SECONDS_PER_CASE.get(library, 0) * remaining_cases)
                self._measure_library(library, case, data, expected, row)
            except Exception as error:
                row["problems"][library] = describe_error(error)
        if row["peers"]:
            row["speedup"] = min(row["peers"].values()) / row["seconds"]

    def _measure_library(
        self, library: str, case: Case, data: Inputs, expected: ExpectedResult, row: Row
    ) -> None:
        for baseline in load_baselines(library)(case, data):
            name = f"{library} {baseline.name}"
            try:
                self._measure_baseline(name, baseline, expected, row)
            except Exception as error:
                row["problems"][name] = describe_error(error)

    def _measure_baseline(
        self, name: str, baseline: Baseline, expected: ExpectedResult, row: Row
    ) -> None:
        self._machine.synchronize()
        expected.check_results(baseline.compute_arrays(), is_baseline=True)
        row["peers"][name] = seconds = self._machine.time_call(baseline.call)
        can_use_events = baseline.uses_default_stream and seconds < MIN_SINGLE_RUN_SECONDS
        if can_use_events and (device_seconds := self._machine.time_device(baseline.call)):
            row["peer_device_seconds"][name] = device_seconds

    def _measure_growth(self, case: Case, row: Row) -> None:
        small = case.scale_size(0.1)
        if math.isclose(small.element_count, case.element_count / 10, rel_tol=0.5):
            data = generate_inputs(small, self._machine.xp)
            call = make_cuops_call(small, data)
            ExpectedResult(small, data).check_results(call())
            per_element = self._machine.time_call(call) / small.element_count
            # Whole rows may not make an exact tenth.
            row["growth"] = 10 * row["seconds"] / case.element_count / per_element

    def _print_row(self, row: Row) -> None:
        device_seconds = {"cuops": row.get("device_seconds"), **row["peer_device_seconds"]}
        for name, seconds in ({"cuops": row.get("seconds")} | row["peers"]).items():
            times = [format_microseconds(t) for t in (seconds, device_seconds.get(name))]
            result = "{:>12} us, on the device {}".format(*times)
            print(f"    {name:<42}{'' if self._machine.is_simulated else result}")
        for name, problem in row["problems"].items():
            print(f"    {name}: {problem}")
        print(f"    FAILED: {row['error']}" if "error" in row else "", flush=True)
