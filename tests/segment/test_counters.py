"""Limits on the launches, memory traffic and instructions of the segment kernels."""

import math

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.core.reduction import Reduction
from cuops.cuda.tuning import segment as tuning
from cuops.ops.segment.primitives import (
    SEGMENT_ARG_REDUCE,
    SEGMENT_EXPAND,
    SEGMENT_EXTREMUM_GRAD,
    SEGMENT_REDUCE,
)
from cuops.ops.segment.softmax import SEGMENT_SOFTMAX, SEGMENT_SOFTMAX_GRAD
from tests.segment.support import (
    SKEWS,
    copy_operands,
    make_grouping,
    make_sample_with_nans,
    make_skewed_grouping,
)
from tests.support import (
    BFLOAT16,
    make_sample,
)


def trace_call(gpusim, primitive, operands, params=()):
    """One call's trace, and its memory traffic divided by the size of its operands and results."""
    with gpusim.trace() as trace:
        results = apply(primitive, operands, params)
    assert len(trace.kernels) <= 3
    assert not trace.syncs
    assert not trace.total("atomics")
    assert not trace.total("local_accesses")
    compulsory_bytes = sum(a.nbytes for a in (*operands, *results) if a is not None)
    return trace, trace.memory_bytes / compulsory_bytes


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize(
    ("primitive", "param", "dtype", "row_shape", "indirect"),
    [
        (SEGMENT_REDUCE, Reduction.SUM, "float32", (), False),
        (SEGMENT_REDUCE, Reduction.SUM, "float32", (64,), False),
        (SEGMENT_REDUCE, Reduction.SUM, "float32", (5000,), False),
        (SEGMENT_ARG_REDUCE, True, "float32", (), False),
        (SEGMENT_ARG_REDUCE, False, "float32", (), True),
        (SEGMENT_ARG_REDUCE, True, BFLOAT16, (128,), False),
        (SEGMENT_ARG_REDUCE, True, "float64", (64,), False),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_traffic_of_reductions(gpusim, skew, primitive, param, dtype, row_shape, indirect):
    grouping = make_skewed_grouping(
        skew, max(60_000 // math.prod(row_shape), 100), indirect=indirect
    )
    x = make_sample((grouping.row_count, *row_shape), dtype)
    trace, traffic = trace_call(
        gpusim, primitive, copy_operands(x, grouping, x.dtype.type(0)), (param,)
    )
    assert traffic <= 1.3
    assert not trace.total("spilled_bytes")


@pytest.mark.parametrize("skew", ["short", "power law", "one long"])
def test_instructions_of_max_with_index(gpusim, sm_90, skew):
    grouping = make_skewed_grouping(skew, 100_000)
    x = make_sample(grouping.row_count)
    trace, _ = trace_call(
        gpusim, SEGMENT_ARG_REDUCE, copy_operands(x, grouping, np.float32(0)), (True,)
    )
    assert 32 * trace.total("instructions") / x.size <= 58


@pytest.mark.parametrize(
    ("primitive", "param", "limit"),
    [(SEGMENT_REDUCE, Reduction.SUM, 3), (SEGMENT_ARG_REDUCE, True, 8)],
)
def test_instructions_of_interior_tiles(gpusim, sm_90, override_tuning, primitive, param, limit):
    override_tuning(tuning, MIN_PARTITION_TILES=32)
    x = make_sample(2**17)
    trace, _ = trace_call(
        gpusim, primitive, copy_operands(x, make_grouping([len(x)]), np.float32(0)), (param,)
    )
    assert 32 * trace.total("instructions") / x.size <= limit


@pytest.mark.parametrize(("skew", "limit"), [("short", 1.1), ("one long", 1.5)])
def test_traffic_of_maps(gpusim, skew, limit):
    grouping = make_skewed_grouping(skew, 60_000)
    x = make_sample(grouping.row_count)
    values = make_sample(grouping.segment_count)
    for primitive, operands, params in [
        (SEGMENT_SOFTMAX, copy_operands(x, grouping, None), ()),
        (SEGMENT_SOFTMAX_GRAD, copy_operands(x, grouping, x), ()),
        (SEGMENT_EXTREMUM_GRAD, copy_operands(x, grouping, values, values), ()),
        (SEGMENT_EXPAND, copy_operands(values, grouping), (grouping.row_count,)),
    ]:
        assert trace_call(gpusim, primitive, operands, params)[1] <= limit


def test_plans_for_more_than_2_to_the_32_rows(cupy, gpusim):
    row_count = 2**32 + 5
    operands = (
        cupy.broadcast_to(cupy.zeros(1, "int8"), (row_count,)),
        cupy.array([0, 3, row_count]),
        None,
    )
    with gpusim.skip_kernels(), gpusim.trace() as trace:
        apply(SEGMENT_ARG_REDUCE, (*operands, np.int8(0)), (True,))
    assert len(trace.kernels) == 2


def test_a_huge_broadcast_operand_is_not_copied(cupy, gpusim):
    row_count = 2**30
    x = cupy.broadcast_to(cupy.zeros((2, 1, 3, 1, 2), "float32"), (row_count, 2, 2, 3, 2, 2))
    offsets = cupy.array([0, 3, row_count])
    with gpusim.skip_kernels(), gpusim.trace() as trace:
        apply(SEGMENT_REDUCE, (x, offsets, None, np.float32(0)), (Reduction.SUM,))
    assert len(trace.kernels) == 2


@pytest.mark.parametrize("skew", ["power law", "one long"])
@pytest.mark.parametrize(
    ("name", "skipna", "outer_shape", "inner_shape"),
    [
        ("var", True, (), ()),
        ("std", False, (16,), ()),
        ("mean", True, (3,), (32,)),
        ("count", True, (), ()),
        ("count", False, (), (12,)),
        ("first", True, (), (3,)),
        ("last", False, (), (12,)),
    ],
    ids=str,
)
def test_statistics_take_one_pass(cupy, gpusim, skew, name, skipna, outer_shape, inner_shape):
    grouping = make_skewed_grouping(skew, 60_000 // math.prod((*outer_shape, *inner_shape)))
    x = cupy.asarray(make_sample_with_nans((*outer_shape, grouping.row_count, *inner_shape)))
    segments = cuops.Segments.from_offsets(cupy.asarray(grouping.offsets))
    with gpusim.trace() as trace:
        result = cuops.segment_reduce(x, segments, name, axis=len(outer_shape), skipna=skipna)
    assert len(trace.kernels) <= 2
    assert not trace.syncs
    assert not trace.total("spilled_bytes")
    assert trace.memory_bytes <= 1.3 * (x.nbytes + grouping.offsets.nbytes + result.nbytes)


def test_few_rows_take_one_launch(cupy, gpusim):
    x, segments = cupy.ones((48, 200), "float32"), cuops.Segments.from_lengths([4] * 12)
    with gpusim.trace() as trace:
        cuops.segment_reduce(x, segments, "sum")
    assert len(trace.kernels) == 1
