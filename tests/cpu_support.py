"""Inputs, checks and thresholds that the tests of the NumPy path share."""

import numpy as np
import pytest

import cuops
from cuops.cpu import tuning
from cuops.ops.segment.descriptor import get_segment_layout
from tests import reference
from tests.support import (
    FLOATS,
    assert_close,
    assert_equal,
    assert_identical,
    iterate_views,
    make_sample,
)

# Long rows, short rows, wide and narrow columns, on both sides of the real MAX_DIRECT_ELEMENTS.
AXIS_CASES = [((7,), 0), ((3001,), 0), ((9, 11), 0), ((300, 5), 1), ((300, 5), 0), ((19, 150), 1)]


def make_items(reduction, shape, dtype, seed=0):
    if reduction in ("amin", "amax"):
        return make_special_sample(shape, dtype, seed)
    x = make_sample(shape, dtype, seed)
    return (
        (1 + x.astype("float64") / 50).astype(dtype)
        if reduction == "prod" and dtype in FLOATS
        else x
    )


# Empty, short, nearly equal and giant segments.
SEGMENT_LENGTHS = [0, 1, 2, 0, 0, 9, 10, 8, 11, 1, 700, 3, 40, 47, 44, 5, 5, 0]


def make_segments(kind, lengths=SEGMENT_LENGTHS):
    """`Segments`, the same for the reference, and the number of rows."""
    if kind == "offsets":
        offsets = np.cumsum([0, *lengths])
        return (
            cuops.Segments.from_offsets(offsets),
            reference.group_by_offsets(offsets),
            sum(lengths),
        )
    ids = np.random.default_rng(0).permutation(np.arange(-1, len(lengths)).repeat([6, *lengths]))
    segments = cuops.Segments.from_ids(ids, len(lengths), mode="drop")
    get_segment_layout(segments, ids)  # so that every op takes the sorted order
    return segments, reference.group_by_ids(ids, len(lengths)), len(ids)


def check_segment_reduce(x, segments, groups, reduction):
    expected = reference.segment_reduce(x, groups, reduction, 1)
    result = call_checked(cuops.segment_reduce, x, segments, reduction, empty=1)
    if reduction in ("sum", "prod", "mean"):
        assert_close(result, expected, 10 * abs(x.astype("complex128")).max())
        return
    assert_equal(result, expected)
    op = cuops.segment_max_with_index if reduction == "amax" else cuops.segment_min_with_index
    assert_identical(
        call_checked(op, x, segments), reference.segment_arg_reduce(x, groups, reduction == "amax")
    )


def check_sort_and_topk(x, axis, descending):
    values, indices = reference.sort(x, axis, descending)
    assert_identical(call_checked(cuops.compat.sort, x, axis, descending), (values, indices))
    assert_identical(call_checked(cuops.sort, x, axis, descending), values)
    for k in {1, min(5, x.shape[axis]), x.shape[axis] // 4}:
        expected_topk = tuple(result.take(np.arange(k), axis) for result in (values, indices))
        assert_identical(call_checked(cuops.topk, x, k, axis, descending), expected_topk)


# Thresholds at which a few thousand elements take the paths that millions do.
TINY_THRESHOLDS = {
    "MAX_DIRECT_ELEMENTS": 8,
    "MAX_DIRECT_CAST_ELEMENTS": 16,
    "TILING_OVERHEAD_NS": 100,
    "TILE_ELEMENTS": 256,
    "STREAMING_TILE_BYTES": 4096,
    "MAX_UNTILED_BYTES": 4096,
    "MAX_UNTILED_SORT_ELEMENTS": 64,
    "MIN_SPLIT_LENGTH": 8,
    "MIN_UNTRANSPOSED_LENGTH": 12,
    "MIN_UNTRANSPOSED_ARG_BYTES": 32,
    "TARGET_ROW_WIDTH": 32,
    "TARGET_COLUMN_CHUNKS": 4,
    "MAX_SUM_DEPTH": 16,
    "MAX_EINSUM_LENGTH": 16,
    "MAX_MERGE_SORT_WORK": 64,
    "SORT_BATCH_ROWS": 64,
    "MIN_PRESORTED_CHECK_LENGTH": 128,
    "MIN_FILTER_LENGTH": 32,
    "MIN_BATCHED_ELEMENTS": 64,
    "ROW_COST": 0,
    "MAX_PADDING_ELEMENTS": 64,
    "BATCH_ELEMENTS": 512,
    "MIN_SORTED_SCATTER_ELEMENTS": 64,
    "MIN_COLUMNWISE_ROWS": 128,
}


@pytest.fixture(params=["default", "tiny"])
def thresholds(request, override_tuning, monkeypatch):
    """Runs a test with the real thresholds, then with tiny ones on three threads."""
    if request.param == "tiny":
        override_tuning(tuning, **TINY_THRESHOLDS)
        monkeypatch.setenv("CUOPS_NUM_THREADS", "3")


def iterate_patterns(shape, dtype):
    """Data that takes different branches: random, with specials, tied, sorted and of one sign."""
    sample = make_sample(shape, dtype)
    yield sample
    yield make_special_sample(shape, dtype)
    yield sample.ravel()[make_sample(shape, "uint8") % min(3, sample.size)]
    ascending = sample.ravel()[np.argsort(sample.ravel().astype("float64"))].reshape(shape)
    yield ascending
    yield np.flip(ascending).copy()
    if dtype in FLOATS:
        yield abs(sample)
        yield -abs(sample)


def make_special_sample(shape, dtype, seed=1):
    """Ties, limits, zeros and NaNs, among them signalling ones, which NumPy warns about."""
    x = make_sample(shape, dtype, seed, specials=True)
    if x.dtype in FLOATS:
        bits = x.reshape(-1).view(f"u{x.itemsize}")
        bits[5::97] = np.array(np.inf, dtype).view(bits.dtype) + 1
    return x


def iterate_layouts(x):
    """`x`, read-only views equal to it, and broadcasts of its first slice along each axis."""
    yield x
    for _, view in iterate_views(x):
        view.flags.writeable = False
        yield view
    for axis in range(x.ndim):
        yield np.broadcast_to(x.take([0], axis), x.shape)


def call_checked(op, *args, **kwargs):
    """Runs `op` where any NumPy warning raises, and checks that its results are new and dense."""
    with np.errstate(all="raise"):
        results = op(*args, **kwargs)
    operands = [a for arg in args for a in (arg if type(arg) is tuple else [arg])]
    for result in results if isinstance(results, tuple) else [results]:
        assert type(result) is np.ndarray
        assert result.flags.c_contiguous and result.flags.writeable and result.flags.aligned
        assert not any(np.may_share_memory(result, a) for a in operands if type(a) is np.ndarray)
    return results
