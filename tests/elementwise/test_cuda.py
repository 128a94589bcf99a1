"""The CUDA kernel of the elementwise minimum and maximum, and of their gradient."""

import functools

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.ops.elementwise.min_max import ELEMENTWISE_EXTREMUM_GRAD
from tests import reference
from tests.support import (
    BFLOAT16,
    assert_equal,
    get_special_values,
    make_sample,
    move_to_test_device,
)


@pytest.fixture
def copy_to_device(cupy):
    return functools.partial(move_to_test_device, device="cuda")


@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16, np.dtype("int8")])
def test_minimum_of_special_values(copy_to_device, dtype):
    values = get_special_values(dtype)
    x, y = values[:, None], np.tile(values, 4)
    flat = [np.tile(array.ravel(), 9)[:-1] for array in np.broadcast_arrays(x, y)]
    for first, second in ((x, y), flat, (x[0, 0, ...], y[::-1])):
        expected = reference.select_extremum(first, second, False)
        assert_equal(cuops.minimum(copy_to_device(first), copy_to_device(second)), expected)


def test_gradient_of_special_values(copy_to_device):
    values = get_special_values(np.dtype("float32"))
    x, y, grad = values[:, None], values, make_sample((len(values),) * 2)
    extremum = reference.select_extremum(x, y, True)
    x_is_extremum, y_is_extremum = (
        reference.find_ties(x, extremum),
        reference.find_ties(y, extremum),
    )
    (actual,) = apply(
        ELEMENTWISE_EXTREMUM_GRAD,
        (copy_to_device(x), copy_to_device(y), copy_to_device(grad)),
        (True,),
    )
    assert_equal(actual, np.where(x_is_extremum, np.where(y_is_extremum, grad / 2, grad), 0))


def test_an_oversized_result_is_a_memory_error(cupy):
    x = cupy.broadcast_to(cupy.zeros(1, "float32"), (2**45,))
    with pytest.raises(MemoryError, match=f"{2**47:,} bytes"):
        cuops.maximum(x, x)
