"""Arrays past 2**31 and 2**32 elements, past 65,535 rows, and of many dimensions."""

import numpy as np
import pytest

import cuops
from cuops import Segments
from cuops.core.arrays import get_array_module
from tests import reference
from tests.support import assert_close, assert_identical, make_sample

SIZES = [2**31 + 16, 2**32 + 16]


@pytest.fixture
def xp(copy_to_device):
    module = get_array_module(copy_to_device(np.zeros(1)))
    yield module
    if module is not np:
        module.get_default_memory_pool().free_all_blocks()


def make_sparse_vector(xp, n):
    """Zeros, with a 1 and a -1 near the end."""
    x = xp.zeros(n, "int8")
    x[n - 11], x[n - 3] = 1, -1
    return x


@pytest.mark.huge
@pytest.mark.parametrize("n", SIZES)
def test_indices(n, xp):
    x = make_sparse_vector(xp, n)
    assert [int(cuops.argmax(x)), int(cuops.min_with_index(x).indices)] == [n - 11, n - 3]
    assert [int(extremum) for extremum in cuops.aminmax(x)] == [-1, 1]
    assert cuops.argmax(x.reshape(-1, 2), 0).tolist() == [0, (n - 11) // 2]
    assert int(cuops.amax(x.reshape(-1, 8), 1)[-2]) == 1
    assert cuops.topk(x, 3).indices.tolist() == [n - 11, 0, 1]
    assert cuops.take_along_axis(x, [n - 11, -3], 0).tolist() == [1, -1]
    assert int(cuops.sum(xp.broadcast_to(x[n - 11], (n,)))) == n


@pytest.mark.huge
@pytest.mark.parametrize("n", SIZES)
def test_segments(n, xp):
    x, segments = make_sparse_vector(xp, n), Segments.from_offsets([0, 5, n - 5, n])
    assert cuops.segment_reduce(x, segments, "sum").tolist() == [0, 1, -1]
    assert cuops.segment_max_with_index(x, segments).indices.tolist() == [0, n - 11, n - 5]
    assert cuops.segment_topk(x, 1, segments).indices.tolist() == [[0], [n - 11], [n - 5]]
    expanded = cuops.segment_expand(xp.asarray([7, 8, 9], "int8"), segments)
    assert expanded[n - 7 : n - 3].tolist() == [8, 8, 9, 9]


@pytest.mark.huge
@pytest.mark.parametrize("n", SIZES)
def test_scatter(n, xp):
    x = make_sparse_vector(xp, n)
    index = xp.broadcast_to(xp.asarray(1), (n,))
    assert cuops.scatter_reduce(x[:2], 0, index, x, "amin").tolist() == [0, -1]
    assert cuops.scatter_reduce(x, 0, [n - 2], 5, "amax")[n - 3 :].tolist() == [-1, 5, 0]


@pytest.mark.huge
def test_sort(xp):
    n = SIZES[0]
    x = make_sparse_vector(xp, n)
    assert cuops.sort(x.reshape(-1, 16))[-1].tolist() == [-1, *[0] * 14, 1]
    values = cuops.sort(x)
    assert (values[:2].tolist(), values[-2:].tolist()) == ([-1, 0], [0, 1])
    if xp is not np:  # the indices alone take 17 GB
        order = cuops.argsort(x)
        assert (order[:2].tolist(), order[-2:].tolist()) == ([n - 3, 0], [n - 1, n - 11])


@pytest.mark.huge
def test_twenty_million_ones_sum_exactly(xp):
    n = 20_000_000
    ones, index = xp.ones(2 * n, "float32"), xp.arange(2 * n) % 2
    assert cuops.scatter_reduce(ones[:2] * 0, 0, index, ones, "sum").tolist() == [n, n]
    assert cuops.sum(ones.reshape(n, 2), 0).tolist() == [n, n]
    assert cuops.segment_reduce(ones, [0, n, 2 * n], "sum").tolist() == [n, n]


@pytest.mark.parametrize("shape", [(2**33,), (2**30, 8), (8, 2**30), (2**17, 2**16)], ids=str)
def test_huge_launches_are_within_device_limits(shape, cupy, gpusim):
    """The simulator checks each launch against the device's limits without running it."""

    def allocate_unbacked(size):
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(allocation.data.ptr, size, allocation, 0), 0
        )

    allocation = cupy.zeros(64)
    with gpusim.skip_kernels(), cupy.cuda.using_allocator(allocate_unbacked):
        x = cupy.empty(shape, "float32")
        for axis in range(len(shape)):
            assert cuops.max_with_index(x, axis).indices.size * shape[axis] == x.size
            assert cuops.topk(x, 4, axis).values.shape[axis] == 4
            assert cuops.sum(x, axis).ndim == x.ndim - 1


def test_row_count_above_the_grid_y_limit(copy_to_device):
    host_x = make_sample((66_000, 3))
    x, index = copy_to_device(host_x), np.random.default_rng(0).integers(0, 3, host_x.shape)
    assert_identical(cuops.compat.sort(x), reference.sort(host_x))
    assert_identical(cuops.topk(x, 2), reference.topk(host_x, 2))
    assert_identical(cuops.max_with_index(x, 1), reference.arg_reduce(host_x, True, 1))
    assert_identical(cuops.take_along_axis(x, index, 1), np.take_along_axis(host_x, index, 1))
    expected_sums = host_x.copy()
    np.add.at(expected_sums, (np.arange(len(host_x))[:, None], index), host_x)
    assert_close(cuops.scatter_reduce(x, 1, index, x, "sum"), expected_sums)


def test_many_dimensions(copy_to_device):
    host_x = make_sample((2,) * 11 + (1,) * 9).transpose(np.random.default_rng(0).permutation(20))
    x, axis, odd_axes = copy_to_device(host_x), host_x.shape.index(2, 9), tuple(range(1, 20, 2))
    index = (host_x > 0).astype("int32")
    assert_close(cuops.sum(x, odd_axes), reference.reduce(host_x, "sum", odd_axes), 10)
    assert_identical(cuops.max_with_index(x), reference.arg_reduce(host_x, True))
    assert_identical(cuops.compat.sort(x, axis), reference.sort(host_x, axis))
    assert_identical(cuops.topk(x, 1, axis), reference.topk(host_x, 1, axis))
    expected = reference.scatter_reduce(host_x, axis, index, host_x, "amin")
    assert_identical(cuops.scatter_reduce(x, axis, copy_to_device(index), x, "amin"), expected)
