"""Limits on the simulator's counters for `topk` and `segment_topk`."""

import numpy as np
import pytest

import cuops
from cuops.cuda.tuning import topk as tuning
from tests.support import (
    BFLOAT16,
    make_sample,
    move_to_test_device,
)
from tests.topk.inputs import make_segment_lengths

pytestmark = pytest.mark.usefixtures("cupy")


def trace_call(gpusim, call, *operands):
    """The trace of a call, and its traffic over the compulsory bytes."""
    call()
    with gpusim.trace() as trace:
        results = call()
    assert not trace.syncs
    return trace, trace.memory_bytes / sum(array.nbytes for array in (*operands, *results))


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "instructions"),
    [
        ((2048, 64), "float32", 8, 36),
        ((1024, 64), "float32", 32, 78),
        ((128, 1024), "float32", 32, 30),
        ((2, 128256), BFLOAT16, 50, 8),
        ((4, 32768), "float32", 1024, 29),
    ],
)
def test_many_rows_are_read_once(gpusim, saturated_gpu, shape, dtype, k, instructions):
    x = move_to_test_device(make_sample(shape, dtype), "cuda")
    trace, traffic = trace_call(gpusim, lambda: cuops.topk(x, k), x)
    assert len(trace.kernels) == 1
    assert traffic <= 1.01
    assert trace.total("local_accesses") == 0
    if x.device.compute_capability == "90":
        assert 32 * trace.total("instructions") / x.size <= instructions
        assert trace.total("spilled_bytes") == 0


@pytest.mark.parametrize(
    ("shape", "axis", "k"), [((128256,), 0, 50), ((2**18,), 0, 1024), ((8192, 16), 0, 8)]
)
@pytest.mark.parametrize("kind", ["random", "constant", "ascending"])
def test_few_rows_are_split_and_read_about_once(gpusim, shape, axis, k, kind):
    host_x = make_sample(shape)
    host_x = {
        "random": host_x,
        "constant": np.ones_like(host_x),
        "ascending": np.sort(host_x, axis),
    }[kind]
    x = move_to_test_device(host_x, "cuda")
    trace, traffic = trace_call(gpusim, lambda: cuops.topk(x, k, axis), x)
    assert len(trace.kernels) == 2
    assert traffic <= 1.4


def test_loads_of_many_columns_are_coalesced(gpusim, saturated_gpu):
    x = move_to_test_device(make_sample((1500, 64)), "cuda")
    trace, _ = trace_call(gpusim, lambda: cuops.topk(x, 8, 0), x)
    assert trace.total("load_bytes") <= 1.2 * x.nbytes


def assert_cost_within_sort(gpusim, cupy, topk, sort, x):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        result_bytes = sum(result.nbytes for result in topk())
    assert pool.total_bytes() - result_bytes <= 2 * (x.nbytes + result_bytes)
    topk_trace, sort_trace = (trace_call(gpusim, call)[0] for call in (topk, sort))
    assert topk_trace.memory_bytes <= sort_trace.memory_bytes
    assert len(topk_trace.kernels) <= len(sort_trace.kernels)


@pytest.mark.parametrize(
    ("shape", "k"),
    [((8, 4096), 2000), ((3, 8000), 5000), ((8, 300), 300), ((2**16,), 5000), ((2**16,), 20000),
     ((2**16,), 2**15), ((2**16,), 65000)],
)  # fmt: skip
def test_a_large_k_costs_no_more_than_the_sort(gpusim, cupy, shape, k):
    x = move_to_test_device(make_sample(shape), "cuda")
    calls = lambda: cuops.topk(x, k), lambda: cuops.compat.sort(x, descending=True)
    assert_cost_within_sort(gpusim, cupy, *calls, x)


@pytest.mark.parametrize("k", [4097, 12000, 29000])
def test_a_large_k_of_segments_costs_no_more_than_their_sort(gpusim, cupy, k):
    x = move_to_test_device(make_sample(60000), "cuda")
    segments = cuops.Segments.from_offsets([0, 30000, 60000])
    calls = lambda: cuops.segment_topk(x, k, segments), lambda: cuops.segment_sort(x, segments)
    assert_cost_within_sort(gpusim, cupy, *calls, x)


def test_radix_select_skips_batches_above_the_threshold(gpusim):
    x = move_to_test_device(np.sort(make_sample(2**18)), "cuda")
    # Polling adds a varying number of loads, so the minimum is closest to the real reads.
    traces = (trace_call(gpusim, lambda: cuops.topk(x, 5000), x)[0] for _ in range(6))
    min_load_bytes = min(trace.total("load_bytes") for trace in traces)
    assert min_load_bytes <= 3 * x.nbytes  # four reads and the histograms would be 5.5


@pytest.mark.parametrize("kind", ["short", "power law", "one giant"])
def test_segments_are_read_about_once(gpusim, kind):
    offsets = move_to_test_device(np.cumsum([0, *make_segment_lengths(kind, 2**16)]), "cuda")
    x = move_to_test_device(make_sample(int(offsets[-1])), "cuda")
    segments = cuops.Segments.from_offsets(offsets)
    topk, traffic = trace_call(gpusim, lambda: cuops.segment_topk(x, 4, segments), x, offsets)
    sort, _ = trace_call(gpusim, lambda: cuops.segment_sort(x, segments), x, offsets)
    assert traffic <= 1.15
    assert len(topk.kernels) <= 4
    assert topk.memory_bytes <= 0.7 * sort.memory_bytes


@pytest.mark.parametrize(
    ("shape", "k"), [((2**33,), 20), ((2**32 + 1, 64), 8), ((70000, 9000), 20), ((9, 2**30), 5000)]
)
def test_huge_arrays_are_planned(gpusim, cupy, shape, k, override_tuning):
    override_tuning(tuning, MIN_ITEMS_PER_THREAD=2**40)
    broadcast = cupy.broadcast_to(cupy.zeros(1, "float32"), shape)
    allocation = cupy.cuda.alloc(512)
    with cupy.cuda.using_allocator(lambda _: allocation), gpusim.skip_kernels():
        dense = cupy.empty(shape, "float32")
        # With a large k, a broadcast is collapsed first, which test_broadcast.py covers.
        for x in (dense,) if k > 4096 else (dense, broadcast):
            values, indices = cuops.topk(x, k)
            assert values.shape == indices.shape == (*shape[:-1], k)
