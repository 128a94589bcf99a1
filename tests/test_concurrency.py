"""Threads, streams and several GPUs."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuops
from cuops.core.primitive import clear_plans
from tests import reference
from tests.support import assert_close, assert_identical, make_sample

IDS = np.random.default_rng(0).integers(0, 30, 5000)


def run_workload(x, segments):
    """Calls that use a workspace, a status word and a lazily sorted order."""
    return (
        *cuops.compat.sort(x),
        *cuops.topk(x, 20),
        *cuops.segment_max_with_index(x, segments),
        cuops.scatter_reduce(x[:30], 0, IDS, x, "amax"),
    )


def compute_expected(x):
    return (
        *reference.sort(x),
        *reference.topk(x, 20),
        *reference.segment_arg_reduce(x, reference.group_by_ids(IDS, 30), True),
        reference.scatter_reduce(x[:30], 0, IDS, x, "amax"),
    )


@pytest.mark.parametrize("traced", [False, True])
def test_first_use_from_eight_threads(traced, device, copy_to_device):
    function = cuops.jit.to_static(run_workload, cuda_graph=True) if traced else run_workload
    segments, barrier = cuops.Segments.from_ids(IDS), threading.Barrier(8)
    clear_plans()

    def run_thread(seed):
        if device == "cuda":
            sys.modules["cupy"].cuda.Stream(non_blocking=True).use()
        inputs = [make_sample(5000, seed=seed), make_sample(5000, seed=seed + 8)]
        barrier.wait()
        for x in inputs:
            assert_identical(function(copy_to_device(x), segments), compute_expected(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_thread, range(8)))


def test_kernels_launch_on_the_current_stream(cupy, gpusim):
    x, segments = cupy.asarray(make_sample(5000)), cuops.Segments.from_ids(IDS)
    with cupy.cuda.Stream(non_blocking=True) as stream, gpusim.trace() as trace:
        run_workload(x, segments)
    assert {kernel["stream"] for kernel in trace.kernels} == {stream.ptr}


def test_kernels_launch_on_the_device_of_the_operands(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    host_x, segments = make_sample(5000), cuops.Segments.from_ids(IDS)
    replayed = cuops.jit.to_static(run_workload, cuda_graph=True)
    for device in (1, 0, 1):
        with cupy.cuda.Device(device):
            x, ids = cupy.asarray(host_x), cupy.asarray(IDS)
        with cupy.cuda.Device(1 - device):
            for groups in (segments, cuops.Segments.from_ids(ids)):
                for results in (run_workload(x, groups), replayed(x, groups), replayed(x, groups)):
                    assert {result.device.id for result in results} == {device}
                    assert_identical(results, compute_expected(host_x))
            leaf_tensor = cuops.as_tensor(x, stop_gradient=False)
            (leaf_tensor * leaf_tensor).sum().backward()
            assert_close(leaf_tensor.grad, 2 * host_x)
            cuops.maximum(x, x, out=x)
            assert cupy.cuda.runtime.getDevice() == 1 - device
    assert leaf_tensor.to("cuda:0").device == "cuda:0"
    with pytest.raises(ValueError, match="cuda:0 and cuda:1"):
        cuops.maximum(x, cupy.asarray(host_x))


def test_a_second_process_uses_the_kernel_cache(cupy):
    script = """
import cupy, cuops, sys
from cupy.cuda import compiler
x = cupy.asarray([[3.0, 1.0, 2.0]])
compile = compiler._compile_using_nvrtc_no_warning
if sys.argv[1] == "again":
    compiler._compile_using_nvrtc_no_warning = lambda source, *args: (
        sys.exit("compiled again") if source else compile(source, *args)
    )
assert cuops.argsort(x).get().tolist() == [[1, 2, 0]]
"""
    for run in ("first", "again"):
        subprocess.run([sys.executable, "-c", script, run], check=True)
