"""`segment_log_softmax`, and the `axis` of the softmax family, on both devices."""

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.ops.segment.softmax import SEGMENT_LOG_SOFTMAX, SEGMENT_LOG_SOFTMAX_GRAD
from tests import reference
from tests.segment import scan_reference
from tests.segment.support import make_groupings
from tests.support import assert_close, assert_equal, copy_to_host, make_sample


@pytest.mark.usefixtures("thresholds")
@pytest.mark.parametrize(("row_shape", "indirect"), [((), False), ((12,), True)])
def test_values_and_gradients_at_every_skew(copy_to_device, row_shape, indirect):
    for grouping in make_groupings(row_shape, indirect=indirect):
        shape = (grouping.row_count, *row_shape)
        x, grad = 1e4 + 30 * make_sample(shape), make_sample(shape, seed=1)
        layout = list(map(copy_to_device, (grouping.offsets, grouping.order)))
        (y,) = apply(SEGMENT_LOG_SOFTMAX, (copy_to_device(x), *layout))
        assert_close(y, scan_reference.segment_log_softmax(x, grouping.groups))
        weights = reference.segment_softmax(x, grouping.groups)
        expected = np.zeros_like(x)
        for rows in grouping.groups:
            expected[rows] = grad[rows] - weights[rows] * grad[rows].sum(0, "float64")
        actual = apply(SEGMENT_LOG_SOFTMAX_GRAD, (y, *layout, copy_to_device(grad)))
        assert_close(actual, (expected,), 10)


def test_non_finite_values_and_a_zero_gradient(copy_to_device):
    x = np.array([-np.inf, -np.inf, -np.inf, 3, np.inf, 1, np.nan, 1], "float32")
    tensor = cuops.as_tensor(copy_to_device(x), stop_gradient=False)
    result = cuops.segment_log_softmax(tensor, [0, 2, 4, 6, 8])
    assert_equal(result, np.array([np.nan] * 2 + [-np.inf, 0] + [np.nan] * 4, "float32"))
    grad = cuops.as_tensor(copy_to_device(np.array([0, 0, 1, 0, 0, 0, 0, 0], "float32")))
    (actual,) = cuops.grad(result, tensor, grad)
    assert_equal(actual, np.array([0, 0, 1, -1, 0, 0, 0, 0], "float32"))


@pytest.mark.parametrize("name", ["segment_softmax", "segment_logsumexp"])
@pytest.mark.parametrize("axis", [1, -1])
def test_the_result_keeps_the_axis(copy_to_device, name, axis):
    x, offsets = make_sample((2, 7, 7)), [0, 3, 3, 7]
    expected = getattr(reference, name)(
        np.moveaxis(x, axis, 0), reference.group_by_offsets(offsets)
    )
    actual = getattr(cuops, name)(copy_to_device(x), offsets, axis=axis)
    assert_close(copy_to_host(actual), np.moveaxis(expected, 0, axis))
