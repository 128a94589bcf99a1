"""Partial offsets, keys, the descriptions of a `Segments`, and the cost of building one."""

import pickle

import numpy as np
import pytest

import cuops
from cuops import Segments, static
from tests import reference
from tests.support import BFLOAT16, assert_close, assert_identical, make_sample


def assert_describes(segments, ids, segment_count):
    lengths = np.bincount(ids[ids >= 0], minlength=segment_count)
    assert (len(segments), segments.num_rows) == (segment_count, len(ids))
    assert segments.lengths.tolist() == lengths.tolist()
    assert segments.offsets.tolist() == [0, *lengths.cumsum()]
    assert segments.ids.tolist() == ids.tolist()


def compute_partial_ids(offsets, row_count):
    ids = np.full(row_count, -1)
    start = min(max(int(offsets[0]), 0), row_count)
    for segment, offset in enumerate(offsets[1:]):
        stop = min(max(int(offset), start), row_count)
        ids[start:stop] = segment
        start = stop
    return ids


@pytest.mark.parametrize(
    "offsets",
    [
        np.array([3, 5, 5, 20]),
        np.array([-4, 6, 2, -1, 9, 100, 3], "int8"),
        np.array([2, 4, 2**64 - 1, 5], "uint64"),
        np.array([40, 50]),
        np.array([7]),
        np.arange(700) // 25 + np.random.default_rng(0).integers(-9, 3, 700),
    ],
)
def test_partial_offsets_are_clamped(offsets, copy_to_device):
    unbound = Segments.from_offsets(copy_to_device(offsets), mode="drop")
    for row_count in (30, 0, 8):
        ids, x = compute_partial_ids(offsets, row_count), make_sample(row_count)
        groups = reference.group_by_ids(ids, len(offsets) - 1)
        bound = Segments.from_offsets(copy_to_device(offsets), mode="drop", num_rows=row_count)
        assert_describes(pickle.loads(pickle.dumps(bound)), ids, len(groups))
        for segments in (bound, unbound):
            sums = cuops.segment_reduce(copy_to_device(x), segments, "sum")
            assert_close(sums, reference.segment_reduce(x, groups, "sum"))
            actual = cuops.segment_sort(copy_to_device(x), segments)
            assert actual.indices.tolist() == [r for g in groups for r in sorted(g, key=x.item)]
        values = np.arange(1, len(offsets))
        assert cuops.segment_expand(copy_to_device(values), bound).tolist() == (ids + 1).tolist()


def test_offsets_are_checked_against_num_rows():
    unbound = Segments.from_offsets([1, 2], mode="drop")
    for name in ("offsets", "lengths", "ids"):
        with pytest.raises(ValueError, match="num_rows"):
            getattr(unbound, name)
    with pytest.raises(ValueError, match="num_rows"):
        cuops.segment_expand(np.ones(1), unbound)
    with pytest.raises(ValueError, match=r"offsets\[1\] is 2"):
        Segments.from_offsets([0, 2], num_rows=3)
    with pytest.raises(ValueError, match="num_rows is -1"):
        Segments.from_offsets([0, 2], mode="drop", num_rows=-1)
    with pytest.raises(ValueError, match="4 rows, but the segments need 3"):
        cuops.segment_softmax(np.ones(4), Segments.from_offsets([1, 2], mode="drop", num_rows=3))


def test_partial_offsets_with_an_unknown_row_count(copy_to_device):
    x, offsets = copy_to_device(np.arange(6, dtype="float32")), copy_to_device(np.array([1, 3, 9]))
    outer = Segments.from_offsets(offsets, mode="drop")

    def compute_sums(x, offsets):
        inner = Segments.from_offsets(offsets, mode="drop", num_rows=x.shape[0])
        return *[cuops.segment_reduce(x, s, "sum") for s in (outer, inner)], inner.ids

    specs = [static.InputSpec([None]), static.InputSpec([None], "int64")]
    traced = cuops.jit.to_static(compute_sums, specs)
    assert [r.tolist() for r in traced(x, offsets)] == [[3, 12], [3, 12], [-1, 0, 0, 1, 1, 1]]
    assert [r.tolist() for r in traced(x[:2], offsets)] == [[1, 0], [1, 0], [-1, 0]]


@pytest.mark.parametrize("count", [None, 5, 300])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_ids_are_described(count, is_sorted, copy_to_device):
    ids = np.random.default_rng(0).integers(0 if is_sorted else -2, 128, 900).astype("int8")
    ids = np.sort(ids) if is_sorted else ids
    segments = Segments.from_ids(copy_to_device(ids), count, mode="drop")
    assert_describes(segments, np.where(ids < (count or 128), ids.clip(-1), -1), count or 128)


def make_key_column(dtype, generator, row_count=400):
    if dtype == "narrow int64":
        return generator.integers(-3, 4, row_count)
    values = make_sample(40, dtype, int(generator.integers(100)), specials=True)
    if values.dtype.kind in "iu":
        values[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return values[generator.zipf(1.2, row_count) % len(values)]


@pytest.mark.parametrize(
    "dtypes",
    [
        ["float32"],
        ["float64"],
        ["uint64"],
        ["bool", "int8", BFLOAT16],
        ["narrow int64", "float16", "narrow int64"],
        ["int64", "uint64"],
        ["int32", "float64", "float32"],
    ],
    ids=str,
)
def test_keys_are_numbered_in_ascending_order(dtypes, copy_to_device):
    generator = np.random.default_rng(0)
    columns = [make_key_column(dtype, generator) for dtype in dtypes]
    rows = list(zip(*[column.tolist() for column in columns], strict=True))
    distinct = sorted({row for row in rows if all(value == value for value in row)})
    segments = Segments.from_keys(*map(copy_to_device, columns))
    ids = np.array([distinct.index(row) if row in distinct else -1 for row in rows])
    assert_describes(segments, ids, len(distinct))
    first_rows = [rows.index(row) for row in distinct]
    assert_identical(segments.keys, tuple(column[first_rows] for column in columns))
    sums = cuops.segment_reduce(copy_to_device(np.arange(len(ids))), segments, "sum")
    assert sums.tolist() == [sum(group) for group in reference.group_by_ids(ids, len(distinct))]


@pytest.mark.parametrize("key_count", [3, 700, 20_000])
def test_sparse_host_keys_match_numpy(key_count):
    generator = np.random.default_rng(0)
    column = generator.normal(size=key_count)[generator.integers(0, key_count, 9000)]
    distinct, ids = np.unique(column, return_inverse=True)
    assert_describes(Segments.from_keys(column), ids, len(distinct))


@pytest.mark.parametrize("row_count", [0, 3])
def test_keys_without_a_segment(row_count, copy_to_device):
    segments = Segments.from_keys(copy_to_device(np.full(row_count, np.nan, "float32")))
    assert_describes(segments, np.full(row_count, -1), 0)
    assert segments.keys[0].shape == (0,)


@pytest.mark.parametrize(
    "column",
    [
        np.array(["2021-03", "NaT", "1999-01", "2021-03"], "datetime64[M]"),
        np.array([2j, np.nan, 1j, 2j]),
        np.array([2, np.nan, 1, 2], ">f8"),
        np.array([2, np.nan, 1, 2], np.longdouble),
        np.array(["b", np.nan, "a", "b"], object),
        np.array(["b", np.nan, "a", "b"], np.dtypes.StringDType(na_object=np.nan)),
    ],
    ids=lambda column: str(column.dtype),
)
def test_host_keys_of_any_sortable_dtype(column):
    segments = pickle.loads(pickle.dumps(Segments.from_keys(column, ["x"] * 4)))
    assert_describes(segments, np.array([1, -1, 0, 1]), 2)
    assert segments.keys[0].tolist() == column[[2, 0]].tolist()


def test_invalid_keys_are_named():
    with pytest.raises(TypeError, match="at least one"):
        Segments.from_keys()
    with pytest.raises(ValueError, match=r"keys\[1\] has 1 rows"):
        Segments.from_keys([1, 2], [1])
    with pytest.raises(ValueError, match=r"keys\[0\] must be 1-D"):
        Segments.from_keys([[1, 2]])
    with pytest.raises(AttributeError, match="from_keys"):
        _ = Segments.from_ids([0]).keys
    with static.program_guard(static.Program()), pytest.raises(TypeError, match="eagerly only"):
        Segments.from_keys(static.data("keys", [3]))


@pytest.mark.parametrize("wrap", [lambda array: array, cuops.as_tensor], ids=["array", "tensor"])
def test_descriptions_keep_their_type_and_cannot_change_the_segments(wrap, copy_to_device):
    source = wrap(copy_to_device(np.array([0, 2, 3])))
    by_offsets, by_keys = Segments.from_offsets(source), Segments.from_keys(source)
    for description in (by_offsets.offsets, by_offsets.lengths, by_keys.ids, by_keys.keys[0]):
        assert type(description) is type(source)
        if type(description) is np.ndarray:
            assert not description.flags.writeable
        else:
            description *= 99
    assert_describes(by_offsets, np.array([0, 0, 1]), 2)
    assert_describes(by_keys, np.array([0, 1, 2]), 3)
    assert by_keys.keys[0].tolist() == [0, 2, 3]


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("count", "mode", "max_launches", "sync_count"),
    [(900, "drop", 4, 0), (900, "raise", 4, 1), (None, "raise", 5, 1), (None, "drop", 5, 1)],
)
def test_cost_of_a_minibatch(count, mode, max_launches, sync_count, is_sorted, cupy, gpusim):
    ids = np.random.default_rng(0).integers(0, 900, 20_000)
    ids, x = cupy.asarray(np.sort(ids) if is_sorted else ids), cupy.ones((len(ids), 4), "float32")
    with gpusim.trace() as trace:
        cuops.segment_reduce(x, Segments.from_ids(ids, count, mode=mode), "sum")
    assert len(trace.kernels) <= max_launches
    assert trace.syncs == sync_count


@pytest.mark.parametrize("dtypes", [["float32", "int32"], ["narrow int64"] * 3], ids=str)
def test_keys_cost_one_sort_and_one_synchronization(dtypes, cupy, gpusim):
    generator = np.random.default_rng(0)
    columns = [cupy.asarray(make_key_column(dtype, generator)) for dtype in dtypes]
    with gpusim.trace() as trace:
        segments = Segments.from_keys(*columns)
        cuops.segment_max_with_index(columns[0], segments)
        _ = segments.offsets, segments.lengths, segments.ids, segments.keys
    assert sum("sort" in kernel["name"] for kernel in trace.kernels) == 1
    assert trace.syncs == 1


def test_partial_offsets_synchronize_only_for_the_first_sort(cupy, gpusim):
    x, offsets = cupy.ones(9, "float32"), cupy.array([1, 4, 7])
    with gpusim.trace() as trace:
        segments = Segments.from_offsets(offsets, mode="drop")
        cuops.segment_reduce(x, segments, "sum")
        cuops.segment_topk(x, 2, segments)
    assert trace.syncs == 0
    with gpusim.trace() as trace:
        cuops.segment_sort(x, segments)
        cuops.segment_sort(x, segments)
    assert trace.syncs == 1


def test_dropped_ids_are_captured(cupy):
    def compute_sums(x, ids):
        return cuops.segment_reduce(x, Segments.from_ids(ids, 2, mode="drop"), "sum")

    x, ids = cupy.array([1, 2, 4], "float32"), cupy.array([1, 5, 0])
    traced = cuops.jit.to_static(compute_sums, cuda_graph=True)
    assert traced(x, ids).tolist() == [4, 1]
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        compute_sums(x, ids)
        stream.begin_capture()
        segments = Segments.from_ids(ids, 2, mode="drop")
        sums = cuops.segment_reduce(x, segments, "sum")
        graph = stream.end_capture()
    for values, expected in [([0, 0, 1], [3, 4]), ([1, -1, 1], [0, 5])]:
        ids[...] = cupy.array(values)
        graph.launch()
        assert sums.tolist() == traced(x, ids).tolist() == expected
        assert segments.ids.tolist() == values


def test_another_stream_waits_for_the_ids(cupy, monkeypatch):
    awaited_events = []

    class PendingEvent(cupy.cuda.Event):
        done = False

    class RecordingStream(cupy.cuda.Stream):
        def wait_event(self, event):
            awaited_events.append(event)

    monkeypatch.setattr(cupy.cuda, "Event", PendingEvent)
    segments = Segments.from_ids(cupy.array([1, 0]), 2, mode="drop")
    with RecordingStream(non_blocking=True):
        cuops.segment_reduce(cupy.ones(2, "float32"), segments, "sum")
    assert [type(event) for event in awaited_events] == [PendingEvent]


def test_descriptions_of_torch_tensors():
    torch = pytest.importorskip("torch")
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        source = torch.tensor([2, -1, 0, 2], device=device)
        by_ids, by_keys = Segments.from_ids(source, 3, mode="drop"), Segments.from_keys(source)
        for description in (by_ids.offsets, by_ids.lengths, by_ids.ids, *by_keys.keys):
            assert description.device == source.device
            description.fill_(99)
        assert_describes(by_ids, np.array([2, -1, 0, 2]), 3)
        assert by_keys.keys[0].tolist() == [-1, 0, 2]
        assert cuops.segment_sort(source, by_ids).indices.tolist() == [2, 0, 3]


def test_descriptions_of_lazy_ids():
    da = pytest.importorskip("dask.array")
    source = da.from_array(np.array([2, -1, 0, 2]), 3)
    segments = Segments.from_ids(source, mode="drop")
    descriptions = da.compute(segments.lengths, segments.ids)
    assert [array.tolist() for array in descriptions] == [[1, 0, 2], [2, -1, 0, 2]]
    with pytest.raises(TypeError, match="eagerly only"):
        Segments.from_keys(source)
