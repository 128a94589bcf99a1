"""Sorts and top-k tie all nonzero bytes of a bool array, on both devices."""

import numpy as np
import pytest

import cuops
from tests import reference
from tests.support import assert_identical, copy_to_host


def make_bool_bytes(shape, density=0.5):
    """A bool array with arbitrary nonzero bytes, and the equal array of zeros and ones."""
    rng = np.random.default_rng(0)
    byte_values = rng.choice(np.array([1, 2, 127, 128, 254, 255], "u1"), shape)
    byte_values[rng.random(shape) >= density] = 0
    return byte_values.view(bool), byte_values != 0


def assert_same_truth_values(actual, expected):
    values, indices = map(copy_to_host, actual)
    assert_identical((values.view("u1") != 0, indices), expected)


@pytest.mark.parametrize("shape", [(4,), (30, 50), (3, 2000), (2, 9000), (300_000,)], ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_sort(shape, descending, copy_to_device):
    x, canonical = make_bool_bytes(shape)
    array = copy_to_device(x)
    expected = reference.sort(canonical, -1, descending)
    assert_same_truth_values(cuops.compat.sort(array, -1, descending), expected)
    assert_same_truth_values(
        (cuops.sort(array, -1, descending), cuops.argsort(array, -1, descending)), expected
    )


@pytest.mark.parametrize(
    ("shape", "axis", "k"),
    [((4,), 0, 2), ((30, 64), 1, 2), ((3, 3000), 1, 1), ((3, 3000), 1, 40), ((140_000,), 0, 20),
     ((2000, 3), 0, 2), ((9000,), 0, 5000)],
)  # fmt: skip
@pytest.mark.parametrize("density", [0.003, 0.5, 0.997])
def test_topk(shape, axis, k, density, copy_to_device):
    x, canonical = make_bool_bytes(shape, density)
    for largest in False, True:
        expected = reference.topk(canonical, k, axis, largest)
        assert_same_truth_values(cuops.topk(copy_to_device(x), k, axis, largest), expected)


@pytest.mark.parametrize("lengths", [[3, 0, 9], [3, 0, 700, 5000, 40]], ids=str)
@pytest.mark.parametrize("descending", [False, True])
def test_segments(lengths, descending, copy_to_device):
    offsets = np.cumsum([0, *lengths])
    groups = reference.group_by_offsets(offsets)
    x, canonical = make_bool_bytes(offsets[-1])
    array = copy_to_device(x)
    expected = reference.segment_sort(canonical, groups, descending)
    assert_same_truth_values(cuops.segment_sort(array, offsets, descending), expected)
    expected = reference.segment_topk(canonical, 2, groups, descending)
    assert_same_truth_values(cuops.segment_topk(array, 2, offsets, descending), expected)
