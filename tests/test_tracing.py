"""Static programs, `to_static`, and CUDA graphs."""

import weakref

import numpy as np
import pytest

import cuops
from cuops import Segments, static
from cuops.jit import to_static
from cuops.ops.segment.descriptor import get_segment_layout
from cuops.static import Executor, InputSpec, Program, program_guard
from tests import reference
from tests.support import assert_close, assert_identical, make_sample

X = np.array([[3, 1, 4], [1, 5, 9]], "float32")


@pytest.fixture
def program():
    with program_guard(main := Program(), Program()):
        yield main


def test_a_program_lists_its_ops(program):
    x = static.data("x", [None, 4, -1])
    cuops.topk(x.reshape(x.shape[0], -1), 2)
    assert str(program).splitlines() == [
        "x: float32[x.0, 4, x.2] = input",
        "%0: float32[x.0, (x.2 * 4)] = reshape(x, (x.0, -1))",
        "%1: float32[x.0, 2], %1.1: int64[x.0, 2] = topk(%0, 2, 1, True)",
    ]


def test_executor_feed_and_fetch(program, device):
    x, other = static.data("x", [None, 3]), static.data("other", [2], "int64")
    mean, constant = x.sum(0) / x.shape[0], cuops.ones([2]) + 1
    run = Executor().run
    assert run() == []
    for rows in (X, X[:1]):
        results = run(feed={"x": rows, "unknown": 1}, fetch_list=[mean, constant])
        assert_close(tuple(results), (rows.mean(0), np.full(2, 2, "float32")))
    assert run(feed={"other": [1, 2]}, fetch_list=[other * 2])[0].tolist() == [2, 4]
    assert run(feed={"x": X}, fetch_list=[cuops.arange(x.shape[0])])[0].tolist() == [0, 1]
    for feed, message in [
        ({}, "not in feed"),
        ({"x": X.T}, "shape"),
        ({"x": X.astype("f8")}, "float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(feed=feed, fetch_list=[mean])


def test_checks_on_unknown_extents_are_deferred_to_run_time(program):
    x, offsets = static.data("x", [None]), static.data("offsets", [None], "int64")
    top_values = cuops.topk(x, 3).values
    from_array = cuops.segment_reduce(x, offsets, "sum")
    from_offsets = cuops.segment_reduce(x, Segments.from_offsets(offsets), "sum")
    from_lengths = cuops.segment_reduce(x, Segments.from_lengths([1, 2]), "sum")
    run = Executor().run
    sums = run(
        feed={"x": X[0], "offsets": [0, 1, 3]}, fetch_list=[from_array, from_offsets, from_lengths]
    )
    assert [total.tolist() for total in sums] == [[3, 5]] * 3
    for output in (top_values, from_array, from_offsets, from_lengths):
        with pytest.raises(ValueError, match=r"k is 3|offsets\[2\] is 3|2 rows"):
            run(feed={"x": X[0, :2], "offsets": [0, 1, 3]}, fetch_list=[output])


def test_symbols_have_no_values(program):
    x = static.data("x", [None])
    for read in (
        bool,
        float,
        len,
        np.asarray,
        list,
        lambda x: x[x > 0],
        lambda x: x.shape[0] > 1,
        lambda x: x.shape == (1,),
    ):
        with pytest.raises(TypeError, match=r"symbolic|unknown while tracing"):
            read(x)
    with pytest.raises(ValueError, match="already has"):
        static.data("x", [1])
    with program_guard(Program()), pytest.raises(ValueError, match="different programs"):
        x + static.data("x", [1])


def test_static_gradients_and_out(program, device):
    x, out = static.data("x", [None], "float64"), cuops.to_tensor(0)
    x.stop_gradient = False
    cuops.amax(x**4, out=out)
    for _ in range(3):
        (out,) = cuops.grad(out, x, create_graph=True)
    assert Executor().run(feed={"x": np.array([1.0, 2])}, fetch_list=[out])[0].tolist() == [0, 48]


def make_counted_static(function, *args, **options):
    calls = []

    def wrapper(*inputs, **keywords):
        calls.append(1)
        return function(*inputs, **keywords)

    return to_static(wrapper, *args, **options), calls


def test_one_trace_per_signature(copy_to_device):
    traced_topk, traces = make_counted_static(
        lambda x, k, *, scale=1: {"top": cuops.topk(x * scale, k), "k": k}
    )
    for x, k, scale in [(X, 1, 1), (X + 1, 1, 1), (X, 2, 1), (X, 2, -1), (X.T, 2, -1)]:
        result = traced_topk(copy_to_device(x), k, scale=scale)
        assert_identical(result["top"], reference.topk(x * scale, k))
        assert (result["k"], type(result["top"].values)) == (k, type(copy_to_device(x)))
    assert len(traces) == 4


def test_one_input_spec_trace_accepts_every_size(copy_to_device):
    traced_sum, traces = make_counted_static(cuops.sum, [InputSpec([None, 3])])
    assert [float(traced_sum(copy_to_device(x))) for x in (X, X[:1], X[:0])] == [23, 8, 0]
    assert len(traces) == 1
    with pytest.raises(ValueError, match=r"must be float32 of shape \(None, 3\)"):
        traced_sum(copy_to_device(X.T))


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_training_step_reads_updated_parameters(cuda_graph, device):
    weights = cuops.to_tensor(make_sample((3, 2)), stop_gradient=False)
    segments = Segments.from_ids([1, 0])

    def step(x):
        loss = cuops.segment_reduce(x @ (weights * 2), segments, "amax").mean() ** 2
        return loss, cuops.grad(loss, weights)[0]

    (traced, traces), x = make_counted_static(step, cuda_graph=cuda_graph), cuops.to_tensor(X)
    for _ in range(4):
        results = traced(x)
        assert_close(results, tuple(tensor.numpy() for tensor in step(x)))
        with cuops.no_grad():
            weights -= 0.01 * results[1]
    assert len(traces) == 1


def test_no_grad_detach_and_stop_gradient_apply_in_a_trace():
    outer = cuops.as_tensor(np.array([2.0]), stop_gradient=False)

    def function(x):
        with cuops.no_grad():
            constant_square = x * x
        stopped = x + 1
        stopped.stop_gradient = True
        return x * constant_square * x.detach() * stopped * outer

    x = cuops.as_tensor(np.array([3.0]), stop_gradient=False)
    assert [g.item() for g in cuops.grad(to_static(function)(x), [x, outer])] == [216, 324]
    with cuops.no_grad():
        assert to_static(function)(x).stop_gradient


def test_state_in_a_traced_function():
    outer = cuops.as_tensor(np.zeros(()))

    def accumulate(x):
        total = cuops.zeros([], "float64", device="cpu")
        for item in x:
            total += item
        return total

    def update(x):
        nonlocal outer
        outer += x

    assert [float(to_static(accumulate)(np.arange(n, dtype=float))) for n in (3, 4)] == [3, 6]
    with pytest.raises(RuntimeError, match="update outside"):
        to_static(update)(np.ones(()))
    assert outer.item() == 0
    add_noise = to_static(lambda x: x + cuops.randn([3], device="cpu"))
    assert add_noise(X).tolist() != add_noise(X).tolist()
    constant = to_static(lambda x: cuops.zeros([1], device="cpu"))
    constant(X).data[...] = 1
    assert constant(X).tolist() == [0]


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_external_state_is_read_on_every_call(cuda_graph, copy_to_device):
    class Model:
        scale, rate, index = cuops.ones([]), cuops.ones([]), np.array([0])

        @to_static(cuda_graph=cuda_graph)
        def __call__(self, x):
            return cuops.take_along_axis(x, self.index, 0) * self.scale * float(self.rate)

    model, x = Model(), copy_to_device(X[0])
    assert model(x).item() == 3
    Model.scale = Model.scale + 1
    assert model(x).item() == 6
    model.rate *= 5
    assert model(x).item() == 30
    model.index[0] = 2
    assert model(x).item() == 40


def test_traced_grad_with_aliased_and_non_leaf_arguments():
    w = cuops.as_tensor(np.array(3.0), stop_gradient=False)
    tied = to_static(lambda a, b: cuops.grad(a * b * w, w)[0])
    assert [tied(*pair).item() for pair in [(w, w), (w * 2, w.detach()), (w.detach(),) * 2]] == [
        27,
        36,
        9,
    ]

    def compute_value_and_grad(x):
        y = x * x
        return y, cuops.grad(y, x)[0]

    with pytest.raises(RuntimeError, match="retain_graph"):
        (to_static(compute_value_and_grad)(w)[0] + w).backward()


def test_random_numbers_and_host_indices_in_a_graph(device):
    def add_noise(x, index):
        return cuops.take_along_axis(x, index + np.array([1]), 0) + cuops.randn([1])

    results = []
    for function in (add_noise, to_static(add_noise, cuda_graph=True)):
        cuops.seed(0)
        results.append([function(cuops.to_tensor(X[0]), np.array([k])).item() for k in (0, 1, 0)])
    assert results[0] == results[1]


@pytest.mark.parametrize("segments", [Segments.from_lengths([1, 2]), Segments.from_ids([1, 0, 1])])
def test_expand_checks_an_unknown_number_of_rows(segments, copy_to_device):
    expand = to_static(lambda values: cuops.segment_expand(values, segments), [InputSpec([None])])
    with pytest.raises(ValueError, match="1 rows, but the segments need 2"):
        expand(copy_to_device(X[0, :1]))


def test_an_unhashable_argument_is_read_on_every_call():
    count, items = to_static(lambda x, items: x * len(items)), {1}
    assert count(np.ones(()), items) == 1
    items.add(2)
    assert count(np.ones(()), items) == 2


def run_pipeline(x):
    for _ in range(5):
        x = cuops.sort(x, descending=True) * 0.5
    return x


def test_ten_ops_replay_as_one_launch(cupy, gpusim):
    traced, x = to_static(run_pipeline, cuda_graph=True), cupy.asarray(X)
    traced(x)
    with gpusim.trace() as trace:
        result = traced(x)
    assert len(trace.of_kind("graph")) == 1
    assert [kernel["replayed"] for kernel in trace.kernels] == [1] * 10
    assert trace.syncs == 0
    assert_identical(result, np.sort(X)[:, ::-1] / 32)


def test_a_replay_does_not_overwrite_other_arrays(cupy):
    traced = to_static(run_pipeline, cuda_graph=True)
    results = [traced(cupy.asarray(X * k)) for k in range(3)]
    unrelated_arrays = [cupy.full(X.shape, 7, "float32") for _ in range(30)]
    results.append(traced(cupy.asarray(X * 3)))
    assert_identical(tuple(results), tuple(np.sort(X)[:, ::-1] * k / 32 for k in range(4)))
    assert all(array.tolist() == [[7] * 3] * 2 for array in unrelated_arrays)


def test_a_replay_checks_indices(cupy):
    take, x = to_static(cuops.take_along_axis, cuda_graph=True), cupy.asarray(X.T).T
    for convert_index in (cupy.asarray, np.asarray):
        for valid_index in (0, 1, 2):
            index = convert_index([[valid_index]])
            assert take(x, index, 1).tolist() == X[:, [valid_index]].tolist()
            with pytest.raises(IndexError, match="index 7"):
                take(x, index * 0 + 7, 1)


def test_graph_cache_size_and_eviction_rate_are_bounded(cupy, gpusim, disable_gc):
    from cuops.graph.graph_cache import MAX_GRAPHS_PER_FUNCTION, MISSES_PER_EVICTION

    traced, x = to_static(lambda x: x + x, cuda_graph=True), cupy.zeros(1000, "float32")
    free_bytes = []
    with gpusim.trace() as trace:
        for n in range(MAX_GRAPHS_PER_FUNCTION + 2 * MISSES_PER_EVICTION):
            traced(x[n:])
            free_bytes.append(cupy.cuda.runtime.memGetInfo()[0])
    assert free_bytes[0] > free_bytes[MAX_GRAPHS_PER_FUNCTION] == free_bytes[-1]
    assert len(trace.of_kind("graph")) == MAX_GRAPHS_PER_FUNCTION + 2


@pytest.mark.parametrize("spec", [None, [InputSpec([None, 3])]])
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_deleted_function_frees_its_constants_without_gc(
    cuda_graph, spec, copy_to_device, disable_gc
):
    def make_scale_function(weights):
        return to_static(lambda x: (x * weights).reshape([-1]), spec, cuda_graph=cuda_graph)

    weights = copy_to_device(X[0].copy())
    traced, weights_ref = make_scale_function(weights), weakref.ref(weights)
    assert_identical(traced(copy_to_device(X)), (X * X[0]).ravel())
    del traced, weights
    assert weights_ref() is None


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_segments_of_earlier_batches_are_released(cuda_graph, copy_to_device, disable_gc):
    traced = to_static(
        lambda x, groups: cuops.segment_reduce(x, groups, "sum"), cuda_graph=cuda_graph
    )
    x, offsets = copy_to_device(X[0]), []
    for boundary in range(4):
        groups = Segments.from_offsets(copy_to_device(np.array([0, boundary, 3])))
        for _ in range(2):
            assert traced(x, groups).tolist() == [X[0, :boundary].sum(), X[0, boundary:].sum()]
        offsets.append(weakref.ref(get_segment_layout(groups, x)[0]))
    assert [array() is None for array in offsets] == [True, True, True, False]


def test_ops_run_inside_an_external_stream_capture(cupy):
    ids = np.random.default_rng(0).integers(0, 50, 6000)
    index, segments = cupy.asarray(ids), Segments.from_ids(ids, 50)

    def run_all_ops(array):
        x = cuops.as_tensor(array, stop_gradient=False)
        results = [
            *(op(x) for op in (cuops.mean, cuops.amax, cuops.sort)),
            cuops.max_with_index(x).values,
            cuops.topk(x, 5).values,
            cuops.take_along_axis(x, index, 0, mode="drop"),
            cuops.segment_softmax(x, segments),
            cuops.segment_sort(x, segments).values,
            cuops.segment_topk(x, 2, segments).values,
        ]
        for reduction in ("sum", "prod", "mean", "amax"):
            results.append(cuops.segment_reduce(x, segments, reduction))
            options = {"mode": "drop", "deterministic": reduction == "mean"}
            results.append(cuops.scatter_reduce(x[:50], 0, index, x, reduction, **options))
        return (*results, *cuops.grad([y * y for y in results], x))

    x, pool = cupy.asarray(make_sample(6000, seed=1)), cupy.cuda.MemoryPool()
    run_all_ops(x)
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            with pytest.raises(RuntimeError, match='mode="drop"'):
                cuops.take_along_axis(x, index, 0)
            results = run_all_ops(x)
            graph = stream.end_capture()
        for seed in (2, 3):
            x.set(make_sample(6000, seed=seed))
            graph.launch()
        assert_close(results, tuple(y.numpy() for y in run_all_ops(x)), scale=100)
