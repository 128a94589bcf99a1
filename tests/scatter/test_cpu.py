"""The NumPy path of the scatter family."""

import itertools

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.ops.scatter import SCATTER_EXTREMUM_GRAD
from tests import reference
from tests.cpu_support import (
    call_checked,
    iterate_layouts,
    make_items,
    make_special_sample,
)
from tests.support import FLOATS, REALS, assert_close, assert_equal, assert_identical, make_sample

pytestmark = [pytest.mark.usefixtures("thresholds"), pytest.mark.filterwarnings("error")]

REDUCTIONS = ["sum", "prod", "mean", "amin", "amax"]
# The shapes of x and src, the axis, and whether the index is broadcast along the other axes.
SHAPE_CASES = {
    "small": ((6,), (7,), 0, False),
    "vector": ((40,), (1500,), 0, False),
    "sparse": ((3000,), (60,), 0, False),
    "sparse slices": ((3, 1000), (3, 30), 1, False),
    "slices": ((9, 5), (8, 200), 1, False),
    "columns": ((4, 20), (70, 19), 0, False),
    "narrow rows": ((20, 3), (400, 3), 0, True),
    "wide rows": ((30, 4, 8), (600, 4, 8), 0, True),
    "inner rows": ((3, 4, 5), (3, 90, 5), 1, True),
}


def make_index(case, dtype="int64", excess_range=0):
    x_shape, shape, axis, is_broadcast = SHAPE_CASES[case]
    base_shape = [n if k == axis or not is_broadcast else 1 for k, n in enumerate(shape)]
    rng, limit = np.random.default_rng(3), min(x_shape[axis] + excess_range, np.iinfo(dtype).max)
    index = rng.integers(-limit if np.dtype(dtype).kind == "i" else 0, limit, base_shape)
    index[rng.random(base_shape) < 0.5] = 1
    return np.broadcast_to(index.astype(dtype), shape)


def check_scatter(x, axis, index, src, reduction, include_self, mode="raise"):
    result = call_checked(
        cuops.scatter_reduce, x, axis, index, src, reduction, include_self=include_self, mode=mode
    )
    with np.errstate(all="ignore"):
        expected = reference.scatter_reduce(x, axis, index, src, reduction, include_self)
    if reduction in ("amin", "amax"):
        assert_equal(result, expected)
    else:
        assert_close(result, expected, 10)


@pytest.mark.parametrize("case", SHAPE_CASES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatter(case, reduction):
    x_shape, shape, axis, _ = SHAPE_CASES[case]
    options = list(itertools.product([0, 2], [True, False], ["int64", "int8", "uint64"]))
    for iteration, dtype in enumerate(REALS, 5 * REDUCTIONS.index(reduction)):
        excess_range, include_self, index_dtype = options[iteration % len(options)]
        x, src = make_items(reduction, x_shape, dtype), make_items(reduction, shape, dtype, 1)
        index = make_index(case, index_dtype, excess_range)
        check_scatter(
            x, axis, index, src, reduction, include_self, "drop" if excess_range else "raise"
        )


@pytest.mark.parametrize("case", SHAPE_CASES)
def test_scatter_and_gather_in_every_layout(case):
    x_shape, shape, axis, _ = SHAPE_CASES[case]
    index = make_index(case)
    for x, src, index_view in zip(
        *map(iterate_layouts, (make_sample(x_shape), make_sample(shape), index.copy())), strict=True
    ):
        for indices in (index, index_view):
            check_scatter(x, axis, indices, src, "sum", False)
            within = x[tuple(slice(None if k == axis else n) for k, n in enumerate(shape))]
            expected = reference.take_along_axis(within, indices, axis)
            assert_identical(call_checked(cuops.take_along_axis, x, indices, axis, False), expected)


@pytest.mark.parametrize("case", SHAPE_CASES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_untouched_targets_keep_their_bits(case, dtype):
    x_shape, shape, axis, _ = SHAPE_CASES[case]
    x, index = make_special_sample(x_shape, dtype), make_index(case) % 2
    untouched = (slice(None),) * axis + (slice(2, None),)
    for reduction, include_self in itertools.product(REDUCTIONS, [True, False]):
        result = call_checked(
            cuops.scatter_reduce,
            x,
            axis,
            index,
            make_special_sample(shape, dtype),
            reduction,
            include_self=include_self,
        )
        assert_identical(result[untouched], x[untouched])


@pytest.mark.parametrize("case", SHAPE_CASES)
@pytest.mark.parametrize(
    ("invalid_index", "dtype"),
    [(2**32 + 1, "int64"), (-(2**63), "int64"), (2**64 - 1, "uint64"), (-3001, "int32")],
)
def test_an_index_out_of_range_is_reported_or_dropped(case, invalid_index, dtype):
    x_shape, shape, axis, is_broadcast = SHAPE_CASES[case]
    index = make_index(case, dtype)
    base = (index.base if is_broadcast else index).copy()
    base.flat[-1] = invalid_index
    x, index, src = make_sample(x_shape), np.broadcast_to(base, shape), make_sample(shape)
    message = f"index {invalid_index} is out of range for an axis of size {x_shape[axis]}"
    with pytest.raises(IndexError, match=message):
        cuops.scatter_reduce(x, axis, index, src, "sum")
    with pytest.raises(IndexError, match=message):
        cuops.take_along_axis(x, index, axis, False)
    check_scatter(x, axis, index, src, "sum", True, "drop")
    check_scatter(x, axis, np.broadcast_to(base.flat[-1], shape), src, "mean", False, "drop")
    taken = call_checked(cuops.take_along_axis, x, index, axis, False, mode="drop")
    assert_identical(taken == 0, index == invalid_index)


@pytest.mark.parametrize("case", SHAPE_CASES)
@pytest.mark.parametrize(("dtype", "include_self"), [("float16", True), ("float32", False)])
def test_scatter_gradient_is_divided_among_ties(case, dtype, include_self):
    x_shape, shape, axis, _ = SHAPE_CASES[case]
    x, src, grad = (
        make_special_sample(x_shape, dtype),
        make_special_sample(shape, dtype, 2),
        make_sample(x_shape, dtype),
    )
    index = make_index(case, excess_range=2)
    with np.errstate(all="ignore"):
        extrema = reference.scatter_reduce(x, axis, index, src, "amax", include_self)
    flat = reference.get_flat_targets(x_shape, axis, index)
    tied = reference.find_ties(src, extrema.ravel()[flat]) & (flat >= 0)
    untouched = ~np.isin(np.arange(x.size), flat).reshape(x_shape)
    is_old_tied = untouched | (reference.find_ties(x, extrema) & include_self)
    tie_grads = reference.to_exact(grad) / (
        np.bincount(flat[tied], minlength=x.size).reshape(x_shape) + is_old_tied
    )
    expected = (
        (tie_grads * is_old_tied).astype(dtype),
        (tie_grads.ravel()[flat] * tied).astype(dtype),
    )
    assert_close(
        call_checked(
            apply, SCATTER_EXTREMUM_GRAD, (x, index, src, extrema, grad), (axis, include_self)
        ),
        expected,
    )
