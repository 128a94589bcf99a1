"""What a new process pays: the import, and compiling kernels."""

import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.cases import Case
from benchmarks.cuops_calls import make_cuops_call
from benchmarks.host_overhead import make_operands, make_small_ops
from benchmarks.inputs import generate_inputs
from benchmarks.results import ROOT
from benchmarks.timing import Gpu

IMPORT_SCRIPT = (
    "import numpy, time; t = time.perf_counter(); import cuops; print(time.perf_counter() - t)"
)


def print_import_time(repeats: int = 5) -> None:
    command = [sys.executable, "-c", IMPORT_SCRIPT]
    # An installed package has its bytecode, so let the first run write it.
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        runs = [subprocess.check_output(command, cwd=ROOT, env=env) for _ in range(repeats)]
    seconds = min(map(float, runs))
    print(f"import cuops adds {seconds * 1e3:.1f} ms to import numpy", flush=True)


def print_first_calls(cases: Sequence[Case]) -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as fresh:
        times = fresh.submit(_time_first_calls, cases, cache).result()
    print(f"The longest of {len(times)} first calls in one process, with an empty kernel cache:")
    for name in sorted(times, key=times.__getitem__, reverse=True)[:3]:
        print(f"    {times[name]:.2f} s  {name}")


def _time_first_calls(cases: Sequence[Case], cache: str) -> dict[str, float]:
    os.environ.update(CUPY_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
    gpu = Gpu()

    def time_call(call: Callable[[], Any]) -> float:
        gpu.synchronize()
        with gpu.skip_kernels():
            start = time.perf_counter()
            call()
            return time.perf_counter() - start

    x, *others = make_operands(gpu.xp)
    times = {
        name: time_call(functools.partial(op, x)) for name, op in make_small_ops(*others).items()
    }
    for case in cases:
        times[case.name] = time_call(make_cuops_call(case, generate_inputs(case, gpu.xp)))
    return times
