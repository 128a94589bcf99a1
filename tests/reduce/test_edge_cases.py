"""Unusual operands of the reductions, on both devices."""

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.ops.reduce.values import EXTREMUM_GRAD
from tests.support import assert_close, assert_equal, assert_identical, copy_to_host


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((4,), None),
        ((70_001,), None),
        ((40, 64), 1),
        ((500, 7), 1),
        ((300, 64), 0),
        ((3, 2001), 0),
        ((50, 30, 3), 1),
    ],
)
def test_every_nonzero_bool_byte_is_true(copy_to_device, shape, axis):
    rng = np.random.default_rng(0)
    for values in ([0, 1, 2, 128, 255], [1, 2, 128, 254]):
        data = rng.choice(np.array(values, "uint8"), shape)
        x = copy_to_device(data.view(bool))
        is_nonzero = data != 0
        assert_identical(cuops.sum(x, axis), is_nonzero.sum(axis))
        assert_close(cuops.mean(x, axis), is_nonzero.mean(axis))
        assert_identical(cuops.argmax(x, axis), is_nonzero.argmax(axis))
        assert_identical(cuops.argmin(x, axis), is_nonzero.argmin(axis))
        actual = (*cuops.aminmax(x, axis), cuops.max_with_index(x, axis).values)
        for result, expected in zip(
            actual, (is_nonzero.all, is_nonzero.any, is_nonzero.any), strict=True
        ):
            np.testing.assert_array_equal(copy_to_host(result).view("uint8") != 0, expected(axis))


def test_a_broadcast_operand_is_streamed(copy_to_device, device):
    repeat_count = 2**45 if device == "cpu" else 2**12
    row = np.array([[1, 5, 2], [7, 0, 7]], "float32")
    x = copy_to_device(np.broadcast_to(row[:, None], (2, repeat_count, 3)))
    assert_identical(cuops.sum(x, 1), row * repeat_count)
    assert_identical(cuops.mean(x, (0, 1)), row.mean(0))
    assert_identical(tuple(cuops.aminmax(x, (1, 2))), (row.min(1), row.max(1)))
    assert_identical(cuops.argmin(x, 1), np.zeros((2, 3), "int64"))
    assert_identical(
        tuple(cuops.min_with_index(x)), (np.float32(0), np.int64(3 * repeat_count + 1))
    )


def test_a_broadcast_complex_sum_keeps_its_components_separate():
    x = np.broadcast_to(np.complex64(complex(np.inf, 1)), (2**40,))
    assert_equal(cuops.sum(x), np.complex64(complex(np.inf, 2**40)))


def test_an_oversized_result_raises_before_allocating(copy_to_device):
    x = copy_to_device(np.broadcast_to(np.ones(2, "float32"), (2**55, 2)))
    extremum = copy_to_device(np.ones((1, 1), "float32"))
    with pytest.raises((MemoryError, ValueError), match=r"allocate|too large"):
        cuops.sum(x, 1)
    with pytest.raises((MemoryError, ValueError), match=r"allocate|too large"):
        apply(EXTREMUM_GRAD, (x, extremum, extremum, None, None), ((0, 1),))
