"""The NumPy path of the sort family."""

import itertools

import pytest

import cuops
from tests import reference
from tests.cpu_support import (
    SEGMENT_LENGTHS,
    call_checked,
    check_sort_and_topk,
    iterate_patterns,
    make_segments,
)
from tests.support import (
    REALS,
    assert_identical,
    make_sample,
)

pytestmark = [pytest.mark.usefixtures("thresholds"), pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_sort_and_topk(dtype):
    directions = itertools.cycle([False, True, True, False, True, False])
    for shape, axis in [((7,), 0), ((1500,), 0), ((300, 5), 1), ((150, 9), 0)]:
        for x in iterate_patterns(shape, dtype):
            check_sort_and_topk(x, axis, next(directions))


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint64"])
@pytest.mark.parametrize("shape", [(3000,), (4, 700)])
def test_keys_that_differ_only_in_their_low_bits(dtype, shape):
    bits = (
        make_sample(shape, "uint64") % 600 | 0x3FF << 52 | make_sample(shape, "uint64", 1) % 3 << 30
    )
    bits[..., 0], bits[..., 1] = 0, 0xC << 60
    for descending in (False, True):
        check_sort_and_topk(bits.view(dtype), -1, descending)


@pytest.mark.parametrize("dtype", REALS, ids=str)
@pytest.mark.parametrize("lengths", [SEGMENT_LENGTHS, [*SEGMENT_LENGTHS, 300, 0], [0, 5, 2]])
def test_segment_sort_and_topk(dtype, lengths):
    segments, groups, rows = make_segments("offsets", lengths)
    inputs = [*iterate_patterns((rows,), dtype), make_sample((2 * rows,), dtype)[::-2]]
    for x, descending, k in zip(
        inputs, itertools.cycle([False, True]), itertools.cycle([4, 1, 60])
    ):
        expected = reference.segment_sort(x, groups, descending)
        assert_identical(call_checked(cuops.segment_sort, x, segments, descending), expected)
        expected = reference.segment_topk(x, k, groups, descending)
        assert_identical(call_checked(cuops.segment_topk, x, k, segments, descending), expected)
