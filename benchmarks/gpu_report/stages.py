"""The stages of a report. Each runs in its own process, and saves its results as it goes."""

import collections
import contextlib
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.baselines import GPU_LIBRARIES, cub
from benchmarks.cases import CASES, Case, select_cases
from benchmarks.compare import Comparison
from benchmarks.random_shapes import draw_cases
from benchmarks.results import ROOT, Row, describe_error, get_file_stem, save_results
from benchmarks.survey import run_survey
from benchmarks.timing import Gpu, count_usable_cores
from benchmarks.tuning import (
    Experiment,
    list_sweep_experiments,
    list_variant_experiments,
    run_experiments,
)

SURVEY_CASES = 90
MAX_SURVEY_ELEMENTS = 2**26
SWEPT_CONSTANTS_PER_FAMILY = 6
# A process may hold several GB of device memory.
MAX_COMPILE_PROCESSES = 14
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short"]
TEST_OUTCOME = re.compile(r"^\[gw\d+\] .*?(PASSED|FAILED|ERROR|SKIPPED) (.*?)\s*$")


@dataclass(frozen=True)
class Options:
    device_name: str
    is_simulated: bool
    output_directory: Path
    stages: Sequence[str]
    select: str | None
    seed: int
    commit: str | None

    def get_path(self, stage: str) -> Path:
        stem = get_file_stem(self.device_name)
        return self.output_directory / (
            f"{stem}.json" if stage == "cases" else f"{stem}/{stage}.json"
        )

    def list_cases(self) -> list[Case]:
        return [self._fit_size(case) for case in select_cases(self.select)]

    def list_libraries(self) -> Sequence[str]:
        return ("cupy", "torch") if self.is_simulated else GPU_LIBRARIES

    def list_survey_cases(self) -> list[tuple[str, Case]]:
        if self.is_simulated:
            return draw_cases(self.seed, 9, 3000)
        return draw_cases(self.seed, SURVEY_CASES, MAX_SURVEY_ELEMENTS)

    def list_experiments(self) -> list[Experiment]:
        cases = self.list_cases()
        families = {case.family for case in cases}
        variants = [
            each._replace(case=self._fit_size(each.case))
            for each in list_variant_experiments()
            if each.family in families
        ]
        max_constants = 1 if self.is_simulated else SWEPT_CONSTANTS_PER_FAMILY
        return variants + list_sweep_experiments(cases, max_constants=max_constants)

    def list_test_families(self) -> list[str]:
        if self.select is None:
            return sorted(path.parent.name for path in ROOT.glob("tests/*/kernel_cases.py"))
        return sorted({case.family for case in self.list_cases()})

    def _fit_size(self, case: Case) -> Case:
        return case.scale_size(0) if self.is_simulated else case


def compile_kernels(options: Options, timeout: float) -> None:
    """Fill the disk caches of every compiler, by running the timed stages once in parallel."""
    jobs: list[tuple[Any, ...]] = []
    if "cases" in options.stages:
        cases = options.list_cases()
        libraries = [name for name in options.list_libraries() if name != "cub"]
        if "cub" in options.list_libraries():
            builds = {(name, case.dtype) for case in cases for name in cub.list_algorithms(case)}
            jobs += [(cub.build_library, *build) for build in sorted(builds)]
        jobs += [(_warm_up, _compare_case, case, libraries) for case in cases]
    if "survey" in options.stages:
        jobs += [(_warm_up, run_survey, [pair]) for pair in options.list_survey_cases()]
    if "tuning" in options.stages:
        jobs += [(_warm_up, run_experiments, [each]) for each in options.list_experiments()]
    os.environ |= {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "OMP_NUM_THREADS": "1"}
    process_count = min(count_usable_cores(), MAX_COMPILE_PROCESSES)
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        for number, future in enumerate([pool.submit(*job) for job in jobs], 1):
            error = future.exception()
            note = describe_error(error) if isinstance(error, Exception) else ""
            print(f"compiled {number} of {len(jobs)} {note}", flush=True)


def run_tests(options: Options, timeout: float) -> None:
    """The CUDA tests: of the selected families, or only their kernel cases in a simulator."""
    families = options.list_test_families()
    arguments = [] if options.select is None else [f"tests/{family}" for family in families]
    if options.is_simulated:
        arguments = _select_kernel_tests(families)
    command = [*PYTEST, "-v", "-n", str(count_usable_cores()), "-m", "not huge and not host"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    gpu = Gpu()
    counts: collections.Counter[str] = collections.Counter()
    failures: list[Row] = []
    saved_time = 0.0
    with subprocess.Popen(
        command + arguments, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout or ():
            if outcome := TEST_OUTCOME.match(line):
                counts[outcome[1].lower()] += 1
                if outcome[1] in ("FAILED", "ERROR"):
                    failures.append({"name": outcome[2], "error": outcome[1]})
                if time.monotonic() > saved_time + 1:
                    save_results(options.get_path("tests"), gpu, failures, counts=counts)
                    saved_time = time.monotonic()
            elif line.strip() and not line.startswith("tests/"):
                print(line, end="", flush=True)
    save_results(options.get_path("tests"), gpu, failures, counts=counts)
    sys.exit(process.returncode)


def time_cases(options: Options, timeout: float) -> None:
    gpu = Gpu()
    comparison = Comparison(gpu, options.list_libraries(), timeout)
    rows: list[Row] = []
    for row in comparison.run_cases(options.list_cases()):
        rows.append(row)
        is_complete = len(rows) == len(CASES) and all("speedup" in row for row in rows)
        metadata = {"complete": is_complete and not gpu.is_simulated, "commit": options.commit}
        save_results(
            options.get_path("cases"), gpu, rows, **metadata, bandwidth=comparison.bandwidth
        )
    sys.exit(any("error" in row for row in rows))


def time_survey(options: Options, timeout: float) -> None:
    gpu = Gpu()
    _save_each_row(options, "survey", gpu, run_survey(gpu, options.list_survey_cases()))


def time_tuning(options: Options, timeout: float) -> None:
    gpu = Gpu()
    _save_each_row(options, "tuning", gpu, run_experiments(gpu, options.list_experiments()))


def run_sanitizer(options: Options, timeout: float) -> None:
    if options.is_simulated or not shutil.which("compute-sanitizer"):
        print("Skipped: this stage needs compute-sanitizer on PATH, and a real GPU.")
        return

    def sanitize_family(tool: str, family: str) -> Row:
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        command += ["--print-limit", "4", *PYTEST, "-q", *_select_kernel_tests([family])]
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        print(f"{tool} {family}:\n{process.stdout[-6000:]}{process.stderr[-1000:]}", flush=True)
        verdict = " ".join(re.findall(r"(?:ERROR|RACECHECK) SUMMARY.*|\d+ failed", process.stdout))
        return {"name": f"{tool} {family}", "error" if process.returncode else "verdict": verdict}

    with ThreadPoolExecutor(count_usable_cores()) as pool:
        futures = [
            pool.submit(sanitize_family, tool, family)
            for tool in ("memcheck", "racecheck")
            for family in options.list_test_families()
        ]
        _save_each_row(
            options, "sanitizer", Gpu(), (each.result() for each in as_completed(futures))
        )


def _select_kernel_tests(families: Sequence[str]) -> list[str]:
    return [f"tests/test_kernels.py::test_every_kernel_is_launched[{name}]" for name in families]


def _save_each_row(options: Options, stage: str, gpu: Gpu, results: Iterable[Row]) -> None:
    rows = []
    for row in results:
        rows.append(row)
        save_results(options.get_path(stage), gpu, rows, commit=options.commit, seed=options.seed)
    sys.exit(any("error" in row for row in rows))


def _compare_case(gpu: Gpu, case: Case, libraries: Sequence[str]) -> Iterable[Row]:
    return Comparison(gpu, libraries, float("inf")).run_cases([case])


def _warm_up(run: Callable[..., Iterable[Row]], *args: Any) -> None:
    gpu = WarmUpGpu()
    with contextlib.redirect_stdout(None):
        list(run(gpu, *args))
    gpu.free_memory()


class WarmUpGpu(Gpu):
    """A GPU on which nothing is timed, so that each call runs only for its check."""

    def _measure_median(self, measure: Callable[[], float]) -> float:
        return 1.0
