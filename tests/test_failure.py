"""After a failure the operands are unchanged and the next call works; caches stay bounded."""

import sys
import tracemalloc

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import MAX_PLANS_PER_PRIMITIVE
from cuops.core.primitive import PRIMITIVES, clear_plans
from tests.support import assert_identical, make_sample
from tests.test_concurrency import IDS, compute_expected, run_workload


@pytest.mark.parametrize("traced", [False, True])
def test_out_of_memory_at_every_allocation(traced, cupy):
    host_x = make_sample(5000)
    x, pool, allocation_limit = cupy.asarray(host_x), cupy.get_default_memory_pool(), 0
    function = cuops.jit.to_static(run_workload, cuda_graph=True) if traced else run_workload
    segments = cuops.Segments.from_ids(IDS)

    def allocate(size):
        if not next(budget, False):
            raise cupy.cuda.memory.OutOfMemoryError(size, 0)
        return pool.malloc(size)

    while True:
        budget = iter([True] * allocation_limit)
        try:
            with cupy.cuda.using_allocator(allocate):
                results = function(x, segments)
            break
        except cupy.cuda.memory.OutOfMemoryError:
            allocation_limit += 1
    assert allocation_limit > 5
    assert_identical((x, *results, *function(x, segments)), (host_x, *compute_expected(host_x) * 2))


def test_an_interrupt_at_any_point(copy_to_device):
    host_x = make_sample(5000)
    x, expected = copy_to_device(host_x), compute_expected(host_x)
    run_workload(x, cuops.Segments.from_ids(IDS))  # imports and compiles

    def interrupt(frame, event, argument):
        is_in_cuops = frame.f_code.co_filename.startswith(cuops.__path__[0])
        # Python ignores an exception raised while it closes a generator.
        if is_in_cuops and frame.f_code.co_name != "<genexpr>" and next(countdown, None) is None:
            raise KeyboardInterrupt

    for call_count in range(1, 1200, 97):
        segments, countdown = cuops.Segments.from_ids(IDS), iter(range(call_count))
        clear_plans()
        sys.settrace(interrupt)
        try:
            run_workload(x, segments)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert_identical((x, *run_workload(x, segments)), (host_x, *expected))


def test_an_invalid_index_modifies_no_array(copy_to_device):
    x, out = copy_to_device(np.arange(4.0)), copy_to_device(np.zeros(2))
    for _ in range(2):
        with pytest.raises(IndexError, match="index 4 is out of range for an axis of size 4"):
            cuops.scatter_reduce(x, 0, [0, 4], x, "sum")
        with pytest.raises(IndexError, match="index -5"):
            cuops.take_along_axis(x, [1, -5], 0, out=out)
        assert (x.tolist(), out.tolist()) == ([0, 1, 2, 3], [0, 0])
        assert cuops.scatter_reduce(x, 0, [0, 0], x, "sum").tolist() == [1, 1, 2, 3]


def run_distinct_shapes(x, call_count):
    for call in range(call_count // 4):
        view = x[: 1 + call % 211, : 2 + call // 211]
        cuops.max_with_index(view, 1), cuops.sort(view), cuops.topk(view, 2), cuops.sum(view)
    assert max(len(primitive.plans) for primitive in PRIMITIVES.values()) <= MAX_PLANS_PER_PRIMITIVE


def test_host_memory_is_bounded_across_shapes():
    x = np.zeros((211, 130), "float32")
    run_distinct_shapes(x[:3, :3], 8)
    tracemalloc.start()
    try:
        run_distinct_shapes(x, 10_000)
        assert tracemalloc.get_traced_memory()[0] < 16 << 20
    finally:
        tracemalloc.stop()


def test_device_memory_and_kernel_count_are_bounded_across_shapes(cupy, gpusim, disable_gc):
    from cuops.cuda import compiler

    x, pool = cupy.zeros((211, 130), "float32"), cupy.get_default_memory_pool()
    used_bytes, kernel_count = pool.used_bytes(), len(compiler._kernels)
    with gpusim.skip_kernels():
        run_distinct_shapes(x, 100_000)
    assert pool.used_bytes() <= used_bytes
    assert len(compiler._kernels) - kernel_count < 60
