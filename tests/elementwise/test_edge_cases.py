"""Unusual operands of the elementwise minimum and maximum, on both devices."""

import numpy as np
import pytest

import cuops
from tests.support import copy_to_host


@pytest.mark.parametrize("size", [5, 1001])
def test_every_nonzero_bool_byte_is_true(copy_to_device, size):
    x, y = np.random.default_rng(0).choice(np.array([0, 1, 2, 128, 255], "uint8"), (2, size))
    for op, logical_op in [(cuops.minimum, np.logical_and), (cuops.maximum, np.logical_or)]:
        actual = op(copy_to_device(x.copy().view(bool)), copy_to_device(y.copy().view(bool)))
        np.testing.assert_array_equal(copy_to_host(actual).view("uint8") != 0, logical_op(x, y))


def test_an_oversized_result_raises_before_allocating(copy_to_device):
    x = copy_to_device(np.broadcast_to(np.float16(1), (2**55,)))
    with pytest.raises((MemoryError, ValueError), match=r"allocate|too large"):
        cuops.maximum(x, x)
