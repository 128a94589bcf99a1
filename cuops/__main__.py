"""`python -m cuops`: say which device is in use, and check each kernel family against NumPy."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import cuops
from cuops.core.arrays import CPU
from cuops.core.devices import diagnose_gpu, move_to_device, resolve_device

ROWS, COLUMNS, TARGETS, K = 256, 1024, 1000, 8
_REPEATS = 3


def main() -> int:
    try:
        device = resolve_device(None)
    except (RuntimeError, ValueError) as error:
        print(f"cuops: {error}.", file=sys.stderr)
        return 1
    print(f"cuops {cuops.__version__} on {_describe_device(device)}.\n")
    print(f"{f'{ROWS} x {COLUMNS} float32':<24}{'first call':>12}{'next calls':>12}{'NumPy':>12}")
    agreed = [
        _run_check(name, cuops_call, numpy_call, device)
        for name, cuops_call, numpy_call in _list_checks(device)
    ]
    return 0 if all(agreed) else 1


def _describe_device(device: int) -> str:
    chosen = os.environ.get("CUOPS_DEVICE")
    if device == CPU:
        return f"the CPU, with NumPy: {f'CUOPS_DEVICE is {chosen}' if chosen else diagnose_gpu()}"
    cupy = importlib.import_module("cupy")
    name = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode()
    reason = f"CUOPS_DEVICE is {chosen}" if chosen else f"CuPy {cupy.__version__} found it"
    return f"cuda:{device}, {name}: {reason}"


def _list_checks(device: int) -> list[tuple[str, Callable[[], Any], Callable[[], Any]]]:
    rng = np.random.default_rng(0)
    host = rng.normal(size=(ROWS, COLUMNS)).astype(np.float32)
    host_ids, host_start = rng.integers(TARGETS, size=host.size), np.zeros(TARGETS, np.float32)
    offsets = np.arange(0, host.size + 1, 16)
    x, ids, start = (move_to_device(array, device) for array in (host, host_ids, host_start))
    segments = cuops.Segments.from_offsets(offsets)

    def scatter_by_numpy() -> np.ndarray:
        result = host_start.copy()
        np.maximum.at(result, host_ids, host.ravel())
        return result

    def compute_gradient() -> Any:
        leaf = cuops.as_tensor(x, stop_gradient=False)
        return cuops.grad(cuops.max_with_index(leaf, 1).values, leaf)[0].data

    return [
        ("max_with_index", lambda: cuops.max_with_index(x, 1).indices, lambda: host.argmax(1)),
        ("argsort", lambda: cuops.argsort(x), lambda: host.argsort(kind="stable")),
        ("topk", lambda: cuops.topk(x, K).values, lambda: -np.sort(-host)[:, :K]),
        (
            "scatter_reduce amax",
            lambda: cuops.scatter_reduce(start, 0, ids, x.ravel(), "amax"),
            scatter_by_numpy,
        ),
        (
            "segment_reduce amin",
            lambda: cuops.segment_reduce(x.ravel(), segments, "amin"),
            lambda: np.minimum.reduceat(host.ravel(), offsets[:-1]),
        ),
        (
            "max and its backward",
            compute_gradient,
            lambda: np.arange(COLUMNS) == host.argmax(1)[:, None],
        ),
    ]


def _run_check(
    name: str, cuops_call: Callable[[], Any], numpy_call: Callable[[], Any], device: int
) -> bool:
    first = _time_call(cuops_call, device)
    later = min(_time_call(cuops_call, device) for _ in range(_REPEATS))
    reference = min(_time_call(numpy_call, CPU) for _ in range(_REPEATS))
    agrees = np.array_equal(move_to_device(cuops_call(), CPU), numpy_call())
    times = "".join(f"{1e3 * seconds:9.2f} ms" for seconds in (first, later, reference))
    print(f"{name:<24}{times}  {'matches NumPy' if agrees else 'DIFFERS FROM NUMPY'}", flush=True)
    return agrees


def _time_call(call: Callable[[], Any], device: int) -> float:
    started = time.perf_counter()
    call()
    if device != CPU:
        sys.modules["cupy"].cuda.get_current_stream().synchronize()
    return time.perf_counter() - started


if __name__ == "__main__":
    sys.exit(main())
