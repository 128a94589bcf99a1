"""Signatures, axes, dtypes, `out=` and errors."""

import inspect

import numpy as np
import pytest

import cuops
from cuops import Segments, compat
from tests.support import (
    BFLOAT16,
    assert_close,
    assert_equal,
    assert_identical,
    copy_to_host,
    make_sample,
)

X = np.array([[3, 1, 4], [1, 5, 9]], "float32")
INDEX = np.array([[0, 1, 0]])


@pytest.mark.parametrize("op", ["amin", "amax", "aminmax", "argmin", "argmax", "mean", "sum"])
def test_aliases_and_methods(op):
    function = getattr(cuops, op)
    expected = function(X, axis=1, keepdim=True)
    assert_identical(function(input=X, dim=1, keepdims=True), expected)
    assert_identical(getattr(cuops.as_tensor(X), op)(dim=1, keepdim=True), expected)
    assert list(inspect.signature(function).parameters)[:2] == ["x", "axis"]
    assert "`dim` for `axis`" in function.__doc__


def test_other_aliases():
    assert_identical(cuops.argsort(input=X, dim=0), cuops.argsort(X, 0))
    assert_identical(cuops.topk(input=X, k=1, dim=0), cuops.topk(X, 1, 0))
    assert_identical(cuops.minimum(input=X, other=X[::-1]), np.minimum(X, X[::-1]))
    assert cuops.max(X, 1, keepdims=True).shape == (2, 1)
    assert cuops.aminmax(X)._fields == ("min", "max")
    assert compat.sort(X)._fields == compat.min(X, 0)._fields == ("values", "indices")


def test_the_three_forms_of_compat_max(copy_to_device):
    x = copy_to_device(X)
    assert_identical(compat.max(x), np.float32(9))
    assert_identical(compat.max(x, 0, True), (X.max(0)[None], X.argmax(0)[None]))
    assert_identical(compat.min(x, dim=np.int64(1)), (X.min(1), X.argmin(1)))
    assert_identical(compat.max(x, x[::-1]), np.maximum(X, X[::-1]))
    assert_identical(compat.min(x, other=x[0]), np.minimum(X, X[0]))


def test_forms_of_axis(copy_to_device):
    x = make_sample((2, 3, 4), "int32")
    tensors = [
        cuops.to_tensor([0, 2]),
        [cuops.to_tensor([-1]), 0],
        copy_to_device(np.array([2, 0])),
    ]
    for axis in [(0, 2), [2, 0], [-1, np.int8(0)], *tensors]:
        assert_identical(cuops.sum(copy_to_device(x), axis), x.sum((0, 2)))
    assert_identical(cuops.sum(copy_to_device(x), []), x.sum())
    assert_identical(cuops.sum(copy_to_device(x), ()), x.astype("int64"))
    assert cuops.max_with_index(copy_to_device(x), 1, keepdim=True, flatten=True).values.shape == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize("axis", [0, -1, None])
def test_zero_dimensional_input(axis, copy_to_device):
    x, value, zero = copy_to_device(np.array(2.5, "float32")), np.float32(2.5), np.int64(0)
    for op in (cuops.sum, cuops.mean, cuops.min, cuops.amax):
        assert_identical((op(x, axis), op(x, [], keepdim=True)), (value, value))
    assert_identical(cuops.aminmax(x, axis), (value, value))
    assert_identical(cuops.min_with_index(x, axis, keepdim=True), (value, zero))
    assert_identical(compat.sort(x, axis or 0), (value, zero))
    assert_identical(cuops.topk(x, 1, axis or 0), (value, zero))
    assert_identical(cuops.take_along_axis(x, np.array(0), axis or 0), value)
    assert_identical(cuops.scatter_reduce(x, axis or 0, np.array(0), x, "sum"), 2 * value)


def test_empty_reductions(copy_to_device):
    x = copy_to_device(np.zeros((0, 3), "float32"))
    assert_equal((cuops.sum(x, 0), cuops.mean(x)), (np.zeros(3, "float32"), np.float32("nan")))
    assert [extremum.tolist() for extremum in cuops.aminmax(x, 0)] == [[np.inf] * 3, [-np.inf] * 3]
    assert [int(extremum) for extremum in cuops.aminmax(copy_to_device(np.zeros(0, "int8")))] == [
        127,
        -128,
    ]
    for op in (cuops.min, cuops.amax, cuops.argmin, cuops.max_with_index, compat.min):
        with pytest.raises(ValueError, match="axis 0 of shape"):
            op(x, 0)


def test_dtype_arguments(copy_to_device):
    ints = copy_to_device(np.array([-1, -2], "int32"))
    assert_identical(cuops.mean(ints), np.float64(-1.5))
    assert_identical(cuops.mean(ints, dtype="int32"), np.int32(-1))
    assert_identical(
        cuops.mean(copy_to_device(np.full(300, 100, "int8")), dtype=np.int8), np.int8(100)
    )
    assert_identical(
        cuops.mean(copy_to_device(np.array([False, True, False])), dtype=bool), np.True_
    )
    assert_identical(cuops.sum(ints, dtype="float32"), np.float32(-3))
    assert_identical(
        cuops.sum(copy_to_device(np.array([2**63, 5], "uint64"))), np.uint64(2**63 + 5)
    )
    assert_identical(
        cuops.sum(copy_to_device(np.ones(257, BFLOAT16)), dtype="float32"), np.float32(257)
    )
    assert_identical(cuops.argmax(ints, dtype="int32"), np.int32(0))


def test_complex_sums_and_means(copy_to_device):
    z = make_sample((4, 3), "complex64")
    assert_close(
        (cuops.sum(copy_to_device(z), 0), cuops.mean(copy_to_device(z))), (z.sum(0), z.mean())
    )
    assert_close(
        cuops.segment_reduce(copy_to_device(z), Segments.from_ids([1, 0, 1, 0]), "sum")[0],
        z[1] + z[3],
    )
    mean = copy_to_host(cuops.mean(copy_to_device(np.array([complex(np.nan, 1), 2], "complex64"))))
    assert np.isnan(mean.real) and np.isnan(mean.imag)
    leaf_tensor = cuops.as_tensor(copy_to_device(z), stop_gradient=False)
    assert_close(
        cuops.grad(leaf_tensor[[0, 0, 1]].mean(), leaf_tensor)[0][0], np.full(3, 2 / 9, "complex64")
    )


def test_scatter_sources(copy_to_device):
    x = copy_to_device(X)
    assert cuops.scatter_reduce(x, 0, INDEX, 10, "sum").tolist() == [[13, 1, 14], [1, 15, 9]]
    narrow = copy_to_device(np.full((1, 3), 2, "int8"))
    assert cuops.scatter_reduce(x, 0, -INDEX, narrow, "prod").tolist() == [[6, 1, 8], [1, 10, 9]]
    assert cuops.take_along_axis(x, [[2]], 1, broadcast=False).tolist() == [[4]]
    assert cuops.take_along_axis(x, [[2, 3]], 1, mode="drop").tolist() == [[4, 0], [9, 0]]


def test_plans_are_cached_per_layout(copy_to_device):
    x, index = make_sample((300, 64)), np.random.default_rng(0).integers(0, 300, (300, 64))
    for view in (np.broadcast_to(index[:, :1], x.shape), index, index[::-1]):
        expected = x.copy()
        np.maximum.at(expected, (view, np.arange(64)), x)
        assert_identical(
            cuops.scatter_reduce(
                copy_to_device(x), 0, copy_to_device(view), copy_to_device(x), "amax"
            ),
            expected,
        )


def test_out_rebinds_tensors_and_records_gradients(device):
    x = cuops.to_tensor(X, stop_gradient=False)
    out = [cuops.to_tensor(0), cuops.to_tensor(0)]
    results = compat.max(x, 1, out=out)
    assert results.values is out[0]
    assert_identical(tuple(out), (X.max(1), X.argmax(1)))
    out[0].backward()
    assert x.grad.tolist() == [[0, 0, 1], [0, 0, 1]]


def test_an_invalid_second_output_leaves_the_first_unchanged(copy_to_device):
    values = copy_to_device(np.zeros(2, "float32"))
    with pytest.raises(ValueError, match=r"int32 of shape \(2,\), but the result is int64"):
        compat.max(copy_to_device(X), 1, out=(values, copy_to_device(np.zeros(2, "int32"))))
    assert values.tolist() == [0, 0]


def call_scatter(x=X, dim=0, index=INDEX, src=X, reduce="sum", **options):
    return cuops.scatter_reduce(x, dim, index, src, reduce, **options)


ERRORS = [
    (TypeError, r"cuops\.compat\.min", lambda: cuops.min(X, dim=0)),
    (TypeError, r"cuops\.compat\.max", lambda: cuops.max(input=X)),
    (TypeError, r"cuops\.compat\.sort", lambda: cuops.sort(X, dim=0)),
    (TypeError, r"cuops\.sort", lambda: compat.sort(x=X)),
    (TypeError, r"cuops\.max", lambda: compat.max(X, axis=0)),
    (TypeError, "alias", lambda: cuops.amax(X, None, dim=0)),
    (TypeError, "alias", lambda: cuops.sum(x=X, input=X)),
    (TypeError, "keepdims", lambda: compat.max(X, 0, keepdims=True)),
    (TypeError, "not list", lambda: compat.min([1, 2])),
    (TypeError, "not float", lambda: cuops.mean(1.0)),
    (TypeError, "masked", lambda: cuops.sum(np.ma.array(X))),
    (TypeError, "object", lambda: cuops.sort(X.astype(object))),
    (TypeError, "datetime", lambda: cuops.argmax(np.zeros(2, "M8[s]"))),
    (TypeError, "U1", lambda: cuops.to_tensor(["a"])),
    (TypeError, "real", lambda: cuops.amax(X * 1j)),
    (TypeError, "real", lambda: cuops.topk(X * 1j, 1)),
    (TypeError, "not NoneType", lambda: compat.min(X, None)),
    (TypeError, "not bool", lambda: (compat.min(X, 1), compat.min(X, True))),
    (TypeError, "not float", lambda: (cuops.sum(X, 1), cuops.sum(X, 1.0))),
    (TypeError, "not str", lambda: compat.min(X, "rows")),
    (TypeError, "not ndarray", lambda: compat.min(X, dim=np.array(0))),
    (TypeError, "not tuple", lambda: cuops.argmax(X, (0, 1))),
    (TypeError, "keepdim needs", lambda: compat.min(X, keepdim=True)),
    (TypeError, "keepdim needs", lambda: compat.min(X, X, True)),
    (TypeError, "either dim or other", lambda: compat.min(X, 0, other=X)),
    (TypeError, "other must be", lambda: compat.min(X, other=0)),
    (TypeError, "cannot have a gradient", lambda: cuops.as_tensor(INDEX, stop_gradient=False)),
    (TypeError, "out must be", lambda: cuops.amax(X, out=(X, X))),
    (TypeError, "two arrays", lambda: cuops.aminmax(X, out=X)),
    (TypeError, "two arrays", lambda: compat.sort(X, out=(X,))),
    (TypeError, "out must be", lambda: compat.sort(X, out=(0, X))),
    (ValueError, "read-only", lambda: cuops.amax(X, 0, out=np.broadcast_to(X[0, 0], 3))),
    (ValueError, "axis 2 is out of range", lambda: cuops.sum(X, 2)),
    (ValueError, "axis -3 is out of range", lambda: cuops.sort(X, -3)),
    (ValueError, "repeated", lambda: cuops.mean(X, [0, -2])),
    (ValueError, "do not broadcast", lambda: cuops.maximum(X, X.T)),
    (ValueError, "one element", lambda: cuops.as_tensor(X).item()),
    (ValueError, "k is 4", lambda: cuops.topk(X, 4)),
    (ValueError, "k is -1", lambda: cuops.topk(X, -1)),
    (ValueError, "int64 or int32", lambda: cuops.argmax(X, dtype="int8")),
    (ValueError, "int32 cannot", lambda: cuops.argmax(np.broadcast_to(0, 2**32), dtype="int32")),
    (TypeError, "integers", lambda: call_scatter(index=X)),
    (TypeError, "same_kind", lambda: call_scatter(x=X.astype(int))),
    (TypeError, "same_kind", lambda: call_scatter(x=X.astype(int), src=0.5)),
    (ValueError, "int8 cannot hold", lambda: call_scatter(x=X.astype("int8"), src=300)),
    (ValueError, "one rank", lambda: call_scatter(index=[0])),
    (ValueError, "'max'", lambda: call_scatter(reduce="max")),
    (ValueError, "'clip'", lambda: call_scatter(mode="clip")),
    (ValueError, "axis 2", lambda: call_scatter(dim=2)),
    (IndexError, "larger than src", lambda: call_scatter(src=X[:, :2])),
    (RuntimeError, "larger than input", lambda: call_scatter(x=X[:, :2])),
    (IndexError, "index -3 .* size 2", lambda: call_scatter(index=[[0, -3]])),
    (RuntimeError, "index 0 .* size 0", lambda: call_scatter(x=X[:0])),
    (IndexError, "index 0 .* size 0", lambda: cuops.take_along_axis(X[:0], INDEX, 0)),
    (ValueError, "dimensions", lambda: cuops.take_along_axis(X, [0], 0)),
    (TypeError, "integers", lambda: cuops.take_along_axis(X, X, 0)),
    (ValueError, "axis 5", lambda: cuops.segment_sort(X, [0, 2], axis=5)),
    (ValueError, "each of the 1 segments", lambda: cuops.segment_expand(X, [0, 2])),
    (ValueError, "empty is 0.5", lambda: cuops.segment_reduce(INDEX, [0, 1], "sum", empty=0.5)),
]


@pytest.mark.parametrize(("error_type", "message", "call"), ERRORS, ids=[row[1] for row in ERRORS])
def test_error_types_and_messages(error_type, message, call):
    with pytest.raises(error_type, match=message):
        call()


def test_operands_on_different_devices_raise(cupy):
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        cuops.maximum(X, cupy.asarray(X))
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        cuops.take_along_axis(X, cupy.asarray(INDEX), 0)
    with pytest.raises(ValueError, match="out is on cpu"):
        cuops.amax(cupy.asarray(X), 0, out=X[0].copy())
