"""The results of the CUDA sorts, on both sides of each threshold."""

import numpy as np
import pytest

import cuops
from cuops.core.spec import Layout
from cuops.cuda.sort import multipass
from cuops.cuda.sort.axis import plan_sort
from cuops.cuda.tuning import sort as tuning
from tests import reference
from tests.sort.inputs import make_segment_lengths
from tests.support import (
    BFLOAT16,
    REALS,
    assert_identical,
    iterate_views,
    make_sample,
    move_to_test_device,
)

pytestmark = pytest.mark.usefixtures("cupy")


def check_sort(x, axis=-1, *, descending=False):
    result = cuops.compat.sort(move_to_test_device(x, "cuda"), axis, descending)
    assert_identical(tuple(result), reference.sort(x, axis, descending))


def check_sort_and_argsort(x, axis=-1, *, descending=False):
    values, indices = reference.sort(x, axis, descending)
    assert_identical(cuops.sort(move_to_test_device(x, "cuda"), axis, descending), values)
    assert_identical(cuops.argsort(move_to_test_device(x, "cuda"), axis, descending), indices)


def check_segments(x, lengths, *, descending=False):
    offsets = np.cumsum([0, *lengths])
    x = x[: offsets[-1]]
    result = cuops.segment_sort(
        move_to_test_device(x, "cuda"), move_to_test_device(offsets, "cuda"), descending
    )
    groups = reference.group_by_offsets(offsets)
    assert_identical(tuple(result), reference.segment_sort(x, groups, descending))


def iterate_hard_patterns(size, dtype):
    """Named inputs that are worst cases for key prefixes, digit skipping or sampling."""
    rng = np.random.default_rng(1)
    noise = make_sample(size, dtype)
    small_integers = rng.integers(0, 50, size)
    yield "specials", make_sample(size, dtype, specials=True)
    yield "constant", np.full(size, 3, dtype)
    yield "ascending", np.sort(noise)
    yield "descending", np.sort(noise)[::-1].copy()
    yield "few values", (small_integers - 25).astype(dtype)
    yield "half zeros", np.maximum(noise, 0)
    yield "runs", np.repeat(noise[: size // 40 + 1], 40)[:size]
    # Neighbours differ in their last bits only, far below the range that the outliers set.
    for name, centres in ("one cluster", noise[:1]), ("many clusters", noise[: size // 20]):
        bits = rng.choice(centres, size).view(f"u{noise.itemsize}")
        clustered = (bits ^ small_integers.astype(bits.dtype)).view(dtype)
        clustered[::97] = noise[::97]
        yield name, clustered


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_short_rows_of_every_dtype(dtype):
    for length in 7, 64, 1500:
        x = make_sample((5, length), dtype, specials=True)
        check_sort(x)
        check_sort(x, descending=True)


@pytest.mark.parametrize(
    "length", [1, 2, 3, 16, 17, 31, 32, 33, 100, 512, 1024, 1025, 2048, 3000, 4096, 4097, 8192,
               8193, 16384, 16385]
)  # fmt: skip
def test_lengths_around_each_threshold(length):
    check_sort(make_sample((9000 // length + 2, length)), descending=length % 2 == 1)


@pytest.mark.parametrize(
    ("dtype", "rows", "length"),
    [("float32", 300, 24), ("float32", 2, 4096), ("int64", 3, 1000), ("float64", 2, 3000),
     ("float32", 1, 20_000), ("int64", 2, 17_000)],
)  # fmt: skip
def test_hard_patterns(dtype, rows, length):
    for index, (_, x) in enumerate(iterate_hard_patterns(rows * length, dtype)):
        check_sort(x.reshape(rows, length), descending=index % 2 == 1)


def test_nan_payloads_and_zero_signs_are_kept():
    bits = np.array([0x7FC00001, 0xFFC12345, 0x7F800001, 0x80000000, 0, 1, 0x80000001], np.uint32)
    for length in 100, 20_000:
        x = np.random.default_rng(0).choice(bits, length).view(np.float32)
        check_sort(x)
        check_sort_and_argsort(x, descending=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((9, 700), 0), ((300, 5, 3), 1), ((3, 70, 50), 1), ((2, 2, 40_000), 1), ((3000, 5), 0),
     ((1, 70), 0), ((3, 1500), 0),
     ((2, 17_000, 3), 1), ((17_000, 10), 0)],
)  # fmt: skip
def test_leading_axes(shape, axis):
    check_sort(make_sample(shape, specials=True), axis, descending=len(shape) == 3)


@pytest.mark.parametrize("shape", [(6, 5, 40), (2, 17_000)])
def test_views(shape):
    x = make_sample(shape, specials=True)
    for _, view in iterate_views(x):
        for axis in range(x.ndim):
            check_sort(view, axis)
    check_sort(x[..., 3:-2])
    check_sort(np.broadcast_to(x[:1], shape))
    check_sort(np.broadcast_to(x[..., :1], shape))


def test_rows_whose_other_axes_do_not_merge():
    check_sort(make_sample((4, 5, 6, 20))[::2, ::2, ::2])


@pytest.mark.parametrize(("length", "high"), [(50, 2**40), (17_000, 200), (17_000, 2**40)])
def test_indices_overwrite_the_copy_of_unmergeable_rows(length, high, cupy):
    x = np.random.default_rng(0).integers(high, size=(3, 3, 3, length))
    operand = cupy.asarray(x)[::2, ::2, ::2]
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        indices = cuops.argsort(operand)
    assert_identical(indices, reference.sort(x[::2, ::2, ::2])[1])
    assert_identical(operand.base, x)
    assert pool.total_bytes() - indices.nbytes <= 2 * (operand.nbytes + indices.nbytes)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "uint32", "float64"])
def test_long_rows_of_each_width(dtype):
    x = make_sample((2, 17_001), dtype, specials=True)
    check_sort(x, descending=True)
    check_sort_and_argsort(x)
    check_sort_and_argsort(x[:, :50].copy())


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_radix_sort_of_hard_patterns(dtype, override_tuning):
    override_tuning(tuning, LEVEL_COST_PASSES=8.0)
    # In one call, so that each row skips other passes.
    x = np.stack([row for _, row in iterate_hard_patterns(2 * 6144 + 4200, dtype)])
    check_sort(x)
    check_sort(x[:3, :-1], descending=True)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_keys_only_sort_where_earlier_passes_leave_long_runs(dtype):
    # Few low bytes make long runs, among them those of the zeros and the NaNs.
    rng = np.random.default_rng(0)
    x = make_sample(30_000, dtype, specials=True)
    bits = x.view(np.uint32)
    bits[::2] = bits[::2] & 0xFFFF0000 | rng.choice([0, 0xFFFF, 0x1234, 0x5634], 15_000)
    check_sort_and_argsort(x)
    check_sort_and_argsort(x[::-1], descending=True)


def test_bytes_that_vary_in_one_element_only(override_tuning):
    override_tuning(tuning, LEVEL_COST_PASSES=8.0)
    x = np.random.default_rng(0).integers(256, size=(4, 17_000))
    x[0, 0] = x[1, 9000] = x[2, -1] = x[3, 12_000] = 1 << 40
    x[3, 5000] = -3  # its upper bytes are sign extension, but the top one needs a pass
    check_sort(x)


def test_64_bit_counts_and_indices(override_tuning):
    override_tuning(multipass, MAX_32_BIT_COUNT_LENGTH=100, MAX_32_BIT_INDEX_LENGTH=100)
    check_sort(make_sample((2, 17_000), specials=True), descending=True)
    check_segments(make_sample(20_000), [5, 9000, 100, 5000])


@pytest.mark.parametrize("max_buckets", [8, 4])
def test_two_and_three_levels_of_splitters(max_buckets, override_tuning):
    override_tuning(tuning, MAX_BUCKETS=max_buckets, MAX_BUCKET_TILE_ITEMS=4096)
    names = ("specials", "constant", "descending", "one cluster")
    x = np.stack([row for name, row in iterate_hard_patterns(25_000, "float64") if name in names])
    check_sort(x, descending=max_buckets == 4)


def test_a_larger_tile_saves_a_level(override_tuning):
    override_tuning(tuning, MAX_BUCKETS=8)
    check_sort(make_sample((2, 40_000), specials=True))
    check_sort(make_sample((2, 40_000)), descending=True)


def test_bucket_sort_of_rows_within_one_warp(override_tuning):
    override_tuning(tuning, MAX_BITONIC_SORT_LENGTH=16)
    for length in 17, 32, 200:
        check_sort(make_sample((50, length), "int32"))


def test_oversized_buckets(override_tuning):
    override_tuning(tuning, MAX_BUCKET_TILE_ITEMS=500)
    x = make_sample((2, 17_000), specials=True)
    check_sort(x)
    check_sort(x, descending=True)
    check_sort_and_argsort(make_sample(17_000, "float64", specials=True))


@pytest.mark.parametrize("kind", ["short", "power law", "one giant", "mostly empty"])
def test_segments(kind):
    check_segments(
        make_sample(60_000, specials=True),
        make_segment_lengths(kind),
        descending=kind == "power law",
    )


@pytest.mark.parametrize(
    "lengths",
    [[1], [0, 0, 5, 0], [1] * 9000, [4096], [4097], [3839, 4096, 4097, 1], [3840, 4096, 256],
     [1100] * 9, [0, 6144, 6145, 0, 12288, 0]],
    ids=lambda lengths: str(lengths[:4]),
)  # fmt: skip
def test_segments_at_the_edges_of_tiles(lengths):
    check_segments(make_sample(30_000), lengths)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_segments_of_hard_patterns(dtype):
    for index, (_, x) in enumerate(iterate_hard_patterns(9000, dtype)):
        check_segments(x, [2, 900, 0, 30, 4200, 31, 3000, 64], descending=index % 2 == 1)


@pytest.mark.parametrize("dtype", ["int8", BFLOAT16], ids=str)
def test_segments_of_narrow_strided_values(dtype):
    x = make_sample(20_000, dtype, specials=True)[::-2]
    check_segments(x, [3, 5000, 0, 200, 9, 4000], descending=True)


def test_replay_in_a_graph(cupy):
    x = make_sample(20_000, "int64")
    operand = cupy.asarray(x % 1000)
    stream = cupy.cuda.Stream(non_blocking=True)
    cuops.compat.sort(operand)
    cupy.cuda.Device().synchronize()
    pool = cupy.cuda.MemoryPool()
    with stream, cupy.cuda.using_allocator(pool.malloc):
        cuops.compat.sort(operand)
        stream.begin_capture()
        result = cuops.compat.sort(operand)
        graph = stream.end_capture()
        for values in x, x % 1000, x:  # sample sort, radix sort, sample sort
            operand.set(values)
            graph.launch()
            assert_identical(tuple(result), reference.sort(values))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2**32 + 5,), "float32"), ((70_000, 16_385), "float32"), ((2**29,), "float64"),
     ((2**20, 8193), "int8"), ((300, 2**21), "int64")],
    ids=str,
)  # fmt: skip
def test_workspace_of_huge_sorts(shape, dtype, monkeypatch):
    workspace = multipass.SortWorkspace()
    x = Layout.from_shape(shape, np.dtype(dtype))
    monkeypatch.setattr("cuops.cuda.sort.axis.SortWorkspace", lambda: workspace)
    plan_sort(x, x.ndim - 1, descending=False, with_values=True, with_indices=True)
    assert 256 < workspace.nbytes <= 2 * x.size * (2 * x.dtype.itemsize + 8)


def test_a_grid_above_the_block_limit_is_rejected():
    x = Layout((2**40, 4096), np.dtype("float32"), (0, 1))
    with pytest.raises(ValueError, match=f"need {2**40} blocks"):
        plan_sort(x, 1, descending=False, with_values=True, with_indices=True)
