"""The NumPy path at real sizes: accuracy, memory, threads and indices past 32 bits."""

import os
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import numpy as np
import pytest

import cuops
from cuops.cpu.threads import get_thread_count, map_parallel
from tests import reference
from tests.cpu_support import iterate_layouts
from tests.support import BFLOAT16, assert_identical, make_sample

pytestmark = pytest.mark.filterwarnings("error")

SIZE = 1 << 22


def broadcast_scalar(value, shape, dtype):
    return np.broadcast_to(np.array(value, dtype), shape)


def measure_workspace(op, *args):
    """The peak bytes that a call allocates in addition to its results, and the results' bytes."""
    tracemalloc.start()
    try:
        results = op(*args)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    size = sum(r.nbytes for r in (results if isinstance(results, tuple) else [results]))
    return peak - size, size


def run_python(code):
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True, timeout=60)


@pytest.mark.parametrize("shape", [(SIZE,), (SIZE // 2, 2), (SIZE // 64, 64), (4, SIZE // 4)])
def test_float32_sums_stay_accurate(shape):
    x, index = np.full(shape, 0.3, "float32"), broadcast_scalar(0, shape, "int64")
    expected = np.full((1, *shape[1:]), 0.3)
    np.testing.assert_allclose(cuops.mean(x, 0, True), expected, 1e-5)
    np.testing.assert_allclose(cuops.mean(x, -1), 0.3, 1e-5)
    np.testing.assert_allclose(cuops.segment_reduce(x, [0, len(x)], "mean"), expected, 1e-5)
    for targets in (1, 1 << 20 if len(shape) == 1 else 2):
        sums = cuops.scatter_reduce(np.zeros((targets, *shape[1:]), "float32"), 0, index, x, "sum")
        np.testing.assert_allclose(sums[:1] / len(x), expected, 1e-5)


@pytest.mark.parametrize(
    "shape", [(50_001,), (1_500_001,), (20_001, 2), (5003, 7), (2001, 61), (901, 601), (301, 3, 9)]
)
def test_float32_means_stay_accurate_in_every_implementation(shape):
    for x in iterate_layouts(np.full(shape, 0.3, "float32")):
        for axes in [*range(x.ndim), None, sorted({0, x.ndim - 1})]:
            np.testing.assert_allclose(cuops.mean(x, axes), 0.3, 4e-6)


@pytest.mark.parametrize("dtype", ["float32", BFLOAT16], ids=str)
def test_twenty_million_ones_sum_exactly(dtype):
    ones, index = broadcast_scalar(1, 20_000_000, dtype), broadcast_scalar(0, 20_000_000, "int64")
    expected = np.array([20_000_000], dtype)
    assert_identical(cuops.sum(ones, keepdim=True), expected)
    assert_identical(cuops.segment_reduce(ones, [0, len(ones)], "sum"), expected)
    assert_identical(cuops.scatter_reduce(np.zeros(1, dtype), 0, index, ones, "sum"), expected)


VECTOR_SEGMENTS = cuops.Segments.from_lengths([SIZE // 2, *[16] * (SIZE // 32)])
MATRIX_SEGMENTS = cuops.Segments.from_lengths([SIZE // 128, *[16] * (SIZE // 2048)])
OPS = {
    "arg reduce": lambda x: cuops.max_with_index(x.reshape(1024, -1), 0),
    "flat arg reduce": lambda x: cuops.min_with_index(x.reshape(1024, -1).T),
    "aminmax": lambda x: cuops.aminmax(x.reshape(-1, 2), 1),
    "mean": lambda x: cuops.mean(x.reshape(-1, 4), 0),
    "sort": cuops.compat.sort,
    "values": lambda x: cuops.sort(x, descending=True),
    "topk": lambda x: cuops.topk(x, 100),
    "short topk": lambda x: cuops.topk(x.reshape(-1, 1024), 3),
    "wide topk": lambda x: cuops.topk(x, SIZE // 5),
    "wider topk": lambda x: cuops.topk(x, SIZE // 3),
    "segment sum": lambda x: cuops.segment_reduce(x, VECTOR_SEGMENTS, "sum"),
    "view's segments": lambda x: cuops.segment_max_with_index(x.reshape(64, -1).T, MATRIX_SEGMENTS),
    "segment arg reduce": lambda x: cuops.segment_max_with_index(x, VECTOR_SEGMENTS),
    "segment softmax": lambda x: cuops.segment_softmax(x, VECTOR_SEGMENTS),
    "segment topk": lambda x: cuops.segment_topk(x, 2, VECTOR_SEGMENTS),
}


@pytest.mark.parametrize("name", OPS)
def test_workspace_is_within_twice_inputs_and_outputs(name, monkeypatch):
    monkeypatch.setenv("CUOPS_NUM_THREADS", "4")
    clustered = 1 + make_sample(SIZE, "float64") * 1e-12
    clustered[::1000] = np.nan
    for x in (
        make_sample(SIZE, "int8"),
        make_sample(SIZE, "float16"),
        np.ones(SIZE, "float32"),
        clustered,
    ):
        workspace_bytes, output_bytes = measure_workspace(OPS[name], x)
        assert workspace_bytes <= 2 * (x.nbytes + output_bytes), x.dtype


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize(
    ("items", "targets", "width"),
    [(SIZE, 9, 1), (SIZE // 9, SIZE, 1), (SIZE // 2, SIZE, 1), (SIZE // 64, 1, 64)],
)
def test_scatter_workspace(dtype, items, targets, width):
    x, src = np.zeros((targets, width), dtype), np.ones((items, width), dtype)
    ids = np.random.default_rng(0).integers(0, targets, (items, 1))
    workspace_bytes, output_bytes = measure_workspace(
        cuops.scatter_reduce, x, 0, np.broadcast_to(ids, src.shape), src, "mean"
    )
    assert workspace_bytes <= 2 * (x.nbytes + ids.nbytes + src.nbytes + output_bytes)


@pytest.mark.parametrize(("shape", "axis"), [((1 << 15, 256), 0), ((32, 1 << 18), 1)])
def test_broadcast_operands_are_never_materialized(shape, axis, monkeypatch):
    monkeypatch.setenv("CUOPS_NUM_THREADS", "1")
    ones = broadcast_scalar(1, shape, "float32")
    index = np.broadcast_to(np.expand_dims(np.arange(shape[axis]) % 3, 1 - axis), shape)
    x = np.zeros([3 if k == axis else n for k, n in enumerate(shape)], "float32")
    assert measure_workspace(cuops.scatter_reduce, x, axis, index, ones, "sum")[0] < ones.nbytes / 4
    assert measure_workspace(cuops.take_along_axis, x, index, axis)[0] < ones.nbytes / 4
    assert measure_workspace(cuops.sum, ones, axis)[0] < ones.nbytes / 4
    assert (
        measure_workspace(cuops.segment_reduce, ones, [0, 1, len(ones)], "sum")[0] < ones.nbytes / 4
    )


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    x, ids = make_sample((SIZE // 32, 32)), np.random.default_rng(0).zipf(1.3, SIZE // 32) % 999
    index, segments = np.broadcast_to(ids[:, None], x.shape), cuops.Segments.from_ids(ids)
    runs = []
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("CUOPS_NUM_THREADS", threads)
        scattered = cuops.scatter_reduce(x[:999], 0, index, x, "mean")
        softmax = cuops.segment_softmax(x, segments)
        runs.append((scattered, softmax, cuops.sum(x, 0), cuops.argsort(x.ravel()[: 1 << 19])))
        assert_identical(runs[-1], runs[0])
    assert_identical(runs[0][3], reference.sort(x.ravel()[: 1 << 19])[1])


def test_num_threads_sets_the_thread_count(monkeypatch):
    monkeypatch.setenv("CUOPS_NUM_THREADS", "1")
    assert set(map_parallel(lambda _: threading.get_ident(), range(64))) == {threading.get_ident()}
    monkeypatch.setenv("CUOPS_NUM_THREADS", "3")
    barrier = threading.Barrier(3, timeout=20)
    assert (
        len(set(map_parallel(lambda _: (barrier.wait(), threading.get_ident())[1], range(12)))) == 3
    )


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity here")
def test_default_thread_count_equals_the_cpu_affinity(monkeypatch):
    monkeypatch.delenv("CUOPS_NUM_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    assert get_thread_count() == len(allowed)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert get_thread_count() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("text", ["0", "-2", "1.5", "many"])
def test_an_invalid_thread_count_raises(text, monkeypatch):
    monkeypatch.setenv("CUOPS_NUM_THREADS", text)
    with pytest.raises(ValueError, match=f"CUOPS_NUM_THREADS is '{text}'"):
        cuops.sort(make_sample(1 << 19))


def test_nested_maps_finish_and_raise_the_first_error(monkeypatch):
    monkeypatch.setenv("CUOPS_NUM_THREADS", "2")
    assert map_parallel(lambda a: sum(map_parallel(lambda b: a * b, range(20))), range(20)) == [
        190 * a for a in range(20)
    ]
    with pytest.raises(KeyError, match="7"):
        map_parallel(dict.fromkeys(range(7)).__getitem__, range(50))
    assert map_parallel(abs, [-1, -2]) == [1, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_first_use_from_eight_threads_then_fork_then_exit(monkeypatch):
    monkeypatch.setenv("CUOPS_NUM_THREADS", "2")
    run_python("""
        import atexit, os, threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import cuops

        x = np.random.default_rng(0).permutation(1 << 19)
        start = threading.Barrier(8)

        def check_sort():
            return bool((cuops.sort(x) == np.arange(len(x))).all())

        with ThreadPoolExecutor(8) as executor:
            assert all(executor.map(lambda _: (start.wait(), check_sort())[1], range(8)))
        if not (child := os.fork()):
            used_pool = check_sort() and any(
                thread.name.startswith("cuops") for thread in threading.enumerate()
            )
            os._exit(0 if used_pool else 1)
        assert os.waitpid(child, 0)[1] == 0
        atexit.register(os._exit, 1)
        atexit.register(lambda: check_sort() and os._exit(0))
    """)


@pytest.mark.huge
def test_indices_past_32_bits():
    size, large_index = 2**32 + 16, 2**32 + 5
    x = np.zeros(size, "int8")  # pages that are only read take no memory
    x[large_index], x[2**31 + 5] = 2, 1
    assert cuops.argmax(x) == cuops.argmax(x.reshape(16, -1)) == large_index
    assert cuops.sum(x) == 3
    assert cuops.topk(x, 3).indices.tolist() == [large_index, 2**31 + 5, 0]
    assert cuops.take_along_axis(x, np.full(2000, large_index), 0).min() == 2
    offsets = [0, 2**32, 2**32 + 3, size]
    assert cuops.segment_max_with_index(x, offsets).indices.tolist() == [
        2**31 + 5,
        2**32,
        large_index,
    ]
    assert cuops.segment_topk(x, 1, offsets).indices.ravel().tolist() == [
        2**31 + 5,
        2**32,
        large_index,
    ]
    assert cuops.segment_reduce(x, offsets, "sum").tolist() == [1, 0, 2]
