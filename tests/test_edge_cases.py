"""Small inputs of the kinds that have broken similar libraries, in every op they could affect."""

import numpy as np
import pytest

import cuops
from cuops import Segments
from cuops.testing import check_gradients
from tests.support import BFLOAT16, assert_close, assert_equal, assert_identical, copy_to_host

NAN, INF = np.nan, np.inf


def make_floats(values, dtype="float32"):
    return np.array(values, dtype)


def compute_sort_indices(x, descending):
    """The stable order of a vector, from each op that computes it."""
    n, offsets = len(x), [0, len(x)]
    return [
        cuops.argsort(x, descending=descending),
        cuops.compat.sort(x, descending=descending).indices,
        cuops.argsort(x[:, None], 0, descending)[:, 0],
        cuops.topk(x, n, largest=descending).indices,
        cuops.segment_sort(x, offsets, descending).indices,
        cuops.segment_topk(x, n, offsets, descending).indices[0],
    ]


def compute_extremum_indices(x, largest):
    """The index of a vector's extremum, from each op that computes it."""
    axis_op = cuops.max_with_index if largest else cuops.min_with_index
    segment_op = cuops.segment_max_with_index if largest else cuops.segment_min_with_index
    return [
        (cuops.argmax if largest else cuops.argmin)(x),
        axis_op(x).indices,
        axis_op(x[:, None], 0).indices[0],
        segment_op(x, [0, len(x)]).indices[0],
    ]


def compute_reductions(x, reduction):
    """One reduction of a vector, as a segment from offsets and from ids, and as a scatter."""
    n = len(x)
    ids = Segments.from_ids([1] * n + [0], 2)
    padded = cuops.concat([x, x[:1]])
    results = [
        cuops.segment_reduce(x, [0, n], reduction)[0],
        cuops.segment_reduce(padded, ids, reduction)[1],
        cuops.segment_reduce(padded, ids, reduction, deterministic=True)[1],
    ]
    initial = cuops.zeros_like(results[0][None])
    for deterministic in (False, True):
        options = {"include_self": False, "deterministic": deterministic}
        results.append(
            cuops.scatter_reduce(initial, 0, np.zeros(n, int), x, reduction, **options)[0]
        )
    return [*results, getattr(cuops, reduction)(x)]


def compute_scatter_gradients(x, index, src, reduction, copy_to_device, **options):
    x, src = (
        cuops.as_tensor(copy_to_device(make_floats(a)), stop_gradient=False) for a in (x, src)
    )
    return tuple(cuops.grad(cuops.scatter_reduce(x, 0, index, src, reduction, **options), [x, src]))


@pytest.mark.parametrize(
    ("x", "largest", "expected_index"),
    [
        (make_floats([-INF] * 5), True, 0),
        (make_floats([INF] * 5), False, 0),
        (np.full(5, -(2**31), "int32"), True, 0),
        (np.full(5, 2**31 - 1, "int32"), False, 0),
        (make_floats([0, 1e-45, 0]), True, 1),
        (make_floats([0, -1e-45, 0]), False, 1),
        (make_floats([3, -NAN, INF, NAN]), True, 1),
        (make_floats([3, NAN, -INF, -NAN]), False, 1),
        (make_floats([-0.0, 0.0]), True, 0),
        (make_floats([0.0, -0.0]), False, 0),
    ],
)
def test_arg_reduce_returns_the_first_extremum(x, largest, expected_index, copy_to_device):
    assert [int(actual) for actual in compute_extremum_indices(copy_to_device(x), largest)] == [
        expected_index
    ] * 4


@pytest.mark.parametrize(
    ("x", "descending", "order"),
    [
        (make_floats([7, NAN, -INF, -NAN, 0]), False, [2, 4, 0, 1, 3]),
        (make_floats([7, -NAN, -INF, NAN, 0]), True, [1, 3, 0, 4, 2]),
        (make_floats([0.0, -0.0, -3, 0.0, -0.0]), False, [2, 0, 1, 3, 4]),
        (make_floats([2e-45, 0, -1e-45, 4e-45]), False, [2, 1, 0, 3]),
        (np.array([4, 0, 4, 255, 0], "uint8"), True, [3, 0, 2, 1, 4]),
        (np.array([0, -(2**31), 5, -(2**31)], "int32"), True, [2, 0, 1, 3]),
    ],
)
def test_stable_order(x, descending, order, copy_to_device):
    for actual in compute_sort_indices(copy_to_device(x), descending):
        assert actual.tolist() == order
    assert_identical(cuops.sort(copy_to_device(x), descending=descending), x[order])
    assert_identical(cuops.topk(copy_to_device(x), len(x), largest=descending).values, x[order])
    assert_identical(
        cuops.segment_sort(copy_to_device(x), [0, len(x)], descending).values, x[order]
    )


def test_padding_is_never_selected(copy_to_device):
    x = np.full(70, -INF, "float32")
    x[41] = 2.5
    assert cuops.topk(copy_to_device(x), 4).indices.tolist() == [41, 0, 1, 2]
    assert cuops.segment_topk(copy_to_device(x), 4, [0, 70]).indices.tolist() == [[41, 0, 1, 2]]
    assert cuops.argsort(copy_to_device(x), descending=True).tolist() == [
        41,
        *range(41),
        *range(42, 70),
    ]
    assert cuops.argsort(copy_to_device(make_floats([NAN] * 70))).tolist() == list(range(70))


@pytest.mark.parametrize("reduction", ["amin", "amax"])
def test_extrema_keep_subnormals_and_propagate_nan(reduction, copy_to_device):
    subnormal = 1e-45 if reduction == "amax" else -1e-45
    for items, expected in [
        ([0, subnormal, 0], subnormal),
        ([NAN, 6], NAN),
        ([6, -NAN], NAN),
        ([-INF], -INF),
    ]:
        for actual in compute_reductions(copy_to_device(make_floats(items)), reduction):
            assert_equal(actual[...], make_floats(expected))
    elementwise_op = cuops.maximum if reduction == "amax" else cuops.minimum
    assert_equal(
        elementwise_op(
            copy_to_device(make_floats([0, 6])), copy_to_device(make_floats([subnormal, NAN]))
        ),
        make_floats([subnormal, NAN]),
    )


def test_subnormals_do_not_tie_in_gradients(copy_to_device):
    x = cuops.as_tensor(copy_to_device(make_floats([0, 1e-45, 0])), stop_gradient=False)
    for y in [*compute_reductions(x, "amax"), cuops.maximum(x, x[[1, 0, 1]].detach())]:
        assert cuops.grad(y, x)[0].tolist() == [0, 1, 0]


def test_empty_operands(copy_to_device):
    x, empty = copy_to_device(make_floats([3, -1])), copy_to_device(make_floats([]))
    assert cuops.scatter_reduce(x, 0, [], empty, "sum").tolist() == [3, -1]
    assert cuops.take_along_axis(x, [], 0).shape == (0,)
    rows = copy_to_device(np.zeros((0, 6), "float32"))
    for op in (cuops.sum, cuops.mean, cuops.amax, cuops.argmin):
        assert op(rows, 1).shape == (0,)
    assert cuops.sort(rows).shape == (0, 6)
    assert cuops.topk(rows, 2).indices.shape == (0, 2)
    assert cuops.segment_reduce(rows, [0], "sum").shape == (0, 6)
    assert cuops.segment_reduce(empty, [0, 0], "prod").tolist() == [1]
    assert cuops.segment_max_with_index(empty, [0, 0]).indices.tolist() == [-1]
    assert cuops.segment_topk(empty, 2, [0, 0]).indices.tolist() == [[-1, -1]]
    assert cuops.segment_logsumexp(empty, [0, 0]).tolist() == [-INF]
    assert cuops.segment_softmax(x, Segments.from_ids([5, 5], 0, mode="drop")).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("x", "reduction", "expected"),
    [
        (np.full(300, 7, "int8"), "mean", 7),
        (np.full(300, 7, "int8"), "sum", 2100),
        (np.full(6000, 20, "float16"), "mean", 20),
        (np.ones(768, BFLOAT16), "sum", 768),
        (np.array([2**53, 1, 2**53], "int64"), "sum", 2**54 + 1),
    ],
)
def test_sums_use_a_wide_accumulator(x, reduction, expected, copy_to_device):
    assert [
        copy_to_host(actual[...]).item()
        for actual in compute_reductions(copy_to_device(x), reduction)
    ] == [expected] * 6


def test_a_scatter_mean_of_narrow_integers_rounds_down(copy_to_device):
    index, src = [0] * 300 + [1, 1], copy_to_device(np.array([7] * 300 + [-1, -2], "int8"))
    result = cuops.scatter_reduce(
        copy_to_device(np.zeros(2, "int8")), 0, index, src, "mean", include_self=False
    )
    assert result.tolist() == [7, -2]


def test_long_float32_sums_stay_accurate(copy_to_device):
    x = copy_to_device(np.full((2**20, 2), 0.3, "float32"))
    for mean in (cuops.mean(x, 0), cuops.segment_reduce(x, [0, 2**20], "mean")[0]):
        np.testing.assert_allclose(copy_to_host(mean), 0.3, atol=1e-5)


def test_flat_indices_are_in_row_major_order(copy_to_device):
    x = copy_to_device(np.asfortranarray(make_floats([[2, 6, 9], [9, -1, 4]])))
    assert int(cuops.argmax(x)) == int(cuops.max_with_index(x, 0, flatten=True).indices) == 2
    assert int(cuops.argmin(x[::-1])) == 1


@pytest.mark.parametrize(
    "invalid_index", [np.int64(2**32 + 1), np.int64(-(2**32)), np.uint64(2**64 - 1)]
)
def test_an_index_is_not_truncated_to_32_bits(invalid_index, copy_to_device):
    x, index = copy_to_device(make_floats([1, 2, 3])), copy_to_device(np.array([invalid_index]))
    for call in [
        lambda **mode: cuops.scatter_reduce(x, 0, index, x, "sum", **mode),
        lambda **mode: cuops.scatter_reduce(x, 0, index, x, "sum", deterministic=True, **mode),
        lambda **mode: cuops.take_along_axis(x, index, 0, **mode) + x,
        lambda **mode: cuops.segment_reduce(x[:1], Segments.from_ids(index, 3, **mode), "sum") + x,
    ]:
        with pytest.raises(cuops.IndexOutOfRange, match=f"{invalid_index}.* 3"):
            call()
        assert call(mode="drop").tolist() == [1, 2, 3]


def test_operands_may_alias(copy_to_device):
    x = copy_to_device(make_floats([1, 10, 100]))
    assert cuops.scatter_reduce(x, 0, [1, 2, 0], x, "sum").tolist() == [101, 11, 110]
    assert x.tolist() == [1, 10, 100]


def test_out_may_overlap_the_input_or_be_strided(copy_to_device):
    x, indices = copy_to_device(make_floats([5, 1, 3])), copy_to_device(np.zeros(3, "int64"))
    cuops.compat.sort(x, out=(x, indices))
    assert (x.tolist(), indices.tolist()) == ([1, 3, 5], [1, 2, 0])
    cuops.maximum(x, x[::-1], out=x)
    assert x.tolist() == [5, 3, 5]
    y = copy_to_device(make_floats([9, 9, 9, 9]))
    cuops.mean(copy_to_device(make_floats([[1, 2], [3, 6]])), 0, out=y[::2])
    assert y.tolist() == [2, 9, 4, 9]


def test_product_gradients_need_no_division(copy_to_device):
    x_grad, src_grad = compute_scatter_gradients(
        [2, 3, 0], [0, 0, 1, 1, 2], [5, 0, 0, 0, 4], "prod", copy_to_device
    )
    assert (x_grad.tolist(), src_grad.tolist()) == ([0, 0, 4], [0, 10, 0, 0, 0])


@pytest.mark.parametrize("form", ["scatter", "offsets"])
def test_product_gradients_under_underflow_and_at_second_order(form, copy_to_device):
    def compute_product(x):
        if form == "offsets":
            return cuops.segment_reduce(x, [0, len(x)], "prod")
        return cuops.scatter_reduce(cuops.ones([1], x.dtype), 0, [0] * len(x), x, "prod")

    x = cuops.as_tensor(copy_to_device(make_floats([2**-100, 2**-80])), stop_gradient=False)
    assert cuops.grad(compute_product(x), x)[0].tolist() == [2**-80, 2**-100]
    x = cuops.as_tensor(copy_to_device(make_floats([0, 6, 0])), stop_gradient=False)
    (first,) = cuops.grad(compute_product(x), x, create_graph=True)
    (second,) = cuops.grad(first, x, create_graph=True)
    assert (second.tolist(), cuops.grad(second, x)[0].tolist()) == ([6, 0, 6], [2, 2, 2])
    x = cuops.as_tensor(copy_to_device(make_floats([INF, 2])), stop_gradient=False)
    assert cuops.grad(compute_product(x), x)[0].tolist() == [2, INF]
    for factors in ([2.0**-600, 2.0**-700], [2.0**600, -(2.0**700)]):
        x = cuops.as_tensor(copy_to_device(np.array(factors)), stop_gradient=False)
        assert cuops.grad(compute_product(x), x)[0].tolist() == factors[::-1]


@pytest.mark.parametrize("include_self", [False, True])
def test_a_scatter_product_to_third_order_with_zeros_and_dropped_items(
    include_self, copy_to_device
):
    index = copy_to_device(np.array([[0, 2, 0, 9, -1], [1, 1, 1, 0, 0]]))

    def compute_product(x, src):
        options = {"include_self": include_self, "mode": "drop"}
        return cuops.scatter_reduce(x, 1, index, src, "prod", **options)

    x, src = np.arange(9.0).reshape(3, 3) / 4, np.array([[2, 0, -1, 3, 2], [0, 0, 1.5, 2, -2]])
    check_gradients(compute_product, [copy_to_device(x), copy_to_device(src)], 3)


@pytest.mark.parametrize("dtype", ["float32", "float64", BFLOAT16], ids=str)
@pytest.mark.parametrize("width", [(), (3,), (8,)], ids=str)
def test_product_gradients_of_long_and_special_segments(dtype, width, copy_to_device):
    rng = np.random.default_rng(0)
    groups = [[-0.0, 3], [0, INF, -2], [NAN, 5], [-INF, INF, 2], [NAN, 0], [7], []]
    groups += [rng.permutation([2, 0.5, -1, -0.25, 4] * 900), [*[-1] * 3001, 0, 3]]
    x = np.multiply.outer(np.concatenate(groups), np.ones(width)).astype(dtype)
    with np.errstate(invalid="ignore"):
        other_products = [
            np.prod(np.delete(group, k)) for group in groups for k in range(len(group))
        ]
    leaf_tensor = cuops.as_tensor(copy_to_device(x), stop_gradient=False)
    lengths = list(map(len, groups))
    expected = np.multiply.outer(3 * np.array(other_products), np.ones(width)).astype(dtype)
    # Unsorted ids use the scatter implementation.
    ids = np.arange(len(groups))[::-1].repeat(lengths)
    for segments in (Segments.from_lengths(lengths), Segments.from_ids(ids)):
        product = cuops.segment_reduce(leaf_tensor, segments, "prod")
        assert_equal(cuops.grad(product * 3, leaf_tensor)[0], expected)


def test_include_self_false_excludes_the_input_from_ties(copy_to_device):
    x_grad, src_grad = compute_scatter_gradients(
        [0], [0, 0], [0, -2], "amax", copy_to_device, include_self=False
    )
    assert (x_grad.tolist(), src_grad.tolist()) == ([0], [1, 0])


@pytest.mark.parametrize("reduction", ["sum", "prod", "mean", "amin", "amax"])
def test_unused_and_dropped_items_get_no_gradient(reduction, copy_to_device):
    options = {"include_self": False, "mode": "drop"}
    x_grad, src_grad = compute_scatter_gradients(
        [0, 0], [1, 7, -3], [9, INF, 5, 2], reduction, copy_to_device, **options
    )
    assert (x_grad.tolist(), src_grad.tolist()) == ([1, 0], [1, 0, 0, 0])


@pytest.mark.parametrize("segments", [[0, 1, 3, 3, 4, 5], [4, 1, 1, 3, 0]], ids=["offsets", "ids"])
def test_segments_are_independent(segments, copy_to_device):
    x, expected = (
        copy_to_device(make_floats([2**30, 1, 2, NAN, 4])),
        make_floats([2**30, 3, 0, NAN, 4]),
    )
    if segments[0]:
        segments, expected = Segments.from_ids(segments), expected[[4, 1, 2, 3, 0]]
    assert_equal(cuops.segment_reduce(x, segments, "sum"), expected)
    assert_close(
        cuops.segment_softmax(x, segments), make_floats([1, 0.26894142, 0.73105858, NAN, 1])
    )
