"""Sorts and top-k never materialize a broadcast operand, on either device."""

import tracemalloc

import numpy as np
import pytest

import cuops
from tests import reference
from tests.support import BFLOAT16, assert_identical, make_sample


@pytest.mark.parametrize("dtype", ["float32", BFLOAT16], ids=str)
def test_large_k_of_a_huge_broadcast_row(dtype, copy_to_device):
    x = make_sample((2, 1), dtype, specials=True)
    result = cuops.topk(copy_to_device(np.broadcast_to(x, (3, 2, 2**40))), 5000)
    assert_identical(tuple(result), reference.topk(np.broadcast_to(x, (3, 2, 5000)), 5000))


def test_huge_broadcast_rows_whose_other_axes_do_not_merge(copy_to_device):
    x = make_sample((2, 1, 2, 1, 2, 1))
    shape = (2, 3, 2, 3, 2)
    result = cuops.topk(copy_to_device(np.broadcast_to(x, (*shape, 2**40))), 3)
    assert_identical(tuple(result), reference.topk(np.broadcast_to(x, (*shape, 3)), 3))


def test_repeated_rows_are_selected_once():
    x = make_sample(2**16)
    values, indices = cuops.topk(np.broadcast_to(x, (2**20, len(x))), 2)
    expected = tuple(np.broadcast_to(row, (2**20, 2)) for row in reference.topk(x, 2))
    assert_identical((values, indices), expected)


@pytest.mark.parametrize("op", [cuops.sort, cuops.argsort, lambda x: cuops.topk(x, 100)])
def test_a_huge_result_raises_without_allocating(op, copy_to_device):
    x = copy_to_device(np.broadcast_to(make_sample(10_000, "float64"), (2**40, 10_000)))
    op(x[:1])  # loads the back end
    tracemalloc.start()
    try:
        with pytest.raises((MemoryError, ValueError)):
            op(x)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # NumPy reports the allocation that failed to tracemalloc too.
    assert peak_bytes % 2**40 < 2**24
