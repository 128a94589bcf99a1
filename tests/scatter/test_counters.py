"""Limits on the simulator's counters for scatter-reduce."""

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.cuda.tuning import scatter as tuning
from cuops.ops.scatter import SCATTER_EXTREMUM_GRAD
from cuops.ops.segment.prod_grad import SCATTER_PROD_GRAD
from tests import reference
from tests.scatter.support import copy_to_gpu, make_indices, trace_call
from tests.support import (
    BFLOAT16,
    assert_close,
    assert_equal,
    make_sample,
)


def trace_scatter(gpusim, extent, index, reduction, include_self=True, axis=0, dtype="float32"):
    def call_scatter(x, indices, src):
        options = {"include_self": include_self, "mode": "drop"}
        return cuops.scatter_reduce(x, axis, indices, src, reduction, **options)

    x = make_sample([extent if k == axis else n for k, n in enumerate(index.shape)], dtype)
    return trace_call(gpusim, call_scatter, x, index, make_sample(index.shape, dtype, seed=1))


def count_instructions_per_item(trace, count):
    return 32 * trace.total("instructions") / count


def get_max_atomics_per_address(trace):
    return max(kernel["hottest_atomic"] for kernel in trace.kernels)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduction", ["sum", "amax"])
@pytest.mark.parametrize(("per_target", "limit"), [(1 / 32, 2), (1, 2), (8, 1.3), (512, 1.3)])
def test_scatter_traffic(gpusim, reduction, include_self, per_target, limit):
    count = 2**16 if per_target >= 1 else 2**12
    extent = int(count / per_target)
    trace, traffic = trace_scatter(
        gpusim, extent, make_indices(count, extent), reduction, include_self
    )
    assert traffic <= limit
    assert len(trace.kernels) <= 3


@pytest.mark.parametrize(
    ("dtype", "reduction", "columns", "per_target"),
    [("float16", "amax", 12, 1), ("float32", "mean", 1, 1 / 32), (BFLOAT16, "sum", 12, 1 / 32)],
)
def test_traffic_of_narrow_types_and_sparse_means(gpusim, dtype, reduction, columns, per_target):
    extent = int(2**11 / per_target)
    index = np.broadcast_to(make_indices((2**11, 1), extent), (2**11, columns))
    trace, traffic = trace_scatter(gpusim, extent, index, reduction, False, dtype=dtype)
    assert traffic <= 2
    assert len(trace.kernels) <= 3


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
@pytest.mark.parametrize("include_self", [True, False])
def test_traffic_of_sparse_narrow_integer_sums(gpusim, dtype, include_self):
    for extent in 2**12 * np.array([1, 2, 4, 8, 32]):
        index = make_indices(2**12, extent)
        assert trace_scatter(gpusim, extent, index, "sum", include_self, dtype=dtype)[1] <= 2.5


@pytest.mark.parametrize("per_target", [4, 16])
def test_traffic_of_the_product_gradient(gpusim, per_target):
    x, src = make_sample(2**14 // per_target), make_sample(2**14, seed=1)
    trace, traffic = trace_call(
        gpusim,
        lambda *arrays: apply(SCATTER_PROD_GRAD, arrays, (0, False)),
        *(x, make_indices(2**14, len(x)), src, x),
    )
    assert traffic <= 3
    assert len(trace.kernels) <= 4


@pytest.mark.parametrize("columns", [1, 12])
def test_the_gradient_of_a_mean_does_not_count_again(gpusim, columns):
    index = copy_to_gpu(np.broadcast_to(make_indices((2**14, 1), 2**10), (2**14, columns)))
    x, src = (copy_to_gpu(make_sample((n, columns))) for n in (2**10, 2**14))
    leaf_tensors = [cuops.as_tensor(a, stop_gradient=False) for a in (x, src)]
    mean = cuops.scatter_reduce(
        leaf_tensors[0], 0, index, leaf_tensors[1], "mean", include_self=False
    )
    with gpusim.trace() as trace:
        x_grad, src_grad = cuops.grad(mean, leaf_tensors, cuops.as_tensor(x))
    assert trace.memory_bytes <= 1.3 * (8 * 2**14 + 2 * x.nbytes + src.nbytes)
    targets = index.get()[:, 0]
    counts = np.bincount(targets, minlength=2**10)[:, None]
    assert_close(src_grad.data, (x.get()[targets] / counts[targets]).astype("float32"))
    assert_equal(x_grad.data, x.get() * (counts == 0))


@pytest.mark.parametrize(
    ("reduction", "pattern", "limit"),
    [("sum", "hot", 26), ("sum", "uniform", 43), ("amax", "uniform", 35)],
)
def test_scatter_instructions(gpusim, reduction, pattern, limit):
    trace, _ = trace_scatter(gpusim, 2**13, make_indices(2**19, 2**13, pattern), reduction)
    assert count_instructions_per_item(trace, 2**19) <= limit


def test_probing_a_full_wide_sum_table_is_bounded(gpusim, override_tuning):
    from cuops.cuda.scatter import workspace

    count = 2**16
    override_tuning(tuning, TARGET_FLUSH_INTERVAL_ITEMS=8)
    # Slots for half of the samples, all of which flush.
    override_tuning(workspace, _SPARE_SAMPLES=-count // 12)
    x, index = np.full(count, 1e6, "float32"), np.random.default_rng(0).permutation(count)
    with gpusim.trace() as trace:
        result = cuops.scatter_reduce(copy_to_gpu(x), 0, copy_to_gpu(index), 1.0, "sum")
    assert_equal(result, x + 1)
    assert (
        count_instructions_per_item(trace, count) <= 1500
    )  # without a limit on probes, over 10,000


def test_row_scatter_reads_one_index_per_row_and_adds_vectors(gpusim, override_tuning):
    from cuops.cuda.device_properties import get_device_properties

    if get_device_properties().arch < 90:
        pytest.skip("vector atomics need sm_90")
    override_tuning(tuning, MIN_BATCHES_PER_THREAD=64)  # as in a large call
    index = np.broadcast_to(make_indices((2**14, 1), 2**10), (2**14, 64))
    trace, traffic = trace_scatter(gpusim, 2**10, index, "sum")
    assert traffic <= 1.3
    assert trace.total("atomics") <= index.size / 4
    assert count_instructions_per_item(trace, index.size) <= 7.8


@pytest.mark.parametrize("reduction", ["sum", "amax"])
@pytest.mark.parametrize("extent", [16, 12_800])
def test_one_hot_target_per_row_costs_no_more_than_uniform_ones(gpusim, reduction, extent):
    shape = (8, 12_800)
    hot, _ = trace_scatter(gpusim, extent, make_indices(shape, extent, "hot"), reduction, axis=1)
    uniform, _ = trace_scatter(gpusim, extent, make_indices(shape, extent), reduction, axis=1)
    assert get_max_atomics_per_address(hot) <= shape[1] / 200
    for counter in ("instructions", "atomics"):
        assert hot.total(counter) <= uniform.total(counter)


def test_skewed_and_sorted_targets_are_combined_before_the_atomic(gpusim):
    skewed = make_indices(2**16, 2**12, "zipf")
    # Which targets get a block's cache is a race, so one run in several hundred is twice as hot.
    counts = [
        get_max_atomics_per_address(trace_scatter(gpusim, 2**12, skewed, "sum")[0])
        for _ in range(5)
    ]
    assert np.median(counts) <= np.bincount(skewed).max() / 10
    runs, _ = trace_scatter(gpusim, 2**12, make_indices(2**16, 2**12, "sorted"), "sum")
    assert runs.total("atomics") <= 2**16 / 3


def test_scatter_extremum_grad_traffic(gpusim):
    x, index, src = make_sample(2**13), make_indices(2**16, 2**13), make_sample(2**16, seed=1)
    extrema = reference.scatter_reduce(x, 0, index, src, "amax")
    _, traffic = trace_call(
        gpusim, lambda *a: apply(SCATTER_EXTREMUM_GRAD, a, (0, True)), x, index, src, extrema, x
    )
    assert traffic <= 1.5


@pytest.mark.parametrize(("shape", "axis"), [((2**33 + 5,), 0), ((2**17, 2**16), 1)])
def test_plans_for_more_than_2_to_the_32_items(cupy, gpusim, shape, axis):
    x = cupy.zeros([9 if k == axis else n for k, n in enumerate(shape)], "float32")
    index, src = (cupy.broadcast_to(cupy.zeros((), t), shape) for t in ("int64", "float32"))
    with gpusim.skip_kernels(), gpusim.trace() as trace:
        assert cuops.scatter_reduce(x, axis, index, src, "mean", mode="drop").shape == x.shape
    assert len(trace.kernels) <= 3


def test_deterministic_scatter_does_not_materialize_broadcast_operands(cupy, gpusim):
    x = cupy.zeros(9, "float32")
    index = cupy.broadcast_to(cupy.zeros((), "int64"), (2**28,))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), gpusim.skip_kernels():
        cuops.scatter_reduce(x, 0, index, 1.0, "sum", mode="drop", deterministic=True)
    assert pool.total_bytes() <= 2**30  # the items would take as much, and their indices more
