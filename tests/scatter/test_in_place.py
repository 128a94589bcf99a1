"""`out=` of scatter-reduce, and the in-place update of `out=input`."""

import tracemalloc

import numpy as np
import pytest

import cuops
from cuops.core.errors import IndexOutOfRange
from tests import reference
from tests.scatter.support import copy_to_gpu, make_indices
from tests.support import BFLOAT16, assert_close, assert_identical, copy_to_host, make_sample

# The shapes of x and of the index, the axis, and the shape that the index is broadcast from.
SHAPE_CASES = {
    "vector": ((2000,), (100,), 0, (100,)),
    "long vector": ((12_000,), (700,), 0, (700,)),
    "rows": ((800, 8), (40, 8), 0, (40, 1)),
    "smaller index": ((4, 500), (3, 30), 1, (3, 30)),
    "dense": ((20,), (100,), 0, (100,)),
}


def make_operands(case, dtype, pattern):
    x_shape, shape, axis, base = SHAPE_CASES[case]
    index = make_indices(base, x_shape[axis], pattern)
    if pattern == "out of range":
        index.flat[:6] = [x_shape[axis], -1, -x_shape[axis] - 1, 3, 3, -1]
    x, src = make_sample(x_shape, dtype), make_sample(shape, dtype, 1)
    return x, axis, np.broadcast_to(index, shape), src


@pytest.fixture
def make_tensor(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    return lambda values, **options: torch.tensor(values, device=device, **options)


@pytest.mark.parametrize(
    ("case", "dtype", "reduction", "options"),
    [
        ("vector", "float32", "sum", {}),
        ("vector", "float32", "amin", {"include_self": False}),
        ("vector", "int8", "amax", {}),
        ("vector", "bool", "prod", {}),
        ("vector", "complex64", "mean", {}),
        ("long vector", "float32", "sum", {"include_self": False}),
        ("rows", BFLOAT16, "amax", {}),
        ("rows", "float32", "mean", {"include_self": False, "deterministic": True}),
        ("smaller index", "int16", "mean", {}),
        ("smaller index", "uint8", "prod", {"include_self": False}),
        ("dense", "float32", "sum", {}),
    ],
)
def test_in_place_scatter_updates_only_indexed_targets(
    copy_to_device, case, dtype, reduction, options
):
    for pattern, mode in (("zipf", "raise"), ("out of range", "drop")):
        x, axis, index, src = make_operands(case, dtype, pattern)
        include_self = options.get("include_self", True)
        expected = reference.scatter_reduce(x, axis, index, src, reduction, include_self)
        has_items = np.isin(np.arange(x.size), reference.get_flat_targets(x.shape, axis, index))
        operands = axis, copy_to_device(index), copy_to_device(src), reduction
        base = copy_to_device(np.repeat(x[::-1], 2, axis=0))
        for array in (copy_to_device(x.copy()), base[::-2]):
            assert cuops.scatter_reduce(array, *operands, mode=mode, out=array, **options) is array
            assert_close(array, expected, 10)
            assert_identical(copy_to_host(array).ravel()[~has_items], x.ravel()[~has_items])
        assert_identical(copy_to_host(base)[::2], x[::-1])


@pytest.mark.parametrize("case", ["vector", "rows", "dense"])
@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"wrap_negative": False}])
def test_an_invalid_index_leaves_the_input_unchanged(copy_to_device, case, options):
    x, axis, index, src = make_operands(case, "float32", "uniform")
    index = index.copy()
    index.flat[-1] = invalid_index = -1 if "wrap_negative" in options else len(x)
    array = copy_to_device(x.copy())
    with pytest.raises(IndexOutOfRange, match=f"index {invalid_index} .* size {len(x)}"):
        cuops.scatter_reduce(array, axis, index, copy_to_device(src), "sum", out=array, **options)
    assert_identical(array, x)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("size", [100, 2000])
def test_index_and_src_may_overlap_the_input(copy_to_device, reduction, size):
    x = make_indices(size, 60)
    expected = reference.scatter_reduce(x, 0, x[:50], x[10:60], reduction, False)
    array = copy_to_device(x.copy())
    cuops.scatter_reduce(
        array, 0, array[:50], array[10:60], reduction, include_self=False, out=array
    )
    assert_identical(array, expected)


def test_out_takes_other_arrays_tensors_and_degenerate_shapes(copy_to_device):
    x, out = copy_to_device(np.ones(3)), copy_to_device(np.zeros(3))
    assert cuops.scatter_reduce(x, 0, [1], 2, "sum", out=out) is out
    assert cuops.scatter_reduce(x, 0, [], 2, "sum", out=x) is x
    assert (x.tolist(), out.tolist()) == ([1, 1, 1], [1, 3, 1])
    scalar = copy_to_device(np.array(1.0))
    assert cuops.scatter_reduce(scalar, 0, np.array(0), 2, "sum", out=scalar).item() == 3
    leaf_tensor = cuops.as_tensor(x, stop_gradient=False)
    tensor = leaf_tensor * 2
    assert cuops.scatter_reduce(tensor, 0, [1], 5, "prod", out=tensor) is tensor
    assert cuops.grad(tensor, leaf_tensor)[0].tolist() == [2, 10, 2]
    with pytest.raises(ValueError, match="out is float64 of shape"):
        cuops.scatter_reduce(x, 0, [1], 2, "sum", out=out[:2])
    repeated = copy_to_device(np.broadcast_to(0.0, 100))
    with pytest.raises(ValueError, match="out must"):
        cuops.scatter_reduce(repeated, 0, [1], 2, "sum", out=repeated)
    empty = copy_to_device(np.zeros(0))
    with pytest.raises(IndexOutOfRange, match="size 0"):
        cuops.scatter_reduce(empty, 0, [0], 2, "sum", out=empty)


def test_an_unaligned_or_byte_swapped_input_is_updated():
    unaligned = np.zeros(801, "u1")[1:].view("f8")
    for x in (unaligned, np.zeros(100, ">f8"), np.zeros(100, ">c8")):
        cuops.scatter_reduce(x, 0, [7, 7], 2, "sum", out=x)
        assert x[7] == x.sum() == 4


@pytest.mark.parametrize("reduction", ["sum", "mean", "amax", "prod"])
def test_cpu_memory_scales_with_the_item_count(reduction):
    x, index, src = np.zeros(10**6, "float32"), make_indices(100, 10**6), make_sample(100)
    cuops.scatter_reduce(x, 0, index, src, reduction, out=x)
    tracemalloc.start()
    try:
        cuops.scatter_reduce(x, 0, index, src, reduction, out=x)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 64_000


@pytest.mark.parametrize(("reduction", "deterministic"), [("sum", False), ("mean", True)])
def test_gpu_traffic_scales_with_the_item_count(cupy, gpusim, reduction, deterministic):
    x = cupy.zeros(10**6, "float32")
    index, src = copy_to_gpu(make_indices(100, 10**6)), copy_to_gpu(make_sample(100))
    for mode, sync_count in (("raise", 1), ("drop", 0)):
        options = {"mode": mode, "deterministic": deterministic}
        with gpusim.trace() as trace:
            cuops.scatter_reduce(x, 0, index, src, reduction, out=x, **options)
        assert trace.memory_bytes < 64_000
        assert trace.syncs == sync_count
        assert deterministic or len(trace.kernels) == 2


def test_a_torch_tensor_is_updated_in_place(make_tensor):
    x = make_tensor(np.ones(100))
    saved_product = (make_tensor(np.ones(100), requires_grad=True) * x).sum()
    address = x.data_ptr()
    assert cuops.scatter_reduce(x, 0, make_tensor([3, 3]), 2, "sum", out=x) is x
    assert (x.data_ptr(), x[3].item(), x.sum().item()) == (address, 5, 104)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_product.backward()
    conjugated = make_tensor(np.full(100, 1j)).conj()
    cuops.scatter_reduce(conjugated, 0, [3], 3j, "sum", out=conjugated)
    assert conjugated[2:4].resolve_conj().tolist() == [-1j, 2j]


def test_a_torch_tensor_that_is_overwritten_keeps_its_gradient(make_tensor):
    leaf_tensor, src = (make_tensor(values, requires_grad=True) for values in ([2.0] * 100, [3.0]))
    x = leaf_tensor.clone()
    cuops.scatter_reduce(x, 0, [1], src, "prod", out=x).sum().backward()
    assert (leaf_tensor.grad[:3].tolist(), src.grad.tolist()) == ([1, 3, 1], [2])
