"""The device under test, and how a call is timed on it."""

import contextlib
import gc
import importlib
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

from cuops.core.devices import diagnose_gpu
from cuops.core.primitive import clear_plans

SECONDS_PER_TIMING = 0.2
MIN_REPEATS = 3
MIN_SINGLE_RUN_SECONDS = 0.5  # a slower call is timed once
# Environment variables that change the speed of cuops or of a baseline.
SETTINGS_PATTERN = r"\w+_THREADS|CUPY_ACCELERATORS|XLA_FLAGS"

type Call = Callable[[], Any]


class Machine:
    """The CPU, with warm caches."""

    xp: ModuleType = np
    name = "cpu"
    is_simulated = False
    copy_bytes = 2**28
    max_repeats = 25

    def describe_hardware(self) -> dict[str, Any]:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        return {
            "cpu": model[1] if model else platform.processor(),
            "threads": count_usable_cores(),
            "settings": {k: v for k, v in os.environ.items() if re.fullmatch(SETTINGS_PATTERN, k)},
        }

    def synchronize(self) -> None:
        pass

    def flush_cache(self) -> None:
        pass

    def free_memory(self) -> None:
        gc.collect()

    def skip_kernels(self) -> contextlib.AbstractContextManager[object]:
        """A context in which a simulator spends no time on running kernels."""
        return contextlib.nullcontext()

    def time_call(self, call: Call) -> float:
        """The median seconds from the start of a warmed-up call until the device is idle."""

        def measure_once() -> float:
            self.flush_cache()
            self.synchronize()
            start = time.perf_counter()
            _results = call()  # freed after the clock stops
            self.synchronize()
            return time.perf_counter() - start

        return self._measure_median(measure_once)

    def time_device(self, call: Call) -> float | None:
        return None

    def time_kernels(self, call: Call) -> list[tuple[str, float]]:
        return []

    def measure_copy_bandwidth(self) -> float:
        """Bytes read plus bytes written per second."""
        source = self.xp.arange(self.copy_bytes // 8)
        target = source.copy()

        def copy_array() -> None:
            self.xp.copyto(target, source)

        copy_array()
        return 2 * source.nbytes / (self.time_device(copy_array) or self.time_call(copy_array))

    def _measure_median(self, measure: Callable[[], float]) -> float:
        times = [measure()]
        if times[0] < MIN_SINGLE_RUN_SECONDS:
            while len(times) < self.max_repeats and (
                len(times) < MIN_REPEATS or sum(times) < SECONDS_PER_TIMING
            ):
                times.append(measure())
        return statistics.median(times)


class Gpu(Machine):
    """CuPy's current device, with the L2 cache flushed before each call."""

    def __init__(self) -> None:
        if problem := diagnose_gpu():
            raise SystemExit(f"This command needs a GPU. {problem}.")
        self.xp = cupy = importlib.import_module("cupy")
        self._device = cupy.cuda.Device()
        self.name = cupy.cuda.runtime.getDeviceProperties(self._device.id)["name"].decode()
        self.is_simulated = "gpusim" in self.name
        self.attributes = self._device.attributes
        self.copy_bytes = 2**12 if self.is_simulated else 2**30
        self.max_repeats = 1 if self.is_simulated else 25
        flush_bytes = 2**8 if self.is_simulated else 4 * self.attributes["L2CacheSize"]
        self._flush_buffer = cupy.zeros(flush_bytes // 8, np.int64)
        self._sink = cupy.zeros(1, np.int64)
        # Writing would leave dirty lines, which the timed call would have to write back.
        self._read = cupy.ElementwiseKernel("int64 x", "raw int64 y", "if (x) y[0] = x", "flush_l2")

    def describe_hardware(self) -> dict[str, Any]:
        runtime = self.xp.cuda.runtime
        cuda = {"driver": runtime.driverGetVersion(), "runtime": runtime.runtimeGetVersion()}
        return super().describe_hardware() | {"cuda": cuda}

    def synchronize(self) -> None:
        self._device.synchronize()

    def flush_cache(self) -> None:
        self._read(self._flush_buffer, self._sink)

    def free_memory(self) -> None:
        super().free_memory()
        self.xp.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def skip_kernels(self) -> contextlib.AbstractContextManager[object]:
        if self.is_simulated:
            return importlib.import_module("gpusim").skip_kernels()
        return super().skip_kernels()

    def time_device(self, call: Call) -> float:
        """The median seconds between two events around a call that uses the default stream."""

        def measure_once() -> float:
            self._fill_queue()
            start = self._record_event()
            _results = call()
            stop = self._record_event()
            stop.synchronize()
            return self.xp.cuda.get_elapsed_time(start, stop) / 1e3

        return self._measure_median(measure_once)

    def time_kernels(self, call: Call) -> list[tuple[str, float]]:
        """The name and median seconds of each kernel that a call of cuops launches."""
        from cuops.cuda import compiler

        load_instance = compiler._load_instance
        launches: list[tuple[str, Any, Any]] = []

        def load_timed_kernel(file: str, instance: str, shared_bytes: int) -> Callable[..., None]:
            kernel = load_instance(file, instance, shared_bytes)

            def launch_kernel(*args: Any) -> None:
                start = self._record_event()
                kernel(*args)
                launches.append((instance, start, self._record_event()))

            return launch_kernel

        runs = []
        clear_plans()
        with mock.patch.object(compiler, "_load_instance", load_timed_kernel):
            for _ in range(min(self.max_repeats, 5)):
                launches.clear()
                self._fill_queue()
                call()
                self.synchronize()
                runs.append([self.xp.cuda.get_elapsed_time(*pair) / 1e3 for _, *pair in launches])
        clear_plans()
        medians = map(statistics.median, zip(*runs, strict=True))
        return [(name, seconds) for (name, *_), seconds in zip(launches, medians, strict=True)]

    def _fill_queue(self) -> None:
        """Keep the device busy while the host queues a whole call."""
        for _ in range(6):
            self.flush_cache()

    def _record_event(self) -> Any:
        event = self.xp.cuda.Event()
        event.record()
        return event


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
