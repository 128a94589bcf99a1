"""Limits on the simulator's counters for the CUDA sorts."""

import numpy as np
import pytest

import cuops
from cuops.cuda.tuning import sort as tuning
from tests.sort.inputs import make_segment_lengths
from tests.support import (
    BFLOAT16,
    make_sample,
    move_to_test_device,
)

pytestmark = pytest.mark.usefixtures("cupy")


def trace_sort(gpusim, x, axis=-1):
    """A sort's trace, its traffic over the compulsory bytes, and its instructions per element."""
    operand = move_to_test_device(x, "cuda")
    with gpusim.trace() as trace:
        cuops.compat.sort(operand, axis)
    assert not trace.syncs
    traffic = trace.memory_bytes / (x.size * (2 * x.itemsize + 8))
    return trace, traffic, 32 * trace.total("instructions") / x.size


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5000, 3), 1), ((300, 100), 1), ((8, 4096), 1), ((25, 1000), 0), ((4096, 9), 0),
     ((40, 200, 3), 1)],
)  # fmt: skip
def test_short_rows_take_one_launch_and_compulsory_traffic(gpusim, shape, axis):
    trace, traffic, _ = trace_sort(gpusim, make_sample(shape), axis)
    assert len(trace.kernels) == 1
    assert traffic <= 1.15


@pytest.mark.parametrize(
    ("dtype", "length", "limit"),
    [("float32", 32, 73), ("float32", 256, 176), ("float32", 4096, 190), (BFLOAT16, 32, 52),
     (BFLOAT16, 256, 111)],
    ids=str,
)  # fmt: skip
def test_instructions_for_short_rows(gpusim, dtype, length, limit):
    assert trace_sort(gpusim, make_sample((32768 // length, length), dtype))[2] <= limit


@pytest.mark.parametrize(("length", "limit"), [(32, 105), (256, 140)])
def test_instructions_along_a_leading_axis(gpusim, length, limit):
    assert trace_sort(gpusim, make_sample((length, 32768 // length)), 0)[2] <= limit


def test_repeated_zeros_need_no_extra_passes(gpusim):
    # Sorting by each digit would take over 400.
    assert trace_sort(gpusim, np.maximum(make_sample((8, 4096)), 0))[2] <= 250


@pytest.mark.parametrize(("shape", "axis", "limit"), [((3, 30_000), 1, 2.7), ((17_000, 8), 0, 5)])
def test_long_rows_traffic(gpusim, shape, axis, limit):
    trace, traffic, _ = trace_sort(gpusim, make_sample(shape), axis)
    assert len(trace.kernels) <= 8
    assert traffic <= limit


def test_radix_sort_traffic(gpusim, override_tuning):
    override_tuning(tuning, LEVEL_COST_PASSES=8.0)
    trace, traffic, _ = trace_sort(gpusim, make_sample(100_000))
    assert len(trace.kernels) <= 8
    assert traffic <= 5


def test_keys_only_sort_ranks_only_where_order_matters(gpusim):
    x = move_to_test_device(
        np.random.default_rng(0).integers(2**32, size=2**18, dtype="uint32"), "cuda"
    )
    with gpusim.trace() as trace:
        cuops.sort(x)
    first, second, _, last = (kernel["instructions"] for kernel in trace.kernels[1:])
    assert first + second <= 1.6 * last


@pytest.mark.parametrize(
    ("low", "high", "limit"), [(0, 200, 1.6), (-200, 200, 2.7), (0, 2**62, 2.7)]
)
def test_long_integer_rows_use_the_cheaper_algorithm(gpusim, low, high, limit):
    x = np.random.default_rng(0).integers(low, high, 60_000)
    assert trace_sort(gpusim, x)[1] <= limit


def test_constant_bytes_are_counted_without_contention(gpusim):
    x = np.random.default_rng(0).integers(200, size=60_000)
    assert trace_sort(gpusim, x)[0].total("bank_conflicts") <= x.size


def test_splitters_divide_equal_values(gpusim):
    assert trace_sort(gpusim, np.ones(60_000, np.float32))[2] <= 1000


@pytest.mark.parametrize(("kind", "limit"), [("short", 1.6), ("power law", 6), ("one giant", 6)])
def test_segment_traffic(gpusim, kind, limit):
    lengths = make_segment_lengths(kind)
    segments = cuops.Segments.from_lengths(move_to_test_device(lengths, "cuda"))
    x = move_to_test_device(make_sample(lengths.sum()), "cuda")
    with gpusim.trace() as trace:
        cuops.segment_sort(x, segments)
    assert not trace.syncs
    assert len(trace.kernels) <= 16
    assert trace.memory_bytes <= limit * (16 * x.size + 8 * len(lengths))
