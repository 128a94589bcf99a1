"""Unusual operands of the segment ops, on both devices."""

import numpy as np
import pytest

import cuops
from tests import reference
from tests.support import assert_close, assert_identical, make_sample


@pytest.mark.parametrize("row_shape", [(), (16,)])
def test_any_nonzero_bool_byte_is_true(copy_to_device, row_shape):
    offsets = np.cumsum([0, 4, 1, 2, 9000, 3])
    groups = reference.group_by_offsets(offsets)
    data = np.random.default_rng(0).choice(np.uint8([1, 255, 0, 2]), (offsets[-1], *row_shape))
    x = copy_to_device(data.view(bool))
    for reduction in ("sum", "prod", "mean", "amin", "amax"):
        expected = reference.segment_reduce(data != 0, groups, reduction)
        assert_close(cuops.segment_reduce(x, offsets, reduction), expected)
    for op, largest in (cuops.segment_min_with_index, False), (cuops.segment_max_with_index, True):
        values, indices = reference.segment_arg_reduce(data != 0, groups, largest)
        actual = op(x, offsets)
        assert_close(actual.values, values)
        assert_identical(actual.indices, indices)
    assert_close(cuops.segment_logsumexp(x, offsets), cuops.segment_logsumexp(data != 0, offsets))


def test_a_broadcast_operand_with_many_column_axes(copy_to_device):
    offsets = np.cumsum([0, 7, 0, 300])
    groups = reference.group_by_offsets(offsets)
    x = np.broadcast_to(make_sample((2, 1, 3, 1, 2)), (offsets[-1], 2, 2, 3, 2, 2))
    actual = cuops.segment_logsumexp(copy_to_device(x), offsets)
    assert_close(actual, reference.segment_logsumexp(x, groups))
    actual = cuops.segment_softmax(copy_to_device(x), offsets)
    assert_close(actual, reference.segment_softmax(x, groups), 0)


def compute_masked_derivatives(copy_to_device, compute_loss):
    """The first two derivatives at s = 0 of a loss of two pairs, of which the second is masked."""
    s = cuops.as_tensor(copy_to_device(np.zeros(1, "float32")), stop_gradient=False)
    slopes = copy_to_device(np.float32([1, 3, 5, 6]))
    mask = copy_to_device(np.float32([0, 0, -np.inf, -np.inf]))
    (first,) = cuops.grad(
        compute_loss(s * slopes + mask, np.array([0, 2, 4])), s, create_graph=True
    )
    (second,) = cuops.grad(first, s)
    return first.item(), second.item()


@pytest.mark.parametrize(
    ("compute_loss", "expected"),
    [
        (lambda x, offsets: cuops.segment_softmax(x, offsets)[1], (0.5, 0)),
        (lambda x, offsets: cuops.segment_softmax(x, offsets)[1] ** 2, (0.5, 0.5)),
        (lambda x, offsets: cuops.segment_logsumexp(x, offsets)[0], (2, 1)),
        (lambda x, offsets: cuops.exp(cuops.segment_logsumexp(x, offsets)[0]), (4, 10)),
    ],
)
def test_an_unused_masked_segment_adds_nothing_to_derivatives(
    copy_to_device, compute_loss, expected
):
    actual = compute_masked_derivatives(copy_to_device, compute_loss)
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("length", [2, 3000])
@pytest.mark.parametrize("op", [cuops.segment_softmax, cuops.segment_logsumexp])
def test_only_columns_with_zero_gradient_ignore_a_nan_softmax(copy_to_device, op, length):
    data = np.full((2 * length, 3), -np.inf, "float32")
    x = cuops.as_tensor(copy_to_device(data), stop_gradient=False)
    y = op(x, np.array([0, length, 2 * length]))
    grad = np.zeros(y.shape, "float32")
    grad[0, 1] = 1
    grad[-1, 2] = 1e-45  # a subnormal
    (actual,) = cuops.grad(y, x, copy_to_device(grad))
    expected = np.zeros_like(data)
    expected[:length, 1] = expected[length:, 2] = np.nan
    assert_close(actual, expected, 0)
