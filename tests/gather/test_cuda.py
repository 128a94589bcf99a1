"""Gather and scatter_unique on the GPU."""

import numpy as np
import pytest

import cuops
from cuops.ops.gather import scatter_unique
from tests import reference
from tests.scatter.support import copy_to_gpu, make_indices
from tests.support import (
    assert_identical,
    iterate_views,
    make_sample,
)

pytestmark = pytest.mark.usefixtures("cupy")


@pytest.mark.parametrize(
    ("shape", "axis", "index_shape", "dtype"),
    [
        ((1000,), 0, (5001,), "complex128"),
        ((37, 100), 1, (37, 33), "float32"),
        ((100, 64), 0, (999, 1), "int8"),
        ((100, 6), 0, (999, 1), "float32"),
        ((5, 30, 3), 1, (5, 70, 3), "float16"),
        ((1, 9), 1, (300, 1), "float32"),
    ],
)
def test_gather(shape, axis, index_shape, dtype):
    x, index = make_sample(shape, dtype), make_indices(index_shape, shape[axis], "out of range")
    expected = reference.take_along_axis(x, index, axis)
    for array in (x, dict(iterate_views(x))["reversed"], dict(iterate_views(x))["offset"]):
        assert_identical(
            cuops.take_along_axis(copy_to_gpu(array), copy_to_gpu(index), axis, mode="drop"),
            expected,
        )


@pytest.mark.parametrize(
    ("shape", "axis", "length", "dtype"),
    [
        ((301, 17), 1, 1, "float32"),
        ((9, 128), 1, 1, "float32"),
        ((9, 129), 1, 1, "float32"),
        ((3, 9216), 1, 9216, "float32"),
        ((3, 9217), 1, 9217, "float32"),
        ((50, 300), 0, 7, "float32"),
        ((33, 5), 1, 2, "int8"),
        ((4, 30, 3), 1, 30, "complex128"),
    ],
)
def test_scatter_unique(shape, axis, length, dtype):
    extent = shape[axis]
    index = np.take(np.argsort(make_sample(shape), axis), range(length), axis)
    if length < extent:
        index.ravel()[::5] = -1
    for values in (
        make_sample(index.shape, dtype),
        np.broadcast_to(np.ones((), dtype), index.shape),
    ):
        padded = np.zeros([n + (k == axis) for k, n in enumerate(shape)], dtype)
        np.put_along_axis(padded, index, values, axis)
        result = scatter_unique(
            copy_to_gpu(values), copy_to_gpu(index), axis, extent, is_permutation=length == extent
        )
        assert_identical(result, np.take(padded, range(extent), axis))
