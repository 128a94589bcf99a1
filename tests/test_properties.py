"""Random ops, dtypes, shapes, strides and values, against the reference implementations.

The default profile is seeded and quick. `--examples N` draws N fresh examples for each test.
"""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuops
from cuops import Segments
from tests import reference
from tests.support import (
    FLOATS,
    INTEGERS,
    REALS,
    assert_close,
    assert_equal,
    assert_identical,
    get_special_values,
    iterate_views,
    make_sample,
)

REDUCTIONS = st.sampled_from(["sum", "prod", "mean", "amin", "amax"])
SEEDS = st.integers(0, 2**32 - 1)
LAYOUTS = [
    "contiguous",
    "contiguous",
    "fortran",
    "reversed",
    "strided",
    "offset",
    "unaligned",
    "broadcast",
]
PATTERNS = ["random", "specials", "few", "constant", "ascending", "descending"]


@pytest.fixture
def sizes(device):
    """A bound on the elements of an example. Most are small, so that a run can try many."""
    return st.sampled_from([60, 600, 600, 600, 6000] * 4 + [300_000 if device == "cpu" else 70_000])


@st.composite
def extents(draw, max_extent):
    """Small sizes, and those around powers of two, where planners change their method."""
    near_power_of_two = (1 << draw(st.integers(1, 18))) + draw(st.integers(-1, 1))
    n = draw(
        st.sampled_from(
            [
                near_power_of_two,
                near_power_of_two,
                draw(st.integers(1, 9)),
                draw(st.integers(1, 300)),
            ]
        )
    )
    return n if n <= max_extent else draw(st.integers(1, max_extent))


@st.composite
def shapes(draw, size, ranks=(1, 4)):
    shape = []
    for _ in range(draw(st.integers(*ranks))):
        shape.append(draw(extents(size // math.prod(shape))))
    return tuple(draw(st.permutations(shape)))


@st.composite
def layouts(draw, x):
    layout = draw(st.sampled_from(LAYOUTS))
    if layout == "broadcast" and x.size:
        return np.broadcast_to(x.take([0], draw(st.integers(0, x.ndim - 1))), x.shape)
    return next((view for name, view in iterate_views(x) if name == layout), x)


@st.composite
def arrays(draw, shape, dtype, reduction="amax"):
    """Values whose reduction by `reduction` does not depend on the order, beyond rounding."""
    seed, pattern = draw(SEEDS), draw(st.sampled_from(PATTERNS))
    rng, has_rounding = np.random.default_rng(seed), reduction[0] != "a" and dtype in FLOATS
    x = make_sample(shape, dtype, seed, specials=pattern == "specials" and not has_rounding)
    if not x.size:
        return x
    if has_rounding and reduction == "prod":
        x = rng.choice([1.0, -1.0], shape).astype(dtype)
        x.flat[rng.integers(x.size, size=4)] = np.array([0.5, 1.5, 0.75, 2], dtype)
    elif pattern in ("few", "constant"):
        x = rng.choice(x.ravel()[: 3 if pattern == "few" else 1], shape)
    elif pattern in ("ascending", "descending"):
        x = reference.sort(x.ravel(), 0, pattern == "descending")[0].reshape(shape)
    if has_rounding and pattern == "specials":
        x.flat[rng.integers(x.size, size=3)] = get_special_values(dtype)[[0, 2, 3]]
    return draw(layouts(x))


def assert_reduction_close(reduction, actual, expected, x, count):
    if reduction in ("amin", "amax"):
        return assert_equal(actual, expected)
    values = np.abs(x.astype("float64"))
    max_magnitude = values[np.isfinite(values)].max(initial=1)
    # Half types are added in float32, so cancellation costs them no more than it costs float32.
    tolerance_factor = 0.05 if x.itemsize == 2 else 1
    return assert_close(
        actual, expected, max_magnitude * tolerance_factor * (count if reduction == "sum" else 1)
    )


@given(data=st.data())
def test_axis_reductions(data, copy_to_device, sizes):
    size = data.draw(sizes)
    shape, dtype = data.draw(shapes(size, (1, 6))), data.draw(st.sampled_from(REALS))
    reduction = data.draw(st.sampled_from(["sum", "mean", "amin", "amax", "aminmax"]))
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    x, keepdim = data.draw(arrays(shape, dtype, reduction)), data.draw(st.booleans())
    actual = getattr(cuops, reduction)(copy_to_device(x), axes, keepdim=keepdim)
    if reduction == "aminmax":
        assert_equal(actual, tuple(reference.reduce(x, h, axes, keepdim) for h in ("amin", "amax")))
    else:
        count = math.prod(shape[k] for k in axes)
        assert_reduction_close(
            reduction, actual, reference.reduce(x, reduction, axes, keepdim), x, count
        )


@given(data=st.data())
def test_extrema_with_index_and_their_gradients(data, copy_to_device, sizes):
    size = data.draw(sizes)
    shape, dtype = data.draw(shapes(size)), data.draw(st.sampled_from(REALS))
    x, largest = data.draw(arrays(shape, dtype)), data.draw(st.booleans())
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    tensor = cuops.as_tensor(copy_to_device(x), stop_gradient=dtype not in FLOATS)
    actual = (cuops.max_with_index if largest else cuops.min_with_index)(tensor, axis, True)
    values, index = reference.arg_reduce(x, largest, axis, True)
    assert_identical(actual, (values, index))
    if dtype in FLOATS:
        element_indices = (
            np.arange(x.size).reshape(shape) if axis is None else np.indices(shape)[axis]
        )
        assert_equal(cuops.grad(actual.values, tensor)[0], (element_indices == index).astype(dtype))
        ties = reference.find_ties(x, values)
        extremum_grad = cuops.grad((cuops.amax if largest else cuops.amin)(tensor, axis), tensor)[0]
        assert_close(extremum_grad, (ties / ties.sum(axis, keepdims=True)).astype(dtype), 1e-4)


@given(data=st.data())
def test_sorts(data, copy_to_device, sizes):
    size = data.draw(sizes)
    shape, dtype = data.draw(shapes(size)), data.draw(st.sampled_from(REALS))
    x, descending = data.draw(arrays(shape, dtype)), data.draw(st.booleans())
    axis = data.draw(st.integers(0, len(shape) - 1))
    values, indices = reference.sort(x, axis, descending)
    forms = [(cuops.compat.sort, (values, indices)), (cuops.sort, values), (cuops.argsort, indices)]
    op, expected = forms[data.draw(st.integers(0, 2))]
    assert_identical(op(copy_to_device(x), axis, descending), expected)


@given(data=st.data())
def test_topk(data, copy_to_device, sizes):
    size = data.draw(sizes)
    shape, dtype = data.draw(shapes(size)), data.draw(st.sampled_from(REALS))
    x, largest = data.draw(arrays(shape, dtype)), data.draw(st.booleans())
    axis = data.draw(st.sampled_from([int(np.argmax(shape)), *range(len(shape))]))
    k = data.draw(extents(shape[axis]) | st.sampled_from([0, shape[axis]]))
    assert_identical(
        cuops.topk(copy_to_device(x), k, axis, largest), reference.topk(x, k, axis, largest)
    )


@given(data=st.data())
def test_elementwise_extrema(data, copy_to_device, sizes):
    size = data.draw(sizes)
    shape, dtype = data.draw(shapes(size)), data.draw(st.sampled_from(REALS))
    other = tuple(data.draw(st.sampled_from([n, n, 1])) for n in shape)
    x, y = data.draw(st.permutations([data.draw(arrays(s, dtype)) for s in (shape, other)]))
    largest = data.draw(st.booleans())
    actual = (cuops.maximum if largest else cuops.minimum)(copy_to_device(x), copy_to_device(y))
    assert_equal(actual, reference.select_extremum(x, y, largest))


@st.composite
def indices(draw, shape, extent):
    """Uniform, skewed, sorted or constant indices; some negative, some out of range."""
    rng, dtype = (
        np.random.default_rng(draw(SEEDS)),
        draw(st.sampled_from(INTEGERS[1:4] + INTEGERS[7:])),
    )
    index = [
        rng.integers(-extent - 2, extent + 2, shape),
        rng.zipf(1.5, shape) % extent,
        np.sort(rng.integers(0, extent, shape), None).reshape(shape),
        np.full(shape, extent - 1),
    ][draw(st.integers(0, 3))]
    return draw(layouts(index.astype(dtype)))


@given(data=st.data())
def test_scatter_and_gather(data, copy_to_device, sizes):
    size = data.draw(sizes)
    shape, dtype = data.draw(shapes(size // 4, (1, 3))), data.draw(st.sampled_from(REALS))
    axis, reduction = data.draw(st.integers(0, len(shape) - 1)), data.draw(REDUCTIONS)
    targets = [n + data.draw(st.sampled_from([0, 0, 1])) for n in shape]
    targets[axis] = data.draw(
        extents(max(1, min(4 * size, 2000) * shape[axis] // math.prod(shape)))
    )
    x, src = (
        data.draw(arrays(tuple(targets), dtype, reduction)),
        data.draw(arrays(shape, dtype, reduction)),
    )
    index, include_self = data.draw(indices(shape, targets[axis])), data.draw(st.booleans())
    options = {
        "include_self": include_self,
        "mode": "drop",
        "deterministic": data.draw(st.booleans()),
    }
    actual = cuops.scatter_reduce(
        copy_to_device(x), axis, copy_to_device(index), copy_to_device(src), reduction, **options
    )
    expected = reference.scatter_reduce(x, axis, index, src, reduction, include_self)
    assert_reduction_close(reduction, actual, expected, np.append(x, src), shape[axis] + 1)
    flat_targets = reference.get_flat_targets(x.shape, axis, index)
    gathered = cuops.take_along_axis(
        copy_to_device(x), copy_to_device(index), axis, broadcast=False, mode="drop"
    )
    assert_identical(gathered, np.append(x, np.zeros(1, dtype))[flat_targets])


@st.composite
def groupings(draw, rows, copy_to_device):
    """A `Segments` and its groups: even, skewed, one giant, or mostly empty."""
    rng, count = np.random.default_rng(draw(SEEDS)), draw(extents(min(4 * rows, 1500)))
    ids = [
        rng.integers(0, count, rows),
        rng.zipf(1.3, rows) % count,
        np.where(rng.random(rows) < 0.9, count // 2, rng.integers(0, count, rows)),
        rng.choice(rng.integers(0, count, 3), rows),
    ][draw(st.integers(0, 3))]
    if draw(st.booleans()):
        lengths = np.bincount(ids, minlength=count)
        return Segments.from_lengths(copy_to_device(lengths)), reference.group_by_offsets(
            [0, *lengths.cumsum()]
        )
    ids[rng.random(rows) < draw(st.sampled_from([0, 0.2]))] = -1
    return Segments.from_ids(copy_to_device(ids), count, mode="drop"), reference.group_by_ids(
        ids, count
    )


@given(data=st.data())
def test_segment_reductions(data, copy_to_device, sizes):
    size = data.draw(sizes)
    shape, dtype = data.draw(shapes(size, (1, 3))), data.draw(st.sampled_from(REALS))
    shape = (max(shape), *(min(n, 130) for n in sorted(shape)[:-1]))
    reduction, (segments, groups) = (
        data.draw(REDUCTIONS),
        data.draw(groupings(shape[0], copy_to_device)),
    )
    x = data.draw(arrays(shape, dtype, reduction))
    if reduction[0] == "a" and data.draw(st.booleans()):
        op = cuops.segment_max_with_index if reduction == "amax" else cuops.segment_min_with_index
        assert_identical(
            op(copy_to_device(x), segments),
            reference.segment_arg_reduce(x, groups, reduction == "amax"),
        )
    actual = cuops.segment_reduce(
        copy_to_device(x), segments, reduction, deterministic=data.draw(st.booleans())
    )
    assert_reduction_close(
        reduction, actual, reference.segment_reduce(x, groups, reduction), x, shape[0]
    )


@given(data=st.data())
def test_segment_maps(data, copy_to_device, sizes):
    size = data.draw(sizes)
    shape, dtype = data.draw(shapes(size, (1, 2))), data.draw(st.sampled_from(FLOATS))
    shape = (max(shape), *sorted(shape)[:-1])
    x, (segments, groups) = (
        data.draw(arrays(shape, dtype, "sum")),
        data.draw(groupings(shape[0], copy_to_device)),
    )
    assert_close(
        cuops.segment_softmax(copy_to_device(x), segments),
        reference.segment_softmax(x, groups),
        1e-4,
    )
    logsumexp = cuops.segment_logsumexp(copy_to_device(x), segments)
    expected = reference.segment_logsumexp(x, groups)
    assert_close(logsumexp, expected, 10)
    expanded = cuops.segment_expand(copy_to_device(expected), segments)
    assert_identical(expanded, reference.segment_expand(expected, groups, shape[0]))


@given(data=st.data())
def test_segment_sort_and_topk(data, copy_to_device, sizes):
    size = data.draw(sizes)
    rows, dtype = data.draw(extents(size)), data.draw(st.sampled_from(REALS))
    x, (segments, groups) = (
        data.draw(arrays((rows,), dtype)),
        data.draw(groupings(rows, copy_to_device)),
    )
    descending, k = (
        data.draw(st.booleans()),
        data.draw(extents(20 * size // len(groups) + 1) | st.none()),
    )
    if k is None:
        assert_identical(
            cuops.segment_sort(copy_to_device(x), segments, descending),
            reference.segment_sort(x, groups, descending),
        )
    else:
        actual = cuops.segment_topk(copy_to_device(x), k, segments, descending)
        assert_identical(actual, reference.segment_topk(x, k, groups, descending))
