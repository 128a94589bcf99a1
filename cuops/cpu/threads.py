"""Running tasks on several threads, which NumPy allows by releasing the GIL."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from cuops.cpu import tuning

# A decorator: overflow, NaN and infinity are valid results, not errors.
ignore_float_errors = np.errstate(all="ignore")


def get_thread_count() -> int:
    """`CUOPS_NUM_THREADS`, or else the number of CPUs that this process may run on."""
    if text := os.environ.get("CUOPS_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(
                f"CUOPS_NUM_THREADS is {text!r}, but must be a positive integer; "
                "1 disables threading"
            )
        return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@ignore_float_errors
def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], is_serial: bool = False
) -> list[Result]:
    """`list(map(function, items))` with NumPy's warnings off; in one thread if `is_serial`.

    The calling thread takes items too, and waits only for workers that have started, so nested
    calls cannot deadlock. If several items fail, the first one's error is raised.
    """
    if is_serial or len(items) < 2 or (thread_count := get_thread_count()) == 1:
        return [function(item) for item in items]
    worker_count = min(thread_count, max(2, len(items) // tuning.MIN_TILES_PER_THREAD)) - 1
    worker_locks = [threading.Lock() for _ in range(worker_count)]
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    pending = deque((k, function, item, results, errors) for k, item in enumerate(items))
    try:
        # No thread can start once the interpreter is shutting down.
        with contextlib.suppress(RuntimeError):
            _pool.submit_jobs(pending, worker_locks)
        _run_pending(pending, threading.Lock())
    finally:
        pending.clear()  # a worker that starts late finds no task, and keeps no array alive
        for lock in worker_locks:
            with lock:
                pass
    if errors:
        raise errors.pop(min(errors))
    return results


@ignore_float_errors
def _run_pending(pending: deque[tuple[Any, ...]], lock: threading.Lock) -> None:
    with lock:
        while True:
            try:
                k, function, item, results, errors = pending.popleft()
            except IndexError:
                return
            try:
                results[k] = function(item)
            except Exception as error:
                errors[k] = error
                pending.clear()


class _WorkerPool:
    """Daemon threads that call `_run_pending`.

    A `ThreadPoolExecutor` takes 30 to 50 us longer for each call, mostly in switches of the GIL.
    """

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._jobs: SimpleQueue[tuple[deque[tuple[Any, ...]], threading.Lock]] = SimpleQueue()
        self._thread_count = 0
        self._start_lock = threading.Lock()

    def submit_jobs(self, pending: deque[tuple[Any, ...]], locks: list[threading.Lock]) -> None:
        """Queue one job for each of `locks`, and start threads until there are as many."""
        with self._start_lock:
            while self._thread_count < len(locks):
                name = f"cuops_{self._thread_count}"
                threading.Thread(target=self._run_jobs, name=name, daemon=True).start()
                self._thread_count += 1
        for lock in locks:
            self._jobs.put((pending, lock))

    def _run_jobs(self) -> None:
        while True:
            _run_pending(*self._jobs.get())


_pool = _WorkerPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset_state)  # a child inherits no threads
