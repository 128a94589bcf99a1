"""Gather and scatter-reduce of unusual operands, on both devices."""

import tracemalloc

import numpy as np
import pytest

import cuops
from cuops.core.reduction import Reduction
from cuops.cuda.tuning import scatter as tuning
from cuops.ops.gather import scatter_unique
from tests import reference
from tests.scatter.support import make_indices
from tests.support import assert_close, copy_to_host, make_sample


@pytest.mark.parametrize("reduction", list(Reduction))
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize(("extent", "length", "width"), [(40, 90, 1), (3000, 9000, 8)])
def test_every_nonzero_bool_byte_is_true(
    copy_to_device, reduction, include_self, extent, length, width
):
    byte_values = np.array([1, 255, 0, 2], "u1")
    x = byte_values[make_indices((extent, width), 4, seed=1)]
    src = byte_values[make_indices((length, width), 4, seed=2)]
    index = np.broadcast_to(make_indices((length, 1), extent), src.shape)
    operands = [copy_to_device(array) for array in (x.view(bool), index, src.view(bool))]
    result = cuops.scatter_reduce(
        operands[0], 0, *operands[1:], reduction, include_self=include_self
    )
    expected = reference.scatter_reduce(x != 0, 0, index, src != 0, reduction, include_self)
    np.testing.assert_array_equal(copy_to_host(result).view("u1") != 0, expected)


@pytest.mark.parametrize("op", ["gather", "scatter_unique", "scatter", "deterministic"])
def test_a_huge_result_of_broadcast_operands_raises_before_allocating(copy_to_device, op):
    shape = (2**25, 2**25)
    x = copy_to_device(np.broadcast_to(np.float32(1), shape))
    index = copy_to_device(np.broadcast_to(np.int64(0), shape))
    # A GPU plan may find first that the grid is too large.
    with pytest.raises((MemoryError, ValueError), match=r"allocat|blocks"):
        if op == "gather":
            cuops.take_along_axis(x, index, 1)
        elif op == "scatter_unique":
            scatter_unique(x, index, 1, shape[1])
        else:
            cuops.scatter_reduce(x, 1, index, x, "sum", deterministic=op == "deterministic")


def test_gather_does_not_materialize_a_broadcast_array(copy_to_device):
    row = make_sample(2000)
    index = make_indices((3, 2000), 2**40)
    x = copy_to_device(np.broadcast_to(row, (2**40, 2000)))
    assert_close(cuops.take_along_axis(x, copy_to_device(index), 0), np.tile(row, (3, 1)))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_deterministic_scatter_of_broadcast_operands(copy_to_device, override_tuning, reduction):
    override_tuning(tuning, MAX_MATERIALIZED_ITEMS=500)
    x = make_sample((2, 5, 3))
    index = np.broadcast_to(make_indices((2, 1, 1), 5), (2, 301, 3))
    src = np.broadcast_to(make_sample((2, 1, 3), seed=1), index.shape)
    operands = [copy_to_device(array) for array in (x, index, src)]
    result = cuops.scatter_reduce(operands[0], 1, *operands[1:], reduction, deterministic=True)
    assert_close(result, reference.scatter_reduce(x, 1, index, src, reduction))


@pytest.mark.parametrize("reduction", ["sum", "amax", "prod"])
@pytest.mark.parametrize(
    ("shape", "index_shape"), [((2**25,), (1,)), ((2**22, 8), (1, 1)), ((2**13, 2**12), (2**13, 1))]
)
def test_cpu_scatter_streams_broadcast_operands(shape, index_shape, reduction):
    x = np.zeros((3, *shape[1:]), "float32")
    index = np.broadcast_to(np.ones(index_shape, "int64"), shape)
    tracemalloc.start()
    try:
        result = cuops.scatter_reduce(x, 0, index, 1.0, reduction, include_self=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes <= 2**24  # the items would take 2**27
    assert (result[1] == (shape[0] if reduction == "sum" else 1)).all()


def test_too_many_targets_for_one_grid_are_rejected(copy_to_device):
    x = copy_to_device(np.broadcast_to(np.float32(1), (2**50,)))
    index = copy_to_device(np.zeros(3, "int64"))
    with pytest.raises(MemoryError, match="allocat"):
        cuops.scatter_reduce(x, 0, index, 1.0, "sum")
