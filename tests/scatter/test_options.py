"""`wrap_negative=False`, complex items, and the gradients that skip or divide out `src`."""

import tracemalloc

import numpy as np
import pytest

import cuops
from cuops.core.errors import IndexOutOfRange
from cuops.testing import check_gradients
from tests import reference
from tests.scatter.support import make_indices
from tests.support import assert_close, assert_identical, iterate_views, make_sample


@pytest.mark.parametrize("dtype", ["int64", "int8"])
def test_negative_indices_are_dropped(copy_to_device, dtype):
    x, src = make_sample((300, 4)), make_sample((50, 4), seed=1)
    index = np.broadcast_to(make_indices((50, 1), 9, "out of range").astype(dtype), src.shape)
    masked = np.where(index < 0, 300, index.astype("int64"))
    array, indices, items = map(copy_to_device, (x, index, src))
    options = {"mode": "drop", "wrap_negative": False}
    assert_identical(
        cuops.scatter_reduce(array, 0, indices, items, "amax", **options),
        reference.scatter_reduce(x, 0, masked, src, "amax"),
    )
    assert_identical(
        cuops.take_along_axis(array, indices, 0, **options),
        reference.take_along_axis(x, masked, 0),
    )


@pytest.mark.parametrize(
    ("invalid_index", "dtype"), [(-1, "int8"), (-3, "int64"), (3, "int64"), (2**64 - 1, "uint64")]
)
def test_an_index_below_0_or_past_the_end_raises(copy_to_device, invalid_index, dtype):
    x, index = copy_to_device(np.arange(3.0)), copy_to_device(np.array([2, invalid_index], dtype))
    message = f"index {invalid_index} is out of range for an axis of size 3"
    with pytest.raises(IndexOutOfRange, match=message):
        cuops.take_along_axis(x, index, 0, wrap_negative=False)
    with pytest.raises(IndexOutOfRange, match=message):
        cuops.scatter_reduce(x, 0, index, 1, "amax", wrap_negative=False)
    assert cuops.take_along_axis(x, index[:1], 0, wrap_negative=False).tolist() == [2]


def test_wrap_negative_with_degenerate_operands(copy_to_device):
    scalar, empty = copy_to_device(np.array(5.0)), copy_to_device(np.zeros(0))
    index = copy_to_device(np.array(-1, "int8"))
    assert cuops.take_along_axis(scalar, index, 0, mode="drop", wrap_negative=False).item() == 0
    assert cuops.take_along_axis(empty, [], 0, wrap_negative=False).shape == (0,)
    with pytest.raises(IndexOutOfRange, match=r"index 0 .* size 0"):
        cuops.take_along_axis(empty, [0], 0, wrap_negative=False)
    with pytest.raises(TypeError, match="must hold integers"):
        cuops.take_along_axis(empty, [0.5], 0, wrap_negative=False)


def test_wrap_negative_synchronizes_once(cupy, gpusim):
    x, index = cupy.zeros(9, "float32"), cupy.zeros(5, "int64")
    with gpusim.trace() as trace:
        cuops.take_along_axis(x, index, 0, wrap_negative=False)
    assert trace.syncs == 1
    with gpusim.trace() as trace:
        cuops.take_along_axis(x, index, 0, mode="drop", wrap_negative=False)
    assert (trace.syncs, len(trace.kernels)) == (0, 1)


@pytest.mark.parametrize(
    ("dtype", "reduction", "include_self", "deterministic"),
    [("complex64", "sum", True, False), ("complex128", "mean", False, True)],
)
def test_complex_sums_and_means(copy_to_device, dtype, reduction, include_self, deterministic):
    x, src = make_sample((3, 20), dtype), make_sample((3, 90), dtype, 1)
    index = make_indices(src.shape, 20, "out of range")
    options = {"mode": "drop", "include_self": include_self, "deterministic": deterministic}
    for (_, old), (_, items) in zip(iterate_views(x), iterate_views(src), strict=True):
        result = cuops.scatter_reduce(
            copy_to_device(old), 1, index, copy_to_device(items), reduction, **options
        )
        expected = reference.scatter_reduce(old, 1, index, items, reduction, include_self)
        assert_close(result, expected, 10)


def test_complex_gradients_scalars_and_errors(copy_to_device):
    x, src = (
        cuops.as_tensor(copy_to_device(np.ones(n, "complex64")), stop_gradient=False)
        for n in (2, 3)
    )
    mean = cuops.scatter_reduce(x, 0, [0, 0, 0], src, "mean")
    x_grad, src_grad = cuops.grad(mean, [x, src], cuops.as_tensor(x.data * 4j))
    assert (x_grad.tolist(), src_grad.tolist()) == ([1j, 4j], [1j] * 3)
    assert cuops.scatter_reduce(x, 0, [1, 1], 2j, "sum").tolist() == [1, 1 + 4j]
    with pytest.raises(TypeError, match='reduce="prod" needs real values'):
        cuops.scatter_reduce(x, 0, [0], src, "prod")


@pytest.mark.parametrize("reduction", ["amax", "prod"])
@pytest.mark.parametrize("include_self", [True, False])
def test_the_input_gradient_does_not_depend_on_whether_src_needs_one(
    copy_to_device, reduction, include_self
):
    x, src = (make_indices((n, 3), 3, seed=n).astype("float64") for n in (30, 60))
    index = make_indices(src.shape, 30, "out of range")

    def scatter_items(old, items):
        options = {"include_self": include_self, "mode": "drop"}
        return cuops.scatter_reduce(old, 0, index, items, reduction, **options)

    old, items = (cuops.as_tensor(copy_to_device(a), stop_gradient=False) for a in (x, src))
    expected, _ = cuops.grad(scatter_items(old, items), [old, items])
    assert_close(cuops.grad(scatter_items(old, items.detach()), old)[0].data, expected.numpy())
    distinct = copy_to_device(make_sample(x.shape, "float64"))
    check_gradients(
        lambda t: scatter_items(t * t, items.detach()) ** 2, [distinct], 2, directions=1
    )


@pytest.mark.parametrize("reduction", ["amax", "prod"])
def test_the_cpu_input_gradient_streams_a_broadcast_src(reduction):
    x = cuops.as_tensor(np.ones(3, "float32"), stop_gradient=False)
    index = np.broadcast_to(np.int64(1), 2**23)
    result = cuops.scatter_reduce(x, 0, index, 1.0, reduction)
    tracemalloc.start()
    try:
        (grad,) = cuops.grad(result, x)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes <= 2**23  # the gradient of src would take 2**25
    assert_close(grad.data, np.float32([1, 1 if reduction == "prod" else 1 / (2**23 + 1), 1]))


@pytest.mark.parametrize("reduction", ["amax", "prod"])
def test_the_gpu_input_gradient_streams_a_broadcast_src(cupy, gpusim, reduction):
    x = cuops.as_tensor(cupy.ones(3, "float32"), stop_gradient=False)
    index = cupy.broadcast_to(cupy.ones((), "int64"), (2**28,))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), gpusim.skip_kernels():
        cuops.grad(cuops.scatter_reduce(x, 0, index, 1.0, reduction, mode="drop"), x)
    assert pool.total_bytes() <= 2**20


@pytest.mark.parametrize(
    ("dtype", "include_self", "deterministic"),
    [("float32", True, False), ("float64", False, False), ("float32", True, True)],
)
def test_product_gradients_with_skew_zeros_and_infinities(
    copy_to_device, dtype, include_self, deterministic
):
    rng = np.random.default_rng(0)
    x, src = (rng.choice([-1, 1], n) * rng.uniform(0.9, 1.1, n) for n in (900, 5000))
    is_special = rng.random(5000) < 0.05
    index = np.where(is_special, make_indices(5000, 100), 100 + make_indices(5000, 800, "zipf"))
    index[:9] = 900
    src[is_special] = rng.choice([0, 0, np.inf, np.nan, 2, 3], is_special.sum())
    x, src, grad = x.astype(dtype), src.astype(dtype), make_sample(900, dtype)
    x_grad, src_grad = grad.astype("float64"), np.zeros(5000)
    with np.errstate(invalid="ignore"):
        for target in np.unique(index[9:]):
            (rows,) = np.nonzero(index == target)
            factors = np.append(src[rows], x[target] if include_self else 1).astype("float64")
            grads = [grad[target] * np.delete(factors, k).prod() for k in range(len(factors))]
            src_grad[rows], x_grad[target] = grads[:-1], grads[-1] if include_self else 0
    leaf_tensors = [cuops.as_tensor(copy_to_device(a), stop_gradient=False) for a in (x, src)]
    options = {"include_self": include_self, "deterministic": deterministic, "mode": "drop"}
    product = cuops.scatter_reduce(leaf_tensors[0], 0, index, leaf_tensors[1], "prod", **options)
    results = cuops.grad(product, leaf_tensors, cuops.as_tensor(copy_to_device(grad)))
    for result, expected in zip(results, (x_grad, src_grad), strict=True):
        np.testing.assert_allclose(result.numpy(), expected, 1e-6 if dtype == "float32" else 1e-12)
