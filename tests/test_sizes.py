"""Sizes that overflow, counts given as arrays, and broadcast views larger than their allocation."""

import tracemalloc

import numpy as np
import pytest

import cuops
from cuops import Segments
from cuops.core.dispatch import apply
from cuops.ops.gather import GATHER_GRAD
from tests.support import assert_identical


def test_size_overflow_errors_report_the_size(copy_to_device):
    x, ids = copy_to_device(np.ones(3, "f4")), copy_to_device(np.array([1, 2**62, 0]))
    for compute, message in [
        (lambda: cuops.segment_reduce(x, Segments.from_ids(ids), "sum"), str(2**62 + 1)),
        (lambda: Segments.from_ids([0], 2**61), f"num_segments = {2**61}"),
        (lambda: cuops.segment_topk(x, 2**62, [0, 3]), f"k = {2**62}"),
        (lambda: cuops.zeros([2**32, 2**32]), str(2**32)),
        (lambda: cuops.arange(2**62), str(2**62)),
        (lambda: cuops.broadcast_to(x, [2**62, 3]), str(2**62)),
    ]:
        with pytest.raises(ValueError, match=message):
            compute()
    assert cuops.sum(x).item() == 3


@pytest.mark.parametrize("count", [2**45, 2**58])
def test_a_size_that_cannot_be_allocated_is_a_memory_error(count, copy_to_device):
    x = copy_to_device(np.ones(3, "f4"))
    segments = Segments.from_ids(copy_to_device(np.array([1, 2, 0])), count)
    for compute in (
        lambda: cuops.segment_reduce(x, segments, "mean"),
        lambda: cuops.segment_max_with_index(x, segments),
        lambda: cuops.segment_topk(x, count, [0, 3]),
        lambda: cuops.sort(cuops.broadcast_to(x, [count, 3]), 0),
        lambda: cuops.exp(cuops.broadcast_to(x, [count, 3])),
    ):
        with pytest.raises(MemoryError):
            compute()
    assert cuops.sum(x).item() == 3


def test_a_count_may_be_a_0_d_array(copy_to_device):
    ids = copy_to_device(np.array([2, 0, 2]))
    assert len(Segments.from_ids(ids, ids.max() + 1)) == 3
    assert cuops.topk(ids, cuops.to_tensor(2)).indices.tolist() == [0, 2]
    assert cuops.segment_topk(ids, ids.max(), [0, 3]).indices.tolist() == [[0, 2]]
    assert cuops.zeros([ids.max()]).shape == cuops.arange(ids.max()).shape == (2,)
    with pytest.raises(TypeError, match="k must hold integers"):
        cuops.topk(ids, cuops.to_tensor(2.0))


def test_masked_arrays_inside_lists_are_rejected():
    masked = np.ma.masked_array([1, 0], [False, True])
    for data in ([masked], [[masked], [masked]], [1, np.ma.masked]):
        with pytest.raises(TypeError, match="masked"):
            cuops.to_tensor(data)
    with pytest.raises(TypeError, match="masked"):
        cuops.take_along_axis(np.zeros((1, 2)), [masked], 1)


def test_any_nonzero_bool_byte_is_true_in_casts_and_operators(copy_to_device):
    flags = cuops.as_tensor(copy_to_device(np.array([1, 255, 0, 2], "u1").view(bool)))
    assert flags.astype("int32").tolist() == (flags * 1).tolist() == [1, 1, 0, 1]
    assert (flags & flags[::-1]).tolist() == [True, False, False, True]
    assert (flags == flags[::-1]).tolist() == [True, False, False, True]
    assert (~flags).tolist() == [False, False, True, False]
    assert cuops.where(flags, 1, 0).tolist() == [1, 1, 0, 1]
    assert flags.sum(dtype="float32").item() == 3


ROW_COUNT = 2**23


def compute_gather_grad(x):
    index = np.broadcast_to(np.int64(0), x.shape)
    return apply(GATHER_GRAD, (x, index), (0, (1, 1), False))[0]


@pytest.mark.parametrize(
    "compute, expected",
    [
        (lambda x: cuops.amax(np.broadcast_to(x[0].astype(">f4"), x.shape), 0), [1, 2, 3]),
        (lambda x: cuops.mean(x, 0, dtype="float64").astype("f4"), [1, 2, 3]),
        (lambda x: cuops.sum(x, 0, dtype="int64").astype("f4") / ROW_COUNT, [1, 2, 3]),
        (lambda x: cuops.take_along_axis(x, [[-1]], 0)[0], [1, 2, 3]),
        (lambda x: cuops.as_tensor(x)[[0], [2]].numpy(), [3]),
        (lambda x: compute_gather_grad(x)[0] / ROW_COUNT, [6]),
        (lambda x: cuops.jit.to_static(lambda y: y[0] + 0 * cuops.amax(x))(x), [1, 2, 3]),
    ],
)
def test_a_broadcast_view_is_not_materialized(compute, expected):
    x = np.broadcast_to(np.float32([1, 2, 3]), (ROW_COUNT, 3))
    tracemalloc.start()
    try:
        result = compute(x)
        assert tracemalloc.get_traced_memory()[1] < x.size
    finally:
        tracemalloc.stop()
    assert_identical(result, np.float32(expected))
