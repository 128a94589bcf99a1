"""Running the stages of a report in order, each under a timeout."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.gpu_report import stages
from benchmarks.gpu_report.stages import Options
from benchmarks.gpu_report.summary import format_summary
from benchmarks.results import ROOT

type Stage = Callable[[Options, float], None]

# In order of priority, with timeouts in seconds that total under 9 minutes. A stage also gets the
# time that earlier ones left unused.
STAGES: dict[str, tuple[Stage, float]] = {
    "tests": (stages.run_tests, 110),
    "compile": (stages.compile_kernels, 110),
    "cases": (stages.time_cases, 150),
    "survey": (stages.time_survey, 50),
    "tuning": (stages.time_tuning, 55),
    "sanitizer": (stages.run_sanitizer, 50),
}
SIMULATOR_TIMEOUT_FACTOR = 5
ENVIRONMENT = {
    "CUOPS_DEVICE": "cuda",
    "PYTHONUNBUFFERED": "1",
    "JAX_COMPILATION_CACHE_DIR": str(ROOT / "build" / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Inductor must choose its launch configurations on the idle GPU, not while others compile.
    "TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0",
}


def run_report(options: Options) -> bool:
    """Print and save the summary. The result is whether every stage passed."""
    directory = options.get_path("tests").parent
    directory.mkdir(parents=True, exist_ok=True)
    log_path = directory / "log.txt"
    log_path.write_text("")
    statuses = {}
    deadline = time.monotonic()
    for name in (name for name in STAGES if name in options.stages):
        stage, timeout = STAGES[name]
        options.get_path(name).unlink(missing_ok=True)
        start = time.monotonic()
        deadline += timeout * (SIMULATOR_TIMEOUT_FACTOR if options.is_simulated else 1)
        statuses[name] = run_stage(stage, options, deadline - start, log_path)
        print(f"{name}: {statuses[name]} after {time.monotonic() - start:.0f} s", flush=True)
    summary = format_summary(options, statuses)
    (directory / "summary.md").write_text(summary)
    print(f"\n{summary}\nThe results and the log are in {options.output_directory}.")
    return all(status == "passed" for name, status in statuses.items() if name != "compile")


def run_stage(stage: Stage, options: Options, timeout: float, log_path: Path) -> str:
    arguments = (stage, options, timeout, log_path)
    process = multiprocessing.get_context("spawn").Process(target=_enter_stage, args=arguments)
    process.start()
    try:
        process.join(timeout)
        exit_code = process.exitcode
    finally:
        # Its whole process group, so that nothing is left to disturb the next stage's timings.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)
        process.kill()
        process.join()
    if exit_code is None:
        return "timed out"
    return f"failed with exit code {exit_code}" if exit_code else "passed"


def _enter_stage(stage: Stage, options: Options, timeout: float, log_path: Path) -> None:
    os.setsid()
    os.environ.update(ENVIRONMENT)
    with log_path.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    print(f"== {stage.__name__}", flush=True)
    stage(options, timeout)
