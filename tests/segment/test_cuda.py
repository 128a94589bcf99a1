"""The segment reduction, softmax and expansion kernels, against the reference."""

import numpy as np
import pytest

from cuops.core.dispatch import apply
from cuops.core.reduction import Reduction
from cuops.cuda.tuning import segment as tuning
from cuops.ops.segment.primitives import (
    SEGMENT_ARG_REDUCE,
    SEGMENT_EXPAND,
    SEGMENT_EXTREMUM_GRAD,
    SEGMENT_REDUCE,
)
from cuops.ops.segment.softmax import SEGMENT_LOGSUMEXP, SEGMENT_SOFTMAX, SEGMENT_SOFTMAX_GRAD
from tests import reference
from tests.segment.support import (
    copy_operands,
    make_grouping,
    make_groupings,
    make_skewed_grouping,
)
from tests.support import (
    BFLOAT16,
    assert_close,
    assert_equal,
    assert_identical,
    iterate_views,
    make_sample,
)

pytestmark = pytest.mark.usefixtures("cupy")


def apply_on_gpu(primitive, x, grouping, *others, params=()):
    results = apply(primitive, copy_operands(x, grouping, *others), params)
    return results if len(results) > 1 else results[0]


def reduce_on_gpu(x, grouping, reduction):
    fill = Reduction(reduction).get_identity(reference.get_result_dtype(reduction, x.dtype))
    return apply_on_gpu(SEGMENT_REDUCE, x, grouping, fill, params=(Reduction(reduction),))


def check_arg_reduce(x, grouping, largest):
    fill = Reduction.from_direction(largest).get_identity(x.dtype)
    actual = apply_on_gpu(SEGMENT_ARG_REDUCE, x, grouping, fill, params=(largest,))
    assert_identical(actual, reference.segment_arg_reduce(x, grouping.groups, largest))


def expand_reference(values, grouping):
    return reference.segment_expand(reference.to_exact(values), grouping.groups, grouping.row_count)


@pytest.mark.parametrize(
    ("reduction", "dtype", "row_shape", "indirect"),
    [
        ("sum", "float32", (), False),
        ("sum", "float32", (64,), False),
        ("sum", "int8", (2,), False),
        ("sum", "uint64", (), True),
        ("sum", "complex64", (3,), False),
        ("mean", BFLOAT16, (2, 8), True),
        ("mean", "bool", (), False),
        ("prod", "int32", (5,), False),
        ("amin", "float16", (3,), False),
        ("amax", "float64", (100,), False),
    ],
)
def test_reductions(reduction, dtype, row_shape, indirect):
    for grouping in make_groupings(row_shape, indirect=indirect):
        x = make_sample(
            (grouping.row_count, *row_shape), dtype, specials=Reduction(reduction).is_extremum
        )
        x = x | 1 if reduction == "prod" else x
        actual = reduce_on_gpu(x, grouping, reduction)
        expected = reference.segment_reduce(x, grouping.groups, reduction)
        if Reduction(reduction).is_extremum:
            assert_equal(actual, expected)
        else:
            assert_close(actual, expected, 10)


@pytest.mark.parametrize(
    ("largest", "dtype", "row_shape", "indirect"),
    [
        (True, "float32", (), False),
        (True, BFLOAT16, (128,), False),
        (False, "float32", (), True),
        (False, "int16", (4,), False),
        (True, "uint8", (200,), True),
        (False, "float64", (), False),
    ],
)
def test_arg_reduce_returns_the_exact_bits_and_the_first_index(largest, dtype, row_shape, indirect):
    for grouping in make_groupings(row_shape, indirect=indirect):
        shape = (grouping.row_count, *row_shape)
        check_arg_reduce(make_sample(shape, dtype), grouping, largest)
        check_arg_reduce(make_sample(shape, dtype, specials=True), grouping, largest)
        identity = Reduction.from_direction(largest).get_identity(np.dtype(dtype))
        check_arg_reduce(np.full(shape, identity), grouping, largest)


def test_segment_ends_around_lane_tile_and_partition_boundaries():
    for length in (1, 16, 31, 32, 33, 512, 1008, 1023, 1024, 1025, 2013, 2016, 2019, 2 * 2016):
        grouping = make_grouping([length] * (4200 // length))
        x = make_sample(grouping.row_count)
        check_arg_reduce(x, grouping, True)
        expected = reference.segment_softmax(x, grouping.groups)
        assert_close(apply_on_gpu(SEGMENT_SOFTMAX, x, grouping, None), expected, 0)


@pytest.mark.parametrize("row_shape", [(), (64,)])
def test_a_segment_whose_carries_fill_several_blocks(override_tuning, row_shape):
    override_tuning(
        tuning, MIN_PARTITION_TILES=1, MAX_PARTITION_TILES=0, MIN_READ_BYTES_PER_CARRY_BYTE=0
    )
    tile_rows = 16 if row_shape else 1024
    grouping = make_grouping([5, 100 * tile_rows, 3, 600 * tile_rows, 0, 70 * tile_rows + 1, 9])
    x = np.random.default_rng(0).integers(-9, 9, (grouping.row_count, *row_shape)).astype("float32")
    assert_equal(
        reduce_on_gpu(x, grouping, "sum"), reference.segment_reduce(x, grouping.groups, "sum")
    )


@pytest.mark.parametrize(
    ("largest", "dtype", "row_shape"),
    [(True, "float32", ()), (False, "int16", (4,)), (True, BFLOAT16, (128,))],
)
def test_an_extremum_at_any_index_of_interior_tiles(override_tuning, largest, dtype, row_shape):
    override_tuning(tuning, MIN_PARTITION_TILES=16)
    length = 99 if row_shape == (128,) else 3301
    grouping = make_grouping([length] * 40)
    x = np.zeros((40, length, *row_shape), dtype)
    for k in range(40):
        x[k, k * length // 40 :: 7] = 1 if largest else -1
    check_arg_reduce(x.reshape(-1, *row_shape), grouping, largest)


def test_a_partition_with_more_iterations_than_16_bits_can_count(override_tuning):
    override_tuning(tuning, MIN_PARTITION_TILES=1000)
    x = np.zeros((70_000, 3), "float16")
    x[68_000, 0] = x[40_000, 1] = 1
    check_arg_reduce(x, make_grouping([len(x)]), True)


def test_no_state_crosses_a_segment_end():
    x = np.array([2**30, 1, 2, np.nan, 4, 1e-45, 1e-45], "float32")
    expected = np.array([2**30, 3, np.nan, 0, 4, 3e-45], "float32")
    assert_equal(reduce_on_gpu(x, make_grouping([1, 2, 1, 0, 1, 2]), "sum"), expected)


def test_a_long_float32_sum_keeps_small_terms():
    x = np.ones(200_000, "float32")
    x[0] = 2**24
    assert reduce_on_gpu(x, make_grouping([len(x)]), "sum").item() == pytest.approx(
        2**24 + len(x), abs=64
    )


def test_empty_segments_get_both_parts_of_a_complex_fill():
    x = make_sample((3, 3), "complex64")
    fill = np.complex64(1 - 2j)
    grouping = make_grouping([0, 3, 0])
    expected = reference.segment_reduce(x, grouping.groups, "sum", fill)
    assert_close(apply_on_gpu(SEGMENT_REDUCE, x, grouping, fill, params=(Reduction.SUM,)), expected)


@pytest.mark.parametrize("row_shape", [(), (3, 4), (2, 2, 2, 2)])
@pytest.mark.parametrize(
    "row_count", [tuning.MIN_COLUMNWISE_ROWS - 1, tuning.MIN_COLUMNWISE_ROWS, 2500]
)
def test_views(row_shape, row_count):
    grouping = make_grouping([7, 0, row_count - 20, 13])
    x = make_sample((row_count, *row_shape), specials=True)
    for _, view in iterate_views(x):
        check_arg_reduce(view, grouping, True)
    check_arg_reduce(np.broadcast_to(x[:1], x.shape), grouping, True)


@pytest.mark.parametrize(
    ("dtype", "row_shape", "indirect"),
    [
        ("float32", (), False),
        ("bool", (3,), True),
        (BFLOAT16, (40,), False),
        ("complex128", (5,), True),
    ],
)
def test_expand(dtype, row_shape, indirect):
    for grouping in make_groupings(row_shape, indirect=indirect):
        values = make_sample((grouping.segment_count, *row_shape), dtype)
        for view in (values, np.broadcast_to(values.ravel()[0], values.shape)):
            expected = reference.segment_expand(view, grouping.groups, grouping.row_count)
            actual = apply_on_gpu(SEGMENT_EXPAND, view, grouping, params=(grouping.row_count,))
            assert_identical(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "row_shape", "indirect"),
    [("float32", (), False), ("float16", (8,), True), ("float64", (3,), False)],
)
def test_softmax_and_logsumexp_of_large_values(dtype, row_shape, indirect):
    for grouping in make_groupings(row_shape, indirect=indirect):
        x = make_sample((grouping.row_count, *row_shape), dtype) + 1000
        expected = reference.segment_softmax(x, grouping.groups)
        assert_close(apply_on_gpu(SEGMENT_SOFTMAX, x, grouping, None), expected, 1e-4)
        expected = reference.segment_logsumexp(x, grouping.groups)
        assert_close(apply_on_gpu(SEGMENT_LOGSUMEXP, x, grouping), expected)


@pytest.mark.parametrize("repeats", [1, 2500])
def test_softmax_and_logsumexp_of_special_values(repeats):
    inf = np.inf
    nan = np.nan
    pairs = [-inf, -inf, inf, 1, inf, inf, 2, nan, nan, inf, -inf, 3, 3e38, -3e38, 0, -95]
    x = np.repeat(np.array(pairs, "float32"), repeats)
    grouping = make_grouping([0, *[2 * repeats] * (len(pairs) // 2)])
    expected = reference.segment_softmax(x, grouping.groups)
    actual = apply_on_gpu(SEGMENT_SOFTMAX, x, grouping, None)
    assert_close(actual, expected, 1e-39)
    assert actual.get()[-1] > 0  # a subnormal
    expected = reference.segment_logsumexp(x, grouping.groups)
    assert_close(apply_on_gpu(SEGMENT_LOGSUMEXP, x, grouping), expected)


def test_scaled_softmax():
    for grouping in make_groupings((64,), indirect=False):
        x = make_sample((grouping.row_count, 64))
        scale = make_sample((64, grouping.segment_count)).T
        expected = reference.segment_softmax(x, grouping.groups) * expand_reference(scale, grouping)
        assert_close(
            apply_on_gpu(SEGMENT_SOFTMAX, x, grouping, scale), expected.astype("float32"), 1e-4
        )


@pytest.mark.parametrize(
    ("row_shape", "indirect", "broadcast"), [((), False, False), ((2, 6), True, True)]
)
def test_softmax_gradient(row_shape, indirect, broadcast):
    for grouping in make_groupings(row_shape, indirect=indirect):
        shape = (grouping.row_count, *row_shape)
        y = reference.segment_softmax(make_sample(shape), grouping.groups)
        grad = make_sample(shape, seed=1)
        grad = np.broadcast_to(grad[..., :1], shape) if broadcast else grad
        sums = reference.segment_reduce(y * grad, grouping.groups, "sum")
        expected = (y * (grad - expand_reference(sums, grouping))).astype("float32")
        assert_close(apply_on_gpu(SEGMENT_SOFTMAX_GRAD, y, grouping, grad), expected, 0.1)


@pytest.mark.parametrize(
    ("dtype", "row_shape", "indirect"), [("float32", (), False), (BFLOAT16, (6,), True)]
)
@pytest.mark.parametrize("reduction", ["amin", "amax"])
def test_extremum_grad_is_divided_among_ties(reduction, dtype, row_shape, indirect):
    for grouping in make_groupings(row_shape, indirect=indirect):
        shape = (grouping.row_count, *row_shape)
        for x in (
            make_sample(shape, dtype, specials=True),
            make_sample(shape).round().astype(dtype),
        ):
            extrema = reference.segment_reduce(x, grouping.groups, reduction)
            grad = make_sample(extrema.shape, dtype)
            is_tied = reference.find_ties(x, expand_reference(extrema, grouping))
            tie_counts = np.maximum(reference.segment_reduce(is_tied, grouping.groups, "sum"), 1)
            expected = (
                is_tied * expand_reference(reference.to_exact(grad) / tie_counts, grouping)
            ).astype(dtype)
            assert_close(
                apply_on_gpu(SEGMENT_EXTREMUM_GRAD, x, grouping, extrema, grad), expected, 1e-3
            )


def test_64_bit_indices(override_tuning):
    from cuops.cuda.segment import merge_path

    override_tuning(merge_path, MIN_64_BIT_INDEX=0)
    grouping = make_skewed_grouping("one long", 5000)
    x = make_sample(grouping.row_count)
    check_arg_reduce(x, grouping, True)
    expected = reference.segment_softmax(x, grouping.groups)
    assert_close(apply_on_gpu(SEGMENT_SOFTMAX, x, grouping, None), expected, 0)


def test_graph_replay_is_bitwise_reproducible(cupy):
    grouping = make_skewed_grouping("power law", 20_000)
    operands = copy_operands(make_sample(grouping.row_count), grouping, None)
    expected = apply(SEGMENT_SOFTMAX, operands)[0].get()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        (actual,) = apply(SEGMENT_SOFTMAX, operands)
        graph = stream.end_capture()
        for _ in range(2):
            actual.data.memset_async(0, actual.nbytes)
            graph.launch()
            assert_identical(actual, expected)


def test_a_grid_beyond_the_limit_raises(cupy):
    x = cupy.broadcast_to(cupy.zeros(1, "int8"), (2**56,))
    with pytest.raises(ValueError, match="blocks"):
        apply(SEGMENT_ARG_REDUCE, (x, cupy.array([0, len(x)]), None, np.int8(0)), (True,))
