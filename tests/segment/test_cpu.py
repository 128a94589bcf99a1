"""The NumPy path of the segment family."""

import functools
import math
import tracemalloc

import numpy as np
import pytest

import cuops
from cuops.cpu.segment.batches import partition_segments
from tests import reference
from tests.cpu_support import call_checked, make_segments
from tests.support import FLOATS, assert_close, make_sample

pytestmark = [pytest.mark.usefixtures("thresholds"), pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_an_infinity_stays_in_its_column(dtype, reduction):
    segments, groups, row_count = make_segments("offsets", [3, 40, 9])
    x = make_sample((row_count, 4), dtype)
    x[1, 0], x[5, 3], x[50, 1] = np.inf, np.nan, -np.inf
    expected = reference.segment_reduce(x, groups, reduction)
    assert_close(call_checked(cuops.segment_reduce, x, segments, reduction), expected, 10)


@pytest.mark.parametrize("row_shape", [(), (64,)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize(
    "op",
    [
        cuops.segment_logsumexp,
        cuops.segment_max_with_index,
        *(
            functools.partial(cuops.segment_reduce, reduce=name)
            for name in ("mean", "prod", "amin")
        ),
    ],
)
@pytest.mark.parametrize("thresholds", ["default"], indirect=True)
def test_a_broadcast_operand_is_streamed(op, dtype, row_shape, monkeypatch):
    monkeypatch.setenv("CUOPS_NUM_THREADS", "1")
    row_count = 2**24 // math.prod(row_shape)
    x = np.broadcast_to(np.ones(1, dtype), (row_count, *row_shape))
    tracemalloc.start()
    try:
        op(x, np.array([0, 3, 3, row_count]))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < x.nbytes * 3 // 4


def test_batch_bounds_of_a_huge_broadcast_operand_take_little_memory():
    assert partition_segments(np.array([0, 3, 3, 2**60]), 1) == [(0, 1), (2, 3)]
