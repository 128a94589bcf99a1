"""Helpers that the GPU tests of the gather and scatter families share."""

import functools

import numpy as np

from cuops.core.arrays import collapse_broadcast
from tests.support import (
    move_to_test_device,
)

copy_to_gpu = functools.partial(move_to_test_device, device="cuda")


def make_indices(shape, extent, pattern="uniform", seed=0):
    rng = np.random.default_rng(seed)
    if pattern == "hot":
        return np.full(shape, extent // 2)
    if pattern == "zipf":
        return rng.permutation(extent)[rng.zipf(1.3, shape) % extent]
    if pattern == "out of range":
        return rng.integers(-extent - 2, extent + 2, shape)
    uniform = rng.integers(0, extent, shape)
    return np.sort(uniform) if pattern == "sorted" else uniform


def trace_call(gpusim, function, *arrays):
    """A trace of one call, and its traffic over the compulsory bytes."""
    on_device = [copy_to_gpu(a) for a in arrays]
    with gpusim.trace() as trace:
        results = function(*on_device)
    results = results if isinstance(results, tuple) else (results,)
    assert not trace.syncs
    assert not trace.total("local_accesses")
    compulsory = sum(collapse_broadcast(a).nbytes for a in arrays) + sum(r.nbytes for r in results)
    return trace, trace.memory_bytes / compulsory
