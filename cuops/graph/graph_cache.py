"""The CUDA graphs of one function: when to capture, replay, or run op by op."""

import threading
from collections.abc import Container
from typing import Any

import cupy

from cuops.core.spec import Array
from cuops.graph.replay import Replay
from cuops.graph.schedule import Schedule

MAX_GRAPHS_PER_FUNCTION = 8
# A capture costs several uncaptured calls, so after the first few not every miss may make one.
MISSES_PER_EVICTION = 16


class GraphCache:
    def __init__(self) -> None:
        self._replays: dict[tuple[Any, ...], Replay] = {}
        self._capture_count = 0
        self._miss_count = 0
        self._lock = threading.Lock()

    def run_schedule(
        self, schedule: Schedule, arrays: list[Array], constants: list[Array], device: int
    ) -> list[Array]:
        """The schedule's outputs, for inputs and constants that are all on `device`."""
        if cupy.cuda.runtime.getDevice() != device:
            with cupy.cuda.Device(device):
                return self.run_schedule(schedule, arrays, constants, device)
        stream = cupy.cuda.get_current_stream()
        if stream.ptr and stream.is_capturing():
            return schedule.compute_outputs(arrays + constants)
        # A replay's buffers serve one stream and one thread, so that no two calls overlap in them.
        layouts = [(array.shape, array.strides, array.dtype) for array in arrays + constants]
        key = (schedule, device, stream.ptr, threading.get_ident(), *layouts)
        if replay := self._replays.get(key):
            return replay.launch_graphs(arrays, constants)
        if self._capture_count >= MAX_GRAPHS_PER_FUNCTION:
            self._miss_count += 1
            if self._miss_count % MISSES_PER_EVICTION:
                return schedule.compute_outputs(arrays + constants)
        replay = Replay(schedule, arrays, constants)
        with self._lock:
            self._capture_count += 1
            self._replays[key] = replay
            if len(self._replays) > MAX_GRAPHS_PER_FUNCTION:
                del self._replays[next(iter(self._replays))]
        return replay.copy_results()

    def retain_schedules(self, schedules: Container[Schedule]) -> None:
        with self._lock:
            self._replays = {key: r for key, r in self._replays.items() if key[0] in schedules}
