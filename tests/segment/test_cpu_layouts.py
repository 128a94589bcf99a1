"""The NumPy path of the segment family, for each row shape and layout."""

import itertools

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.ops.segment.descriptor import get_segment_layout
from cuops.ops.segment.primitives import SEGMENT_EXTREMUM_GRAD
from cuops.ops.segment.softmax import SEGMENT_SOFTMAX, SEGMENT_SOFTMAX_GRAD
from tests import reference
from tests.cpu_support import (
    call_checked,
    check_segment_reduce,
    iterate_layouts,
    make_items,
    make_segments,
    make_special_sample,
)
from tests.support import FLOATS, REALS, assert_close, assert_identical, make_sample

pytestmark = [pytest.mark.usefixtures("thresholds"), pytest.mark.filterwarnings("error")]

REDUCTIONS = ["sum", "prod", "mean", "amin", "amax"]


@pytest.mark.parametrize("kind", ["offsets", "ids"])
@pytest.mark.parametrize("row", [(), (3,), (2,), (4, 5)])
class TestSegments:
    @pytest.mark.parametrize("reduction", REDUCTIONS)
    def test_reduce(self, kind, row, reduction):
        segments, groups, rows = make_segments(kind)
        for dtype in REALS + [np.dtype("complex64")] * (reduction in ("sum", "mean")):
            check_segment_reduce(
                make_items(reduction, (rows, *row), dtype), segments, groups, reduction
            )

    @pytest.mark.parametrize("lengths", [[2, 1, 4], [30] * 40, [30] * 38 + [29, 31]])
    def test_reduce_with_no_empty_segment(self, kind, row, lengths):
        segments, groups, rows = make_segments(kind, lengths)
        for reduction, dtype in itertools.product(REDUCTIONS, ["int8", "float32"]):
            check_segment_reduce(
                make_items(reduction, (rows, *row), dtype), segments, groups, reduction
            )

    def test_every_layout(self, kind, row):
        segments, groups, rows = make_segments(kind)
        for x in iterate_layouts(make_sample((rows, *row))):
            check_segment_reduce(x, segments, groups, "sum")
            check_segment_reduce(x, segments, groups, "amin")
            assert_close(
                call_checked(cuops.segment_softmax, x, segments),
                reference.segment_softmax(x, groups),
            )
        for values in iterate_layouts(make_sample((len(groups), *row), "complex64")):
            expected = reference.segment_expand(values, groups, rows)
            assert_identical(call_checked(cuops.segment_expand, values, segments), expected)

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_softmax_and_logsumexp(self, kind, row, dtype):
        segments, groups, rows = make_segments(kind)
        x = make_sample((rows, *row), dtype) * dtype.type(30)
        x[groups[2]] = x[groups[5][0]] = -np.inf
        x[groups[6][1]], x[groups[7][2]] = np.inf, np.nan
        assert_close(
            call_checked(cuops.segment_softmax, x, segments), reference.segment_softmax(x, groups)
        )
        assert_close(
            call_checked(cuops.segment_logsumexp, x, segments),
            reference.segment_logsumexp(x, groups),
        )

    @pytest.mark.parametrize("dtype", ["float16", "float64"])
    def test_gradients(self, kind, row, dtype):
        segments, groups, rows = make_segments(kind)
        x, grad = make_sample((rows, *row), dtype), make_sample((rows, *row), dtype, 1)
        scale, layout = make_sample((len(groups), *row), dtype), get_segment_layout(segments, x)

        def expand_segments(values):
            return reference.segment_expand(reference.to_exact(values), groups, rows)

        def sum_and_expand(items):
            return expand_segments(reference.segment_reduce(items, groups, "sum"))

        y = reference.segment_softmax(x, groups)
        expected = (y * expand_segments(scale)).astype(dtype)
        assert_close(call_checked(apply, SEGMENT_SOFTMAX, (x, *layout, scale)), (expected,))
        expected = (y * (grad - sum_and_expand(reference.to_exact(y) * grad))).astype(dtype)
        assert_close(call_checked(apply, SEGMENT_SOFTMAX_GRAD, (y, *layout, grad)), (expected,))
        x = make_special_sample(x.shape, dtype)
        extrema = reference.segment_reduce(x, groups, "amin")
        tied = reference.find_ties(x, expand_segments(extrema))
        expected = (tied * expand_segments(scale) / np.maximum(sum_and_expand(tied), 1)).astype(
            dtype
        )
        assert_close(
            call_checked(apply, SEGMENT_EXTREMUM_GRAD, (x, *layout, extrema, scale)), (expected,)
        )
