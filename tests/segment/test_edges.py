"""`index` and `weights` of `segment_reduce`, on both devices."""

import tracemalloc

import numpy as np
import pytest

import cuops
from cuops import Segments
from cuops.testing import check_gradients
from tests.segment.exact import reduce_groups
from tests.segment.support import build_segments, make_grouping, make_skewed_grouping
from tests.support import BFLOAT16, assert_close, copy_to_host, make_sample

NODE_COUNT = 37
# reduce, skipna, dtype, the shape of a row, that of its weights, whether targets are unsorted
CASES = [
    ("sum", False, "float32", (2, 8), (2,), False),
    ("mean", True, "float64", (), (), True),
    ("amax", False, BFLOAT16, (6,), (), True),
    ("amin", True, "float32", (3,), None, False),
]


def make_problem(dtype, row_shape, weight_shape, indirect, skipna=False, edge_count=1500):
    """Values are small multiples of 1/2, so that products are exact and often tie."""
    rng = np.random.default_rng(0)
    grouping = make_skewed_grouping("one long", edge_count, indirect=indirect)
    index = rng.integers(-indirect, NODE_COUNT - 1, grouping.row_count)  # -1 is dropped
    x = (rng.integers(-6, 7, (NODE_COUNT, *row_shape)) / 2).astype(dtype)
    if skipna:
        x[rng.random(x.shape) < 0.3] = np.nan
    weights = None
    if weight_shape is not None:
        weights = (rng.integers(-3, 4, (len(index), *weight_shape)) / 2).astype(dtype)
    return grouping, index, x, weights


def compute_expected(grouping, index, x, weights, name, skipna, grad):
    """The result and both gradients, from materialized float64 rows."""
    gathered = np.concatenate([x, np.zeros_like(x[:1])]).astype("float64")[index]
    weights = np.ones(len(index)) if weights is None else weights.astype("float64")
    factors = weights.reshape(*weights.shape, *[1] * (x.ndim - weights.ndim))
    rows = gathered * factors
    result = reduce_groups(rows, grouping.groups, name, skipna=skipna)
    row_grads = np.zeros(rows.shape)
    for segment, group in enumerate(grouping.groups):
        is_used = rows[group] == (result[segment] if name in ("amin", "amax") else rows[group])
        counts = 1 if name == "sum" else np.maximum(is_used.sum(0), 1)
        row_grads[group] = is_used * grad[segment].astype("float64") / counts
    x_grad = np.zeros((len(x) + 1, *x.shape[1:]))
    np.add.at(x_grad, index, row_grads * factors)
    weights_grad = (row_grads * np.nan_to_num(gathered)).reshape(*weights.shape, -1).sum(-1)
    return [a.astype(x.dtype) for a in (result, x_grad[:-1], weights_grad)]


def check_case(copy_to_device, name, skipna, dtype, row_shape, weight_shape, indirect):
    grouping, index, x, weights = make_problem(dtype, row_shape, weight_shape, indirect, skipna)
    grad = make_sample((grouping.segment_count, *row_shape), dtype)
    leaf_tensors = [
        cuops.as_tensor(copy_to_device(a), stop_gradient=False)
        for a in (x, weights)
        if a is not None
    ]
    result = cuops.segment_reduce(
        leaf_tensors[0],
        build_segments(grouping),
        name,
        skipna=skipna,
        index=Segments.from_ids(index, NODE_COUNT, mode="drop") if indirect else index,
        weights=None if weights is None else leaf_tensors[1],
    )
    actual = [result, *cuops.grad(result, leaf_tensors, cuops.as_tensor(copy_to_device(grad)))]
    expected = compute_expected(grouping, index, x, weights, name, skipna, grad)
    assert_close(tuple(actual), tuple(expected[: len(actual)]), 10)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_equal_the_reference(copy_to_device, case):
    check_case(copy_to_device, *case)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("name", ["sum", "mean", "amin", "amax"])
def test_every_batch_form_of_the_numpy_path(thresholds, name, skipna):
    check_case(np.asarray, name, skipna, "float16", (8,), (), True)
    check_case(np.asarray, name, skipna, "float32", (2,), (2,), False)


@pytest.mark.parametrize(("name", "dtype"), [("mean", "int8"), ("amax", "bool")])
def test_exact_dtypes(copy_to_device, name, dtype):
    grouping, index, *_ = make_problem(dtype, (), None, False)
    x, weights = make_sample((NODE_COUNT, 4), dtype), make_sample(len(index), dtype, 1)
    actual = cuops.segment_reduce(
        copy_to_device(x), grouping.offsets, name, index=index, weights=copy_to_device(weights)
    )
    assert_close(actual, reduce_groups(x[index] * weights[:, None], grouping.groups, name))


def test_padding_does_not_turn_an_infinity_into_nan(thresholds):
    x = np.array([[np.inf] * 8, [1] * 8], "float32")
    index, weights = [0, 0, 1, 1, 0, 1] * 50, np.ones(300, "float32")
    segments = Segments.from_lengths([1, 3, 2] * 50)
    assert np.isposinf(cuops.segment_reduce(x, segments, "sum", index=index, weights=weights)).all()


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize("name", ["sum", "mean", "amax"])
def test_higher_gradients_match_finite_differences(name, has_index):
    grouping = make_grouping([3, 0, 5, 1], indirect=True)
    index = np.arange(grouping.row_count) % 5 if has_index else None
    shapes = [(2, 5 if has_index else grouping.row_count, 3), (2, grouping.row_count)]

    def reduce(x, weights):
        options = {"index": index, "weights": weights, "axis": 1, "empty": 0}
        return cuops.segment_reduce(x, build_segments(grouping), name, **options) ** 2

    inputs = [make_sample(shape, "float64", seed) for seed, shape in enumerate(shapes)]
    check_gradients(reduce, inputs, 3, directions=1)


def test_weights_are_promoted_and_broadcast():
    x, weights = np.array([[1, 2], [3, 4]], "int8"), np.array([[0.5], [2]], "float32")
    actual = cuops.segment_reduce(x, [0, 2], "sum", weights=weights)
    assert_close(actual, np.array([[6.5, 9]], "float32"))
    actual = cuops.segment_reduce(x, [0, 2], "sum", weights=weights[:, 0], axis=1)
    assert_close(actual, np.array([[4.5], [9.5]], "float32"))
    assert cuops.segment_reduce(x * 1j, [0, 1], "sum", index=[1]).tolist() == [[3j, 4j]]


@pytest.mark.parametrize(
    ("x_shape", "index", "offsets"),
    [((2, 8), [], [0, 0]), ((2, 0), [1], [0, 1]), ((0, 8), [-1], [0, 1])],
)
def test_empty_operands(copy_to_device, x_shape, index, offsets):
    x, weights = (
        cuops.as_tensor(copy_to_device(np.ones(shape, "float32")), stop_gradient=False)
        for shape in (x_shape, len(index))
    )
    sources = Segments.from_ids(index, x_shape[0], mode="drop")
    result = cuops.segment_reduce(x, offsets, "sum", index=sources, weights=weights)
    arrays = [copy_to_host(a) for a in (result, *cuops.grad(result, [x, weights]))]
    assert [a.shape for a in arrays] == [(1, x_shape[1]), x_shape, (len(index),)]
    assert not any(a.any() for a in arrays)


def make_layer_pass(copy_to_device, name, edge_count):
    """A function that runs a forward and a backward pass, and the bytes of the gathered rows."""
    rng = np.random.default_rng(0)
    x, weights = (
        cuops.as_tensor(copy_to_device(make_sample(shape)), stop_gradient=False)
        for shape in [(50, 2, 128), (edge_count, 2)]
    )
    sources = Segments.from_ids(copy_to_device(rng.zipf(2, edge_count) % 50), 50)
    targets = Segments.from_lengths([edge_count // 2] + [edge_count // 40] * 20)
    return (
        lambda: cuops.segment_reduce(x, targets, name, index=sources, weights=weights).backward(),
        edge_count * 2 * 128 * 4,
    )


@pytest.mark.parametrize("name", ["sum", "amax"])
def test_the_numpy_path_does_not_materialize_the_rows(name, monkeypatch):
    monkeypatch.setenv("CUOPS_NUM_THREADS", "1")
    run, row_bytes = make_layer_pass(np.asarray, name, 100_000)
    tracemalloc.start()
    try:
        run()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < row_bytes / 5


@pytest.mark.parametrize("name", ["sum", "amax"])
def test_the_kernels_do_not_materialize_the_rows(cupy, gpusim, name):
    run, row_bytes = make_layer_pass(cupy.asarray, name, 4000)
    run()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), gpusim.trace() as trace:
        run()
    assert pool.total_bytes() < row_bytes / 4  # mostly carries, two rows per partition
    assert not trace.syncs
    assert not trace.total("spilled_bytes")
    assert not trace.total("atomics")  # so the sources are not sorted again either


@pytest.mark.parametrize(
    ("name", "options", "kind", "message"),
    [
        ("var", {"index": [0, 1, 1]}, ValueError, 'index and weights apply .* not to "var"'),
        ("sum", {"index": [0, 3, 1]}, IndexError, r"index must hold rows of x.*\[1\] is 3"),
        ("sum", {"index": [0, 1]}, ValueError, "index has 2 elements, but the segments have 3"),
        ("sum", {"index": [[0, 1, 1]]}, ValueError, "index must be 1-D"),
        ("sum", {"index": [0.0, 1, 1]}, TypeError, "index must hold integers"),
        ("sum", {"index": Segments.from_ids([1, 0, 1])}, ValueError, "2 segments, but x has 3"),
        ("sum", {"weights": np.ones(2)}, ValueError, r"weights of shape \(2,\)"),
        ("sum", {"weights": np.ones((3, 4))}, ValueError, r"whose shape is \(3, 2\)"),
    ],
)
def test_invalid_arguments_are_named(name, options, kind, message):
    with pytest.raises(kind, match=message):
        cuops.segment_reduce(np.ones((3, 2)), Segments.from_lengths([3]), name, **options)
