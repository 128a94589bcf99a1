"""Limits on the launches and memory traffic of the scans and the log-softmax."""

import math

import pytest

from cuops.core.dispatch import apply
from cuops.core.reduction import Reduction
from cuops.ops.segment.scan import SEGMENT_SCAN
from cuops.ops.segment.softmax import SEGMENT_LOG_SOFTMAX
from tests.segment.support import SKEWS, copy_operands, make_grouping, make_skewed_grouping
from tests.segment.test_counters import trace_call
from tests.support import assert_identical, copy_to_host, make_sample

SUM_PARAMS = (Reduction.SUM, False, False, False)


@pytest.mark.parametrize("skew", [*SKEWS, "one segment"])
@pytest.mark.parametrize(("row_shape", "indirect"), [((), False), ((), True), ((64,), False)])
def test_traffic(gpusim, skew, row_shape, indirect):
    row_count = max(30_000 // math.prod(row_shape), 1000)
    if skew == "one segment":
        grouping = make_grouping([row_count], indirect=indirect)
    else:
        grouping = make_skewed_grouping(skew, row_count, indirect=indirect)
    operands = copy_operands(make_sample((grouping.row_count, *row_shape)), grouping)
    for primitive, params in [(SEGMENT_SCAN, SUM_PARAMS), (SEGMENT_LOG_SOFTMAX, ())]:
        trace, traffic = trace_call(gpusim, primitive, operands, params)
        assert traffic <= (2 if indirect else 1.6), primitive.name
        assert not trace.total("spilled_bytes")


def test_rounded_sums_are_bitwise_reproducible(cupy):
    grouping = make_skewed_grouping("one long", 20_000)
    operands = copy_operands(make_sample(grouping.row_count), grouping)
    first, second = (apply(SEGMENT_SCAN, operands, SUM_PARAMS)[0] for _ in range(2))
    assert_identical(first, copy_to_host(second))


def test_plans_for_more_than_2_to_the_32_rows(cupy, gpusim):
    from cuops.core.spec import Layout

    x = Layout((2**32 + 5,), cupy.dtype("float32"), (1,))
    offsets = Layout((3,), cupy.dtype("int64"), (1,))
    assert SEGMENT_SCAN.get_planner("cuda")(x, offsets, None, Reduction.SUM, False, False, True)
