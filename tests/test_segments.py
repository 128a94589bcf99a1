"""Construction, validation and caching of `Segments`."""

import pickle

import numpy as np
import pytest

import cuops
from cuops import Segments
from tests import reference
from tests.support import assert_close, assert_identical, make_sample

X = np.array([4, 5, 6, 7], "float32")


def test_every_constructor_gives_the_same_groups(copy_to_device):
    for segments in [
        Segments.from_offsets(copy_to_device(np.array([0, 2, 2, 4], "uint8"))),
        Segments.from_lengths(copy_to_device(np.array([2, 9, 0, 9, 2], "int32"))[::2]),
        Segments.from_ids(copy_to_device(np.array([0, 0, 2, 2]))),
        Segments.from_ids([0, 0, 2, 2], 3),
        pickle.loads(pickle.dumps(Segments.from_lengths([2, 0, 2]))),
    ]:
        assert (len(segments), segments.num_rows) == (3, 4)
        assert cuops.segment_reduce(copy_to_device(X), segments, "sum").tolist() == [9, 0, 13]


def test_default_values_of_empty_segments(copy_to_device):
    results = [
        cuops.segment_reduce(copy_to_device(X), [0, 0, 4], reduction)
        for reduction in cuops.core.reduction.Reduction
    ]
    np.testing.assert_equal([float(r[0]) for r in results], [0, 1, np.nan, np.inf, -np.inf])


@pytest.mark.parametrize(
    ("build", "values", "error_type", "message"),
    [
        (Segments.from_offsets, [1, 2, 4], ValueError, r"offsets\[0\] is 1"),
        (Segments.from_offsets, [0, 3, 2, 1], ValueError, r"offsets\[2\] is 2"),
        (Segments.from_offsets, np.array([0, 2**63], "uint64"), ValueError, rf"\[1\] is {2**63}"),
        (Segments.from_offsets, np.zeros(0, int), ValueError, "start with 0"),
        (Segments.from_offsets, [[0, 4]], ValueError, "1-D"),
        (Segments.from_offsets, [0.0, 4.0], TypeError, "integers"),
        (Segments.from_lengths, [2, -1, -3], ValueError, r"lengths\[1\] is -1"),
        (Segments.from_lengths, [2**62] * 5, ValueError, r"lengths\[1\]"),
        (Segments.from_ids, [0, 1, -1, -2], IndexError, r"ids\[2\] is -1"),
        (lambda ids: Segments.from_ids(ids, 2), [0, 2, 3], RuntimeError, r"ids\[1\] is 2.* 2 seg"),
        (lambda ids: Segments.from_ids(ids, -1), [0], ValueError, "negative"),
    ],
)
def test_errors_report_the_first_invalid_index(build, values, error_type, message, copy_to_device):
    with pytest.raises(error_type, match=message):
        build(copy_to_device(np.asarray(values)))


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        ([0, 5, 9], r"offsets\[1\] is 5"),
        ([0, 2, 3], r"offsets\[2\] is 3"),
        (Segments.from_offsets([0, 2, 5]), r"offsets\[2\] is 5"),
        (Segments.from_ids([1, 0, 1]), "4 rows, but the segments need 3"),
    ],
)
def test_segments_must_cover_the_rows(segments, message, copy_to_device):
    with pytest.raises(ValueError, match=message):
        cuops.segment_softmax(copy_to_device(X), segments)


def test_segments_are_unaffected_by_writes_to_the_source(copy_to_device):
    offsets, ids = (
        copy_to_device(np.array([0, 1, 4])),
        copy_to_device(np.array([1, 0, 0, 0], "int32")),
    )
    built = [Segments.from_offsets(offsets), Segments.from_ids(ids)]
    offsets[...], ids[...] = 10**9, 10**9
    sums = [cuops.segment_reduce(copy_to_device(X), segments, "sum").tolist() for segments in built]
    assert sums == [[4, 18], [18, 4]]


def test_ids_are_sorted_once_without_synchronization(cupy, gpusim):
    ids, host_x = np.random.default_rng(0).integers(0, 40, 500), make_sample((500, 4))
    segments, x = (
        Segments.from_ids(cupy.asarray(ids), 40),
        cuops.to_tensor(host_x, stop_gradient=False),
    )

    def run_layer():
        with gpusim.trace() as trace:
            weights = cuops.segment_softmax(x, segments)
            cuops.segment_reduce(weights * x, segments, "mean").backward()
        assert trace.syncs == 0
        return weights, [kernel["name"] for kernel in trace.kernels if "sort" in kernel["name"]]

    with gpusim.trace() as trace:
        cuops.segment_reduce(x, segments, "sum")
    assert not [kernel for kernel in trace.kernels if "sort" in kernel["name"]]
    assert run_layer()[1]
    weights, sort_kernels = run_layer()
    assert not sort_kernels
    assert_close(weights, reference.segment_softmax(host_x, reference.group_by_ids(ids, 40)))


def test_an_order_derived_in_a_capture_is_not_cached(cupy):
    ids, x = np.array([2, 0, 1, 0]), cupy.asarray(X)
    cuops.segment_max_with_index(x, Segments.from_ids(cupy.asarray(ids)))
    segments = Segments.from_ids(cupy.asarray(ids))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        cuops.segment_max_with_index(x, segments)
        stream.end_capture()
    expected = reference.segment_arg_reduce(X, reference.group_by_ids(ids, 3), True)
    assert_identical(cuops.segment_max_with_index(x, segments), expected)
