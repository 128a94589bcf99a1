"""Scatter-reduce on the GPU."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cuops
from cuops.core.arrays import collapse_broadcast
from cuops.core.dispatch import apply
from cuops.core.errors import IndexOutOfRange
from cuops.ops.gather import gather
from cuops.ops.scatter import SCATTER_EXTREMUM_GRAD
from tests import reference
from tests.scatter.support import copy_to_gpu, make_indices
from tests.support import (
    BFLOAT16,
    FLOATS,
    assert_close,
    assert_equal,
    assert_identical,
    iterate_views,
    make_sample,
)

pytestmark = pytest.mark.usefixtures("cupy")


# The shapes of x and of the index, the axis, and the shape that the index is broadcast from.
SHAPE_CASES = {
    "block exclusive": ((7, 40), (7, 301), 1, None),
    "block exclusive interleaved": ((3, 20, 5), (3, 33, 5), 1, None),
    "privatized": ((37,), (9001,), 0, None),
    "cache": ((3001,), (9001,), 0, None),
    "smaller index": ((4, 2000), (3, 1001), 1, None),
    "sparse": ((20_000,), (1001,), 0, None),
    "sparse rows": ((6000, 12), (1401, 12), 0, (1401, 1)),
    "few long slices": ((300, 20), (1, 9001), 1, None),
    "privatized rows": ((9, 12), (2501, 12), 0, (2501, 1)),
    "cached rows": ((500, 12), (2501, 12), 0, (2501, 1)),
    "odd rows": ((2, 500, 3), (2, 2501, 3), 1, (2, 2501, 1)),
}


def make_operands(case, dtype, reduction, pattern="out of range"):
    x_shape, shape, axis, base = SHAPE_CASES[case]
    index = np.broadcast_to(make_indices(base or shape, x_shape[axis], pattern), shape)
    x, src = (
        make_sample(x_shape, dtype, 1, reduction in ("amin", "amax")),
        make_sample(shape, dtype, 2),
    )
    if reduction in ("amin", "amax"):
        is_special = np.random.default_rng(3).random(shape) < min(x.size / src.size, 1)
        src[is_special] = make_sample(shape, dtype, 4, specials=True)[is_special]
    elif reduction == "prod" and src.dtype in FLOATS:
        src = (1 + src.astype("float64") / 100).astype(dtype)
    elif reduction == "prod":
        src |= src.dtype.type(1)
    return x, axis, index, src


def run_scatter(x, axis, index, src, reduction, include_self=True, **options):
    options = {"include_self": include_self, "mode": "drop", **options}
    return cuops.scatter_reduce(
        copy_to_gpu(x), axis, copy_to_gpu(index), copy_to_gpu(src), reduction, **options
    )


def check_scatter(x, axis, index, src, reduction, include_self=True, **options):
    result = run_scatter(x, axis, index, src, reduction, include_self, **options).get()
    expected = reference.scatter_reduce(x, axis, index, src, reduction, include_self)
    if reduction in ("amin", "amax"):
        assert_equal(result, expected)
    else:
        assert_close(result, expected, scale=10)
    has_items = np.isin(np.arange(x.size), reference.get_flat_targets(x.shape, axis, index))
    assert_identical(result.ravel()[~has_items], x.ravel()[~has_items])


@pytest.mark.parametrize(
    ("case", "dtype", "reduction", "include_self"),
    [
        ("block exclusive", "float32", "amax", True),
        ("block exclusive", "uint64", "mean", False),
        ("block exclusive interleaved", "float16", "prod", False),
        ("privatized", "float32", "sum", True),
        ("privatized", "int8", "mean", True),
        ("privatized", "float64", "amin", False),
        ("cache", "float32", "amin", True),
        ("cache", "float32", "sum", False),
        ("cache", "int32", "mean", False),
        ("cache", "uint16", "prod", False),
        ("cache", "bool", "sum", True),
        ("smaller index", "uint32", "amax", False),
        ("smaller index", "float64", "prod", True),
        ("sparse", "float32", "sum", False),
        ("sparse", "int8", "mean", True),
        ("sparse", "int8", "sum", True),
        ("cache", "uint8", "sum", False),
        ("sparse rows", "int16", "sum", False),
        ("sparse", "float16", "prod", False),
        ("sparse rows", "float16", "amax", False),
        ("sparse rows", "float32", "mean", False),
        ("few long slices", "int8", "amax", True),
        ("privatized rows", BFLOAT16, "sum", True),
        ("cached rows", "float32", "mean", False),
        ("cached rows", "float16", "amax", False),
        ("odd rows", "int64", "sum", False),
    ],
)
def test_scatter(case, dtype, reduction, include_self):
    for pattern in ("out of range", "hot", "zipf", "sorted"):
        check_scatter(*make_operands(case, dtype, reduction, pattern), reduction, include_self)


@pytest.mark.parametrize("length", [1, 3, 4, 5, 1023, 4096, 4097])
@pytest.mark.parametrize("extent", [1, 1024, 1025, 9216, 9217])
def test_scatter_at_the_boundaries_of_batches_chunks_and_tables(length, extent):
    check_scatter(
        make_sample(extent),
        0,
        make_indices(length, extent, "out of range"),
        make_sample(length, seed=1),
        "amax",
    )


@pytest.mark.parametrize("case", ["block exclusive", "cache", "cached rows"])
def test_scatter_of_views(case):
    x, axis, index, src = make_operands(case, "float32", "amax")
    index_views = (
        np.broadcast_to(v, index.shape) for _, v in iterate_views(collapse_broadcast(index))
    )
    for (_, old), indices, (_, items) in zip(
        iterate_views(x), index_views, iterate_views(src), strict=True
    ):
        check_scatter(old, axis, indices, src, "amax")
        check_scatter(x, axis, index, items, "amax")
    constant = np.broadcast_to(np.float32(-1), x.shape)
    check_scatter(constant, axis, index, np.broadcast_to(np.float32(1), src.shape), "amax")


def test_scatter_of_axes_that_do_not_merge():
    x, src = make_sample((3, 4, 5, 3, 4)), make_sample((2, 3, 9, 2, 3), seed=1)
    check_scatter(x, 2, make_indices(src.shape, 5, "out of range"), src, "amax")


def test_scatter_with_64_bit_targets(override_tuning):
    from cuops.cuda.scatter import block_tables

    override_tuning(block_tables, _INDEX_LIMIT_32_BIT=0)
    check_scatter(*make_operands("cache", "float32", "sum", "zipf"), "sum", False)


@pytest.mark.parametrize(
    ("dtype", "reduction", "items"),
    [
        ("float32", "sum", [-0.0]),
        ("float32", "sum", [2.0, -2.0]),
        ("float32", "sum", [1.5e-38, -1.6e-38]),
        ("float32", "amax", [-np.inf]),
        ("uint32", "amax", [0]),
        ("uint16", "prod", [1]),
    ],
)
def test_items_that_reduce_to_the_identity_still_replace_the_old_value(dtype, reduction, items):
    x, src, index = np.full(10_000, 7, dtype), np.zeros(9000, dtype), np.full(9000, 10_000)
    ends = [0, -1][: len(items)]  # in different blocks
    src[ends], index[ends] = items, 5
    check_scatter(x, 0, index, src, reduction, include_self=False)


@pytest.mark.parametrize("reduction", ["amin", "amax"])
def test_extrema_keep_subnormals_and_do_not_depend_on_the_order_of_zeros_and_nans(reduction):
    pairs = [[0.0, -0.0], [np.nan, -np.nan], [-1e-45, 1e-45], [0.0, 1e-45], [0.0, -1e-45]]
    x = np.full(10_000, np.inf if reduction == "amin" else -np.inf, "float32")
    index, src = np.repeat(np.arange(5), 2), np.float32(pairs).ravel()
    check_scatter(x, 0, index, src, reduction)
    forward = run_scatter(x, 0, index, src, reduction).get()
    assert_identical(run_scatter(x, 0, index[::-1].copy(), src[::-1].copy(), reduction), forward)


@pytest.mark.parametrize(
    ("shape", "dtype", "reduction", "include_self", "tolerance"),
    [
        ((2**15,), "float32", "sum", True, 1e-5),
        ((2**15,), "float32", "sum", False, 1e-5),
        ((2**13, 12), "float32", "mean", False, 1e-5),
        ((2**22,), "float32", "mean", True, 1e-5),
        ((2**15,), "float16", "sum", True, 6e-4),
    ],
)
def test_hot_targets_that_miss_the_cache_have_bounded_error(
    shape, dtype, reduction, include_self, tolerance
):
    # Cold targets fill each block's cache. Then come two very hot ones, and a hundred warm ones.
    count = 2**19 if dtype == "float16" else 2**17
    item_index = np.arange(count)
    hot = np.where(item_index % 8 < 6, item_index % 2, 2 + make_indices(count, 100))
    targets = np.where(item_index % 4096 < 2048, make_indices(count, shape[0]), hot)
    items = (count, *shape[1:])
    x, src = np.zeros(shape, dtype), np.full(items, 0.001 if dtype == "float16" else 0.1, dtype)
    result = run_scatter(
        x, 0, np.broadcast_to(targets, items[::-1]).T, src, reduction, include_self
    )
    counts = np.bincount(targets)[:102]
    expected = counts * float(src.flat[0]) / (counts + include_self if reduction == "mean" else 1)
    assert np.abs(result[:102].get().T / expected - 1).max() <= tolerance


@pytest.mark.parametrize("columns", [(), (12,)])
def test_a_target_with_one_small_item_is_rounded_once(columns):
    x, src = make_sample((20_000, *columns)), make_sample((9000, *columns), seed=1) / 1000
    x[9000:] = -0.0
    index = np.broadcast_to(np.arange(9000), src.shape[::-1]).T
    expected = np.concatenate([x[:9000] + src, x[9000:]])
    assert_identical(run_scatter(x, 0, index, src, "sum"), expected)


@pytest.mark.parametrize("length", [2**15 - 1, 2**15])
def test_integer_means_on_both_sides_of_a_32_bit_total(length):
    x, src = np.full(3, 65535, "uint16"), np.full(length, 65535, "uint16")
    assert_identical(run_scatter(x, 0, np.ones(length, "int64"), src, "mean"), x)


@pytest.mark.parametrize("hot", [1, 3])
@pytest.mark.parametrize("shape", [(3,), (2**17,), (3, 4), (2**15, 4)])
def test_a_few_hot_targets_have_bounded_error(shape, hot):
    items = (2**20, *shape[1:])
    index = np.broadcast_to(np.arange(2**20) % hot, items[::-1]).T
    x, src = np.zeros(shape, "float32"), np.full(items, 0.3, "float32")
    # Targets that collide in a cache are flushed at random. The error is about 4e-6, but
    # just over 1e-5 in one run of thirty.
    runs = [run_scatter(x, 0, index, src, "mean", False)[:hot] for _ in range(4 if hot > 1 else 1)]
    assert np.mean([np.abs(means.get() / 0.3 - 1).max() for means in runs]) <= 1e-5


def test_hot_targets_of_slices_that_fit_a_block_have_bounded_error():
    index = np.broadcast_to(np.arange(4096) % 2, (2, 4096))
    x, src = np.zeros((2, 2048), "float32"), np.full(index.shape, 0.3, "float32")
    np.testing.assert_allclose(run_scatter(x, 1, index, src, "mean", False)[:, :2].get(), 0.3, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "invalid_index"),
    [("int64", 2**32 + 1), ("int64", -4), ("uint64", 2**64 - 1), ("int8", 3)],
)
def test_an_invalid_index_is_reported_and_skipped(dtype, invalid_index):
    x, index = make_sample(3), np.array([0, 1, 2, invalid_index, 1, 1, 1, 1], dtype)
    with pytest.raises(IndexOutOfRange, match=f"index {invalid_index} .* size 3"):
        run_scatter(x, 0, index, make_sample(8), "amax", mode="raise")
    with pytest.raises(IndexOutOfRange, match=f"index {invalid_index} .* size 3"):
        gather(copy_to_gpu(x), copy_to_gpu(index), 0, check=True)
    check_scatter(x, 0, index, make_sample(8), "amax")


def test_the_reported_index_does_not_depend_on_order():
    index = np.random.default_rng(0).permutation(9000)
    with pytest.raises(IndexOutOfRange, match="index 8999 "):
        run_scatter(make_sample(3001), 0, index, make_sample(9000), "amax", mode="raise")


@pytest.mark.parametrize(
    ("case", "dtype", "reduction", "include_self"),
    [
        ("cache", "float32", "sum", True),
        ("privatized", "float32", "mean", True),
        ("smaller index", "float32", "prod", False),
        ("odd rows", "float16", "mean", False),
    ],
)
def test_deterministic_scatter(case, dtype, reduction, include_self):
    check_scatter(
        *make_operands(case, dtype, reduction), reduction, include_self, deterministic=True
    )


def test_deterministic_scatter_with_an_index_broadcast_along_a_leading_axis():
    index = np.broadcast_to(make_indices((1, 90), 7, "out of range"), (5, 90))
    check_scatter(
        make_sample((5, 7)), 1, index, make_sample((5, 90), seed=1), "sum", deterministic=True
    )
    with pytest.raises(IndexOutOfRange):
        run_scatter(
            make_sample((5, 7)),
            1,
            index,
            make_sample((5, 90)),
            "sum",
            mode="raise",
            deterministic=True,
        )


@pytest.mark.parametrize(
    ("count", "extent", "dtype", "deterministic"),
    [
        (2**16, 2**8, "float32", True),
        (2**10, 2**16, "float32", True),
        (2**12, 2**16, "int8", False),
    ],
)
def test_workspace_is_at_most_twice_the_arrays(cupy, count, extent, dtype, deterministic):
    x, index, src = (
        copy_to_gpu(make_sample(extent, dtype)),
        copy_to_gpu(make_indices(count, extent)),
        copy_to_gpu(make_sample(count, dtype)),
    )

    class PeakMemoryHook(cupy.cuda.MemoryHook):
        current_bytes = 0
        peak_bytes = 0

        def malloc_postprocess(self, mem_size, **_):
            self.current_bytes += mem_size
            self.peak_bytes = max(self.peak_bytes, self.current_bytes)

        def free_postprocess(self, mem_size, **_):
            self.current_bytes -= mem_size

    with PeakMemoryHook() as hook:
        result = cuops.scatter_reduce(x, 0, index, src, "mean", deterministic=deterministic)
    assert 0 < hook.peak_bytes - result.nbytes <= 2 * sum(a.nbytes for a in (x, index, src, result))


def compute_deterministic_bits():
    arguments = make_operands("cache", "float32", "sum", "zipf")
    return run_scatter(*arguments, "sum", deterministic=True).get().tobytes().hex()


@pytest.mark.parametrize("seed", ["2", "3"])
def test_deterministic_scatter_is_bitwise_reproducible_under_another_schedule(seed):
    expected = compute_deterministic_bits()
    code = f"import {__name__} as module; print(module.compute_deterministic_bits(), end='')"
    schedule = os.environ | {"GPUSIM_SEED": seed, "GPUSIM_REVERSE": str(int(seed) % 2)}
    root = Path(__file__).parents[2]
    bits = subprocess.check_output([sys.executable, "-c", code], env=schedule, cwd=root, text=True)
    assert bits == expected


def compute_expected_grads(x, axis, index, src, extrema, grad, include_self):
    targets = reference.get_flat_targets(x.shape, axis, index)
    tied = (targets >= 0) & reference.find_ties(src, extrema.ravel()[targets])
    counts = np.bincount(targets[tied], minlength=x.size).reshape(x.shape)
    old_tied = reference.find_ties(x, extrema) if include_self else counts == 0
    tie_grads = (grad.astype("float64") / (counts + old_tied)).astype(x.dtype)
    zero = x.dtype.type(0)
    return np.where(old_tied, tie_grads, zero), np.where(tied, tie_grads.ravel()[targets], zero)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize(
    ("case", "dtype"),
    [("cache", "float32"), ("smaller index", "float64"), ("cached rows", BFLOAT16)],
)
def test_scatter_extremum_grad(case, dtype, include_self):
    x, axis, index, src = make_operands(case, dtype, "amax")
    src[src > 0.5] = 1
    extrema = reference.scatter_reduce(x, axis, index, src, "amax", include_self)
    for grad in (make_sample(x.shape, dtype), np.broadcast_to(np.ones((), dtype), x.shape)):
        arrays = [copy_to_gpu(a) for a in (x, index, src, extrema, grad)]
        expected = compute_expected_grads(x, axis, index, src, extrema, grad, include_self)
        assert_close(apply(SCATTER_EXTREMUM_GRAD, arrays, (axis, include_self)), expected)


def test_scatter_replays_in_a_graph(cupy):
    x, axis, index, src = make_operands("cache", "int32", "mean")
    arrays = copy_to_gpu(x), axis, copy_to_gpu(index), copy_to_gpu(src)
    call = functools.partial(cuops.scatter_reduce, *arrays, "mean", include_self=False, mode="drop")
    call()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        call()
        stream.begin_capture()
        result = call()
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert_identical(result, reference.scatter_reduce(x, axis, index, src, "mean", False))
