"""Combinations of dtypes, options and invalid arguments of the segment ops."""

import math

import numpy as np
import pytest

import cuops
from cuops import Segments
from tests.support import assert_equal, assert_identical, make_sample

OFFSETS = [0, 3, 3, 4, 7]


def make_half_sample(dtype, row_shape):
    return make_sample((OFFSETS[-1], *row_shape), dtype, specials=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("reduce", "rows"), [("first", [0, 3, 4]), ("last", [2, 3, 6])])
@pytest.mark.parametrize("row_shape", [(), (4,)])
def test_half_endpoints_without_skipna(copy_to_device, dtype, reduce, rows, row_shape):
    x = make_half_sample(dtype, row_shape)
    expected = np.full((4, *row_shape), 9, x.dtype)
    expected[[0, 2, 3]] = x[rows]
    assert_identical(cuops.segment_reduce(copy_to_device(x), OFFSETS, reduce, empty=9), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_count_without_skipna(copy_to_device, dtype):
    x = copy_to_device(make_half_sample(dtype, ()))
    assert_identical(cuops.segment_reduce(x, OFFSETS, "count"), np.diff(OFFSETS))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_endpoint_gradient_without_skipna(copy_to_device, dtype):
    x = make_half_sample(dtype, ())
    leaf = cuops.as_tensor(copy_to_device(x), stop_gradient=False)
    (gradient,) = cuops.grad(cuops.segment_reduce(leaf, OFFSETS, "last"), leaf)
    assert_equal(gradient, np.array([0, 0, 1, 1, 0, 0, 1], x.dtype))


@pytest.mark.parametrize(
    "keys",
    [
        ["b", math.nan, "a", "nan", "b"],
        [b"b", math.nan, b"a"],
        ["a", "a\0", "a"],
        [2**53 + 1, 2**53, math.nan],
        [2**63, -1, 2**63 + 1],
    ],
    ids=repr,
)
def test_listed_keys_keep_their_values(keys):
    distinct = sorted({key for key in keys if key == key})
    segments = Segments.from_keys(keys)
    assert segments.keys[0].tolist() == distinct
    assert segments.ids.tolist() == [distinct.index(key) if key == key else -1 for key in keys]


@pytest.mark.parametrize(("keys", "dtype"), [([1, 0.5, math.nan], "float64"), (["a", "bc"], "U2")])
def test_listed_keys_keep_an_exact_dtype(keys, dtype):
    assert Segments.from_keys(keys).keys[0].dtype == dtype


@pytest.mark.parametrize(
    "keys",
    [["a", None], [1, "1"], np.array(["a", None], np.dtypes.StringDType(na_object=None))],
    ids=repr,
)
def test_unsortable_keys_name_their_column(keys):
    with pytest.raises(TypeError, match=r"keys\[1\] of dtype .* cannot be sorted.* NaN or NaT"):
        Segments.from_keys([0, 0], keys)


@pytest.mark.parametrize("value", [5, -1])
def test_out_of_range_index_is_named(copy_to_device, value):
    x, index = copy_to_device(np.ones(5)), copy_to_device(np.array([0, value]))
    with pytest.raises(cuops.IndexOutOfRange, match=rf"has 5 rows, but index\[1\] is {value}$"):
        cuops.segment_reduce(x, [0, 2], "sum", index=index)


def test_offsets_must_end_at_the_length_of_index():
    with pytest.raises(ValueError, match=r"end at len\(index\) = 3"):
        cuops.segment_reduce(np.ones(4), [0, 2, 4], "sum", index=[0, 1, 2])


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_weights_must_have_one_element_per_row(shape):
    with pytest.raises(ValueError, match="one element for each of the 4 rows") as error:
        cuops.segment_reduce(np.ones((4, 3)), [0, 4], "sum", weights=np.ones(shape))
    assert f"weights of shape {shape}" in str(error.value)


@pytest.mark.parametrize("ids", [[0, 0, 0, 1, 1], [0, 1, 0, 1, 0]])
@pytest.mark.parametrize("row_shape", [(), (2,)])
def test_the_variance_of_a_huge_constant_is_zero(copy_to_device, ids, row_shape):
    x = copy_to_device(np.full((5, *row_shape), 3e38, "float32"))
    result = cuops.segment_reduce(x, cuops.Segments.from_ids(ids), "var")
    assert result.dtype == np.float32
    assert result.ravel().tolist() == [0] * result.size
