"""The results of the CUDA kernels of `topk` and `segment_topk`."""

import numpy as np
import pytest

import cuops
from cuops.cuda.topk import kernels
from cuops.cuda.tuning import sort as sort_tuning
from cuops.cuda.tuning import topk as tuning
from tests import reference
from tests.support import (
    BFLOAT16,
    FLOATS,
    assert_identical,
    iterate_views,
    make_sample,
    move_to_test_device,
)
from tests.topk.inputs import make_segment_lengths

pytestmark = pytest.mark.usefixtures("cupy")


def check_topk(x, k, axis=-1, directions=(True, False)):
    array = move_to_test_device(x, "cuda")
    for largest in directions:
        result = cuops.topk(array, k, axis, largest)
        assert_identical(tuple(result), reference.topk(x, k, axis, largest))


def check_segments(x, k, lengths):
    offsets = np.cumsum([0, *lengths])
    array = move_to_test_device(x, "cuda")
    segments = cuops.Segments.from_offsets(offsets)
    for largest in (True, False):
        expected = reference.segment_topk(x, k, reference.group_by_offsets(offsets), largest)
        assert_identical(tuple(cuops.segment_topk(array, k, segments, largest)), expected)


def make_hard_rows(length, dtype):
    """One row of each kind that is a worst case for sampling, histograms or padding."""
    dtype = np.dtype(dtype)
    noise = make_sample(length, dtype)
    mixed = make_sample(length, dtype, seed=1, specials=True)
    ascending = reference.sort(noise)[0]
    bits = noise.view(f"u{dtype.itemsize}")
    narrow = (bits[0] ^ bits & (1 if dtype.kind == "b" else 7)).view(dtype)
    rows = [noise, mixed, ascending, ascending[::-1], narrow, np.resize(noise[:64], length)]
    fills = [0, reference.get_identity("amax", dtype), reference.get_identity("amin", dtype)]
    if dtype in FLOATS:
        fills.append(np.nan)
    for fill in fills:
        rows.append(np.full(length, fill, dtype))
        rows.append(rows[-1].copy())
        rows[-1][length // 3 :: 97] = mixed[length // 3 :: 97]
    return np.stack(rows)


@pytest.mark.parametrize(
    ("dtype", "k"),
    [
        *[("float32", 8), ("float32", 5), ("float32", 16), ("float32", 1), ("float64", 3)],
        *[("float16", 2), (BFLOAT16, 8), ("int8", 4), (bool, 2), ("uint16", 1), ("int32", 4)],
        *[("uint32", 2), ("int64", 2)],
    ],
)
@pytest.mark.parametrize("is_saturated", [False, True])
def test_short_rows(dtype, k, is_saturated, request):
    if is_saturated:
        request.getfixturevalue("saturated_gpu")
    for length in (k + 1, 17, 64, 100, tuning.MAX_SHORT_ROW_LENGTH):
        check_topk(make_hard_rows(length, dtype), k)
        check_topk(make_sample((37, length), dtype), k)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_tiny_rows_with_a_large_k(dtype):
    for length, k in [(18, 17), (32, 31), (33, 17), (64, 32), (128, 64), (200, 65), (512, 511)]:
        check_topk(make_hard_rows(length, dtype), k)
        check_topk(make_sample((37, length), dtype), k)
    check_topk(make_sample((100, 37), dtype, specials=True), 40, axis=0)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_large_k_of_rows_that_sort_in_shared_memory(dtype):
    check_topk(make_sample(8192, dtype, specials=True), 8191)
    check_topk(make_sample((3, 4200), dtype, specials=True), 4101)
    check_topk(make_sample((2, 5001, 3), dtype, specials=True), 4097, axis=1)


@pytest.mark.parametrize("k", [1, 5, 8, 16, 33])
def test_keys_that_differ_only_in_their_last_bits(k):
    # Each row has its own warp, so no other row's near tie can trigger the exact pass.
    for rank in range(k + 1):
        row = np.linspace(100, 1, 64, dtype="float32")
        row[rank] = np.floor(row[rank])
        row[40] = np.nextafter(row[rank], np.float32(np.inf))
        check_topk(row, k)


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", BFLOAT16, "float16", "uint8", bool, "int16", "uint64"]
)
def test_one_warp_per_row(dtype, saturated_gpu):
    for length, k in [(129, 17), (129, 64), (257, 32), (513, 8), (1024, 32), (3001, 64), (9000, 1)]:
        check_topk(make_hard_rows(length, dtype), k)


@pytest.mark.parametrize(
    ("dtype", "ks"),
    [
        ("float32", (65, 256)),
        ("float32", (257,)),
        ("float32", (1024, 2048)),
        ("float32", (4096,)),
        ("float64", (1000,)),
        (BFLOAT16, (1024,)),
        ("int8", (200,)),
    ],
)
def test_one_block_per_row(dtype, ks, saturated_gpu):
    for k in ks:
        check_topk(make_hard_rows(max(k, 512) + 1, dtype), k, directions=[False])
        check_topk(make_hard_rows(16 * 1024 + k % 3, dtype), k, directions=[True])


@pytest.mark.parametrize(
    ("dtype", "length", "k"),
    [("float32", 900, 20), ("float32", 1024, 60), ("float64", 510, 32), ("float32", 7000, 256)],
)
def test_rows_of_whole_vectors(dtype, length, k, saturated_gpu):
    check_topk(make_hard_rows(length, dtype), k)
    # Selected items that share vectors, from too few to fill the block's sort to too many.
    noise = make_sample((4, length), dtype)
    for row, run in zip(noise, (1, 2, 3, 4), strict=True):
        row += 8 * np.repeat(row, run)[:length]
    check_topk(noise, k)


@pytest.mark.parametrize(("dtype", "k"), [("float32", 50), (BFLOAT16, 1), ("uint8", 20)])
def test_summarized_rows(dtype, k, override_tuning):
    override_tuning(
        tuning, MIN_ITEMS_PER_THREAD=10**6, MIN_TILE_BYTES=512, MAX_UNSUMMARIZED_BYTES_PER_THREAD=16
    )
    check_topk(make_hard_rows(40001, dtype), k)
    check_topk(make_sample(2**18, dtype), k)


def test_64_bit_indices(override_tuning):
    override_tuning(tuning, MIN_ITEMS_PER_THREAD=10**6)
    override_tuning(kernels, MAX_32_BIT_INDEX_LENGTH=0)
    check_topk(make_hard_rows(40001, "float32"), 20)


@pytest.mark.parametrize("dtype", ["float32", "int8", "float16", "float64"])
def test_k_above_block_capacity(dtype, override_tuning):
    override_tuning(tuning, MIN_SELECT_TILE_ITEMS=4096)
    check_topk(make_hard_rows(17001, dtype)[1::2], 4097)
    check_topk(make_sample((2, 17001), dtype, specials=True), 9001)
    if dtype == "float32":
        check_topk(make_sample((4200, 2), dtype, specials=True), 4100, axis=0)
        check_topk(make_sample((3, 40), dtype, specials=True), 40)
        for k in 4100, 9001:
            check_topk(make_sample((17001, 2), dtype, specials=True), k, axis=0)
            check_topk(make_sample((3, 3, 3, 17001))[::2, ::2, ::2], k, directions=[True])


def test_selected_elements_that_need_a_multipass_sort(override_tuning):
    override_tuning(sort_tuning, MAX_BUCKET_TILE_ITEMS=4096, MAX_BUCKETS=8, LEVEL_COST_PASSES=1.0)
    x = make_sample((2, 30001), specials=True)
    check_topk(x, 4100)
    check_topk(x.T.copy(), 4100, axis=0, directions=[True])
    check_topk(x, 14001, directions=[False])  # two levels drop the buckets beyond k
    check_topk(make_sample(50001, "float16", specials=True), 4100)


def test_narrow_types_are_never_split_into_buckets(override_tuning):
    # Their oversized buckets cannot be sorted in place, however low LEVEL_COST_PASSES is.
    override_tuning(sort_tuning, MAX_BUCKET_TILE_ITEMS=500, LEVEL_COST_PASSES=0.1)
    check_topk(make_sample(17001, "float16", specials=True), 17000)


def test_k_ends_in_an_oversized_bucket(override_tuning):
    override_tuning(sort_tuning, MAX_BUCKET_TILE_ITEMS=500)
    check_topk(make_sample((2, 17001), specials=True), 9001)


@pytest.mark.parametrize(("length", "k"), [(33, 8), (700, 20), (5200, 8), (13000, 20)])
def test_every_axis_and_view(length, k, override_tuning):
    override_tuning(tuning, MIN_ITEMS_PER_THREAD=10**6)
    for axis in range(3):
        x = np.moveaxis(make_sample((length, 2, 3), specials=True), 0, axis).copy()
        for view in (x, *(view for _, view in iterate_views(x))):
            check_topk(view, k, axis, directions=[axis == 1])


@pytest.mark.parametrize(("dtype", "length", "k"), [("float32", 5119, 8), ("int8", 2559, 4)])
def test_the_longest_columns_in_registers(dtype, length, k, saturated_gpu):
    check_topk(make_hard_rows(length, dtype).T.copy(), k, axis=0)


def test_broadcast_and_high_rank():
    check_topk(np.broadcast_to(make_sample(600), (3, 600)), 20)
    check_topk(np.broadcast_to(make_sample((3, 1)), (3, 600)), 20)
    for rank in (4, 6):
        check_topk(make_sample((3,) * rank + (20,))[(slice(2),) * rank], 8)


@pytest.mark.parametrize("kind", ["short", "power law", "one giant", "mostly empty"])
@pytest.mark.parametrize(("dtype", "k"), [("float32", 8), (BFLOAT16, 40), ("int8", 3)])
def test_segments(kind, dtype, k):
    lengths = make_segment_lengths(kind, 24000)
    check_segments(make_sample(sum(lengths), dtype, specials=True), k, lengths)


@pytest.mark.parametrize("k", [8, 16, 17, 200])
def test_segments_at_each_threshold(k):
    edges = (
        0,
        k,
        16,
        32,
        tuning.MAX_SEGMENT_ITEMS_PER_LANE,
        128,
        tuning.MAX_SHORT_ROW_LENGTH,
        4096,
    )
    lengths = [max(edge + delta, 0) for edge in edges for delta in (-1, 0, 1)] + [1] * 500
    for row in make_hard_rows(sum(lengths), "float32")[[1, 2, 8]]:
        check_segments(row, k, lengths)


def test_unaligned_segments_that_reach_into_one_more_tile(override_tuning):
    override_tuning(tuning, MIN_ITEMS_PER_THREAD=10**6, MAX_UNSUMMARIZED_BYTES_PER_THREAD=16)
    size = 2 * tuning.MIN_TILE_BYTES // 4
    lengths = [1, size, size + 1, size - 1, 2, size - 2]
    check_segments(np.concatenate([np.arange(n, dtype="float32") for n in lengths]), 8, lengths)


def test_segments_of_views_and_with_a_huge_k():
    lengths = [5, 0, 100, 6000, 900, *[1] * 300]
    x = make_sample(sum(lengths), specials=True)
    for _, view in iterate_views(x):
        check_segments(view, 8, lengths)
    check_segments(x[:5], 8, [2, 3])
    check_segments(x[:1325], 200, [512, 513, 300])


@pytest.mark.parametrize("large_segment_length", [0, 50_000])
def test_segments_with_k_above_block_capacity(large_segment_length):
    lengths = [5, 0, 4096, 4097, 4200, large_segment_length, 4201, 6000]
    check_segments(make_sample(2 * sum(lengths), specials=True)[::-2], 4200, lengths)
    check_segments(make_sample(100, specials=True), 4200, [0, 100])


def test_replay_in_a_graph(cupy):
    lengths = make_segment_lengths("one giant", 24000)
    offsets = np.cumsum([0, *lengths])
    first = make_sample(offsets[-1])
    second = make_sample(offsets[-1], seed=1)
    array = cupy.asarray(first)
    segments = cuops.Segments.from_offsets(cupy.asarray(offsets))
    cuops.segment_topk(array, 8, segments)
    cupy.cuda.Device().synchronize()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator(pool.malloc):
        cuops.segment_topk(array, 8, segments)  # fills the pool, which cannot grow in a capture
        stream.begin_capture()
        result = cuops.segment_topk(array, 8, segments)
        graph = stream.end_capture()
        graph.launch()
        array.set(second)
        graph.launch()
        expected = reference.segment_topk(second, 8, reference.group_by_offsets(offsets))
        assert_identical(tuple(result), expected)
