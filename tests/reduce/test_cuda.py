"""The CUDA kernels of the reductions and of their gradient."""

import functools

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.cuda.tuning import reduce as tuning
from cuops.ops.reduce.values import EXTREMUM_GRAD
from tests import reference
from tests.support import (
    BFLOAT16,
    assert_close,
    assert_equal,
    assert_identical,
    get_special_values,
    iterate_views,
    make_sample,
    move_to_test_device,
)

# Thresholds at which small inputs are split and have a deferred axis.
SPLIT_THRESHOLDS = {
    "MIN_BATCHES_TO_SPLIT": 2,
    "MIN_THREAD_BATCHES": 1,
    "MAX_THREAD_BATCHES": 2,
    "MIN_DEFERRED_AXIS_BYTES": 0,
}


@pytest.fixture
def copy_to_device(cupy):
    return functools.partial(move_to_test_device, device="cuda")


def check_arg_reduce(copy_to_device, x, axis, *, largest=True):
    function = cuops.max_with_index if largest else cuops.min_with_index
    assert_identical(
        tuple(function(copy_to_device(x), axis)), reference.arg_reduce(x, largest, axis)
    )


def make_tied_sample(shape, dtype="float32"):
    return (make_sample(shape) * 2).round().astype(dtype)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7, 8, 16, 17, 100, 127, 129, 256, 1001, 9000])
def test_rows(copy_to_device, length):
    shape = (20_000 // length + 1, length)
    for x in (make_sample(shape), make_sample(shape, specials=True), make_tied_sample(shape)):
        check_arg_reduce(copy_to_device, x, 1)


@pytest.mark.parametrize(("dtype", "largest"), [(BFLOAT16, True), ("int8", False)])
def test_narrow_rows_that_start_and_end_anywhere_in_a_word(copy_to_device, dtype, largest):
    for length in (2, 3, 4, 5, 6, 7, 11, 29, 255):
        shape = (70, length + 1)
        for x in (make_tied_sample(shape, dtype), make_sample(shape, dtype, specials=True)):
            check_arg_reduce(copy_to_device, x[:, 1:], 1, largest=largest)
            check_arg_reduce(copy_to_device, x[:, 1:].copy(), 1, largest=largest)
        x = make_tied_sample(shape, dtype)[:, 1:]
        assert_equal(cuops.sum(copy_to_device(x), 1), reference.reduce(x, "sum", 1))


@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16])
def test_many_unaligned_outputs(copy_to_device, override_tuning, dtype):
    override_tuning(tuning, TARGET_BYTES_IN_FLIGHT=1)
    for shape in [(1, 2, 1001), (3, 7, 33), (50, 6, 35), (1, 512, 33), (1, 513, 33)]:
        x = make_sample(shape, dtype, specials=True)
        check_arg_reduce(copy_to_device, x, 1)
        check_arg_reduce(copy_to_device, x[::-1, ::-1, ::-1], 1)
    windows = make_sample((9, 2, 37, 2), dtype, specials=True)
    assert_equal(
        cuops.amax(copy_to_device(windows), (1, 3)), reference.reduce(windows, "amax", (1, 3))
    )


def test_short_rows_with_more_lanes_than_batches(copy_to_device, override_tuning):
    override_tuning(tuning, MIN_ROW_LANES=4)
    for length in (8, 16):
        check_arg_reduce(copy_to_device, make_tied_sample((301, length)), 1)


@pytest.mark.parametrize("thresholds", [{}, SPLIT_THRESHOLDS])
@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 5000, 4), (1, 3001, 3), (1, 403, 67), (1, 300, 132), (1, 3, 5000)],
        *[(3, 800, 6), (50, 7, 3), (3, 682, 3), (3, 683, 3), (40, 9, 8)],
    ],
)
def test_middle_axis(copy_to_device, override_tuning, shape, thresholds):
    override_tuning(tuning, **thresholds)
    for x in (make_sample(shape), make_tied_sample(shape)):
        check_arg_reduce(copy_to_device, x, 1)
        assert_close(cuops.sum(copy_to_device(x), 1), reference.reduce(x, "sum", 1), scale=10)


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float16", True), ("int8", False), ("bool", True), ("float32", True)]
)
def test_tiled_columns_in_both_directions(copy_to_device, override_tuning, dtype, largest):
    function = cuops.max_with_index if largest else cuops.min_with_index
    for target_bytes in (1, tuning.TARGET_BYTES_IN_FLIGHT):  # full tiles, and many lanes
        override_tuning(tuning, TARGET_BYTES_IN_FLIGHT=target_bytes)
        for shape in [(9, 2), (150, 31), (70, 64), (5, 1001), (50, 7, 3), (21, 64, 2)]:
            for x in (make_tied_sample(shape, dtype), make_sample(shape, dtype, specials=True)):
                for step in (1, -1):
                    actual = function(copy_to_device(x)[1:, ::step], 1)
                    assert_identical(tuple(actual), reference.arg_reduce(x[1:, ::step], largest, 1))


def test_an_extremum_at_every_index(copy_to_device, override_tuning):
    override_tuning(tuning, **SPLIT_THRESHOLDS, MIN_INPUT_TO_STATE_RATIO=2)
    for length in (37, 301):
        x = np.eye(length, dtype="float32")
        check_arg_reduce(copy_to_device, x, 0)
        check_arg_reduce(copy_to_device, x, 1)


@pytest.mark.parametrize("length", [128, 132, 160, 260])
def test_an_extremum_in_every_batch_of_a_thread(copy_to_device, override_tuning, length):
    override_tuning(tuning, TARGET_BYTES_IN_FLIGHT=1)
    check_arg_reduce(copy_to_device, np.eye(length, dtype="float32"), 1)


@pytest.mark.parametrize("row_offset", range(4))
def test_reversed_rows_are_aligned_by_their_lowest_address(
    copy_to_device, override_tuning, row_offset
):
    override_tuning(tuning, **SPLIT_THRESHOLDS)
    x = make_tied_sample((3001, 3))[row_offset:][::-1]
    assert_equal(cuops.sum(copy_to_device(x), 0), reference.reduce(x, "sum", 0))


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [(BFLOAT16, True), ("float16", False), ("float64", False), ("int8", False), ("uint16", True)],
)
def test_indices_of_other_dtypes(copy_to_device, dtype, largest):
    for x in (make_sample((24, 2048), dtype), make_sample((24, 2048), dtype, specials=True)):
        check_arg_reduce(copy_to_device, x, 0, largest=largest)
        check_arg_reduce(copy_to_device, x[:, 1:], 1, largest=largest)


@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16])
def test_special_values_against_each_other(copy_to_device, dtype):
    values = get_special_values(dtype)
    x = np.empty((len(values), len(values), 2048), dtype)
    x[...], x[..., 1500] = values[:, None, None], values
    check_arg_reduce(copy_to_device, x, 2)
    check_arg_reduce(copy_to_device, x.reshape(-1, 2048).T.copy(), 0)


@pytest.mark.parametrize("thresholds", [{}, SPLIT_THRESHOLDS])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_views(copy_to_device, override_tuning, axis, thresholds):
    override_tuning(tuning, **thresholds)
    for _, view in iterate_views(make_tied_sample((100, 260))):
        check_arg_reduce(copy_to_device, view, axis)


def test_flat_indices_of_a_transposed_array(copy_to_device, override_tuning):
    override_tuning(tuning, **SPLIT_THRESHOLDS)
    check_arg_reduce(copy_to_device, make_tied_sample((3000, 3)).T, None)
    check_arg_reduce(copy_to_device, make_tied_sample((30, 5, 3)).transpose(2, 1, 0), None)


@pytest.mark.parametrize("thresholds", [{}, SPLIT_THRESHOLDS])
@pytest.mark.parametrize("axes", [(0, 2, 3), (0, 2), (1, 3), (0, 1, 2, 3)])
def test_several_axes(copy_to_device, override_tuning, axes, thresholds):
    override_tuning(tuning, **thresholds)
    x = make_sample((20, 3, 25, 28))
    for view in (x, x[:, :, 1:, :-1], x[::-1, :, :, ::-1]):
        assert_close(
            cuops.sum(copy_to_device(view), axes), reference.reduce(view, "sum", axes), scale=100
        )


@pytest.mark.parametrize("axis", [None, 2])
def test_high_rank(copy_to_device, override_tuning, axis):
    override_tuning(tuning, MAX_HIGH_RANK_SPLIT_ITEMS=100)
    check_arg_reduce(copy_to_device, make_tied_sample((4,) * 6)[1:, ::-1, 1:, 1:, 1:, 1:], axis)


def test_64_bit_indices(copy_to_device, override_tuning):
    from cuops.cuda.reduce import planner

    override_tuning(planner, MAX_32_BIT_REDUCED_SIZE=0)
    override_tuning(tuning, **SPLIT_THRESHOLDS)
    x = make_tied_sample((1201, 67))
    check_arg_reduce(copy_to_device, x, None)
    check_arg_reduce(copy_to_device, x, 0)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "uint32", "int64"])
def test_aminmax(copy_to_device, dtype):
    x = make_sample((6, 3001), dtype)
    x[1], x[2, 3000] = x[1, 0], np.nan if x.dtype.kind == "f" else 0
    expected = reference.reduce(x, "amin", 1), reference.reduce(x, "amax", 1)
    assert_equal(tuple(cuops.aminmax(copy_to_device(x), 1)), expected)


@pytest.mark.parametrize(("dtype", "axis"), [("int8", 1), ("uint16", 0), ("uint32", 1)])
def test_integer_sums_at_their_limits(copy_to_device, dtype, axis):
    for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max):
        x = np.full((8, 8192), limit, dtype)
        x = x if axis else x.reshape(8192, 8)
        assert_equal(cuops.sum(copy_to_device(x), axis), reference.reduce(x, "sum", axis))


def test_float32_sums_have_bounded_rounding_error(copy_to_device, override_tuning):
    override_tuning(tuning, TARGET_BYTES_IN_FLIGHT=1)
    x = np.broadcast_to(np.full(4, 0.3, "float32"), (2**20, 4))
    np.testing.assert_allclose(cuops.sum(copy_to_device(x), 0).get(), 0.3 * 2**20, rtol=3e-6)


def test_sums_keep_subnormals(copy_to_device):
    x = np.full((2, 2048), 1e-45, "float32")
    assert_identical(cuops.sum(copy_to_device(x), 1), reference.reduce(x, "sum", 1))


def test_a_nan_propagates_to_both_components_of_a_complex_mean(copy_to_device):
    x = make_sample((3, 40), "complex64")
    x[0, 5], x[1, 6] = complex(np.nan, 1), complex(1, np.nan)
    mean = cuops.mean(copy_to_device(x), 1).get()
    assert np.isnan(mean[:2].real).all()
    assert np.isnan(mean[:2].imag).all()
    assert_close(mean[2:], reference.reduce(x[2:], "mean", 1))


def make_grad_operands(x, axes, reductions):
    """The operands of EXTREMUM_GRAD after x, and the expected result."""
    operands, expected = [], 0
    for reduction in reductions:
        extremum = reference.reduce(x, reduction, axes, True)
        grad = make_sample(extremum.shape, x.dtype)
        if reduction == "amin":
            grad = np.broadcast_to(grad.ravel()[:1], grad.shape)
        ties = reference.find_ties(x, extremum)
        operands += [extremum, grad]
        expected += ties * grad.astype("float64") / ties.sum(axes, keepdims=True)
    return [*operands, None, None][:4], expected.astype(x.dtype)


@pytest.mark.parametrize("thresholds", [{}, SPLIT_THRESHOLDS])
@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "reductions"),
    [
        ((5, 6000), (1,), "float32", ["amax"]),
        ((900, 24), (0,), "float32", ["amax"]),
        ((90, 3, 17), (0, 2), "float64", ["amin"]),
        ((5, 6000), (1,), BFLOAT16, ["amin", "amax"]),
        ((900, 24), (0,), "float16", ["amin", "amax"]),
        ((3001, 3), (1,), "float32", ["amax"]),
        ((301, 7, 7), (1, 2), BFLOAT16, ["amin", "amax"]),
    ],
)
def test_extremum_grad_is_divided_among_ties(
    copy_to_device, override_tuning, shape, axes, dtype, reductions, thresholds
):
    override_tuning(tuning, **thresholds)
    for x in (
        make_tied_sample(shape, dtype),
        make_sample(shape, dtype, specials=True),
        np.zeros(shape, dtype),
    ):
        operands, expected = make_grad_operands(x, axes, reductions)
        (actual,) = apply(
            EXTREMUM_GRAD, [copy_to_device(array) for array in (x, *operands)], (axes,)
        )
        assert_close(actual, expected, scale=0.01)


@pytest.mark.parametrize(
    ("dtype", "reductions"), [("float32", ["amax"]), (BFLOAT16, ["amin", "amax"])]
)
@pytest.mark.parametrize("target_bytes", [1, tuning.TARGET_BYTES_IN_FLIGHT])
def test_extremum_grad_of_unaligned_tiles(
    copy_to_device, override_tuning, dtype, reductions, target_bytes
):
    override_tuning(tuning, TARGET_BYTES_IN_FLIGHT=target_bytes)
    for shape in [
        (301, 31),
        (131, 64),
        (11, 1001),
        (150, 31, 5),
        (900, 2, 3),
        (1, 9, 7),
        (5, 1, 3),
    ]:
        for x in (make_tied_sample(shape, dtype), make_sample(shape, dtype, specials=True)):
            operands, expected = make_grad_operands(x, (1,), reductions)
            operands = [copy_to_device(array) for array in operands]
            for offset in (0, 1):
                padded = copy_to_device(np.concatenate([np.zeros(offset, dtype), x.ravel()]))
                view = padded[offset:].reshape(shape)
                (actual,) = apply(EXTREMUM_GRAD, (view, *operands), ((1,),))
                assert_close(actual, expected, scale=0.01)


@pytest.mark.parametrize(
    ("shape", "axis", "error", "message"),
    [
        ((2**55,), 0, ValueError, "too large"),
        ((2**45, 2), 1, MemoryError, f"{2**48:,} bytes"),
        ((2, 2, 2, 2, 2, 2**50), None, ValueError, "too large"),
    ],
)
def test_an_oversized_grid_is_rejected(cupy, shape, axis, error, message):
    strides = (*(4 * 3**k for k in range(len(shape) - 1)), 0) if axis is None else (0,) * len(shape)
    x = cupy.ndarray(shape, "float32", cupy.zeros(128, "float32").data, strides)
    with pytest.raises(error, match=message):
        cuops.argmax(x, axis)
