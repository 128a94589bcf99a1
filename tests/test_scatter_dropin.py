"""`cuops.torch_scatter` against plain Python loops."""

import inspect
import math
import subprocess
import sys

import numpy as np
import pytest

import cuops
from cuops import torch_scatter
from cuops.torch_scatter import capture
from cuops.torch_scatter.utils import broadcast

GROUP_COUNT = 4
# The shape of `src`, the shape of `index`, and `dim`.
LAYOUTS = [
    ((7,), (7,), -1),
    ((7, 3), (7,), 0),
    ((2, 7, 3), (7,), -2),
    ((2, 7, 3), (2, 7), 1),
    ((7, 2, 3), (7, 1, 3), 0),
    ((2, 3, 7), (2, 3), 2),
    ((0, 3), (0,), 0),
    ((0, 7), (0, 7), 1),
]


@pytest.fixture
def torch(device):
    module = pytest.importorskip("torch")
    if device == "cuda" and not module.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    return module


@pytest.fixture
def make_tensor(torch, device):
    return lambda array, **options: torch.tensor(np.asarray(array), device=device, **options)


@pytest.fixture(params=["array", "torch"])
def convert(request, device, copy_to_device):
    """Copies an array to the test's device, as a NumPy or CuPy array or as a PyTorch tensor."""
    if request.param == "torch":
        return request.getfixturevalue("make_tensor")
    return lambda array: copy_to_device(np.array(array))


def assert_close(actual, expected, tolerance=1e-13):
    if isinstance(expected, tuple):
        assert type(actual) is tuple
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    if hasattr(actual, "detach"):
        assert actual.is_contiguous()
        actual = actual.detach().cpu().numpy()
    actual = actual.get() if hasattr(actual, "get") else actual
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


def make_inputs(shape, index_shape, dtype="float64"):
    """Values with ties. Group 1 is empty."""
    generator = np.random.default_rng(0)
    return generator.integers(-5, 6, shape).astype(dtype), generator.choice([0, 2, 3], index_shape)


def list_groups(src, index, dim):
    """For each position of the result, the positions of its items in `src`."""
    dim %= src.ndim
    shape = (*src.shape[:dim], GROUP_COUNT, *src.shape[dim + 1 :])
    groups = {target: [] for target in np.ndindex(shape)}
    for position in np.ndindex(src.shape):
        if index.ndim == 1:
            group = index[position[dim]]
        else:
            group = index[tuple(k % n for k, n in zip(position, index.shape, strict=False))]
        if group >= 0:
            groups[(*position[:dim], group, *position[dim + 1 :])].append(position)
    return shape, groups


def reduce_in_loop(src, index, dim, reduce, out=None, rounding=math.floor):
    shape, groups = list_groups(src, index, dim)
    result = np.full(shape, int(reduce == "mul"), src.dtype) if out is None else out.copy()
    indices = np.full(shape, src.shape[dim])
    for target, positions in groups.items():
        items = [src[position].item() for position in positions]
        if reduce in ("min", "max"):
            sign = 1 if reduce == "max" else -1
            best = -math.inf if out is None else sign * out[target]
            for position, item in zip(positions, items, strict=True):
                if sign * item > best:
                    best, result[target], indices[target] = sign * item, item, position[dim]
        elif reduce == "mul":
            result[target] *= math.prod(items)
        elif reduce == "mean":
            mean = (result[target] + sum(items)) / max(len(items), 1)
            result[target] = mean if src.dtype.kind == "f" else rounding(mean)
        else:
            result[target] += sum(items)
    return (result, indices) if reduce in ("min", "max") else result


def get_values(result):
    return result[0] if isinstance(result, tuple) else result


def make_output(src, dim):
    shape = list(src.shape)
    shape[dim] = GROUP_COUNT
    return np.random.default_rng(1).integers(-3, 4, shape).astype(src.dtype)


def expand_indptr(indptr, item_count):
    """The group of each item, or -1."""
    index = np.full((*indptr.shape[:-1], item_count), -1)
    for *batch, group in np.ndindex(*indptr.shape[:-1], indptr.shape[-1] - 1):
        index[(*batch, slice(*indptr[tuple(batch)][group : group + 2]))] = group
    return index


@pytest.mark.parametrize("shape, index_shape, dim", LAYOUTS)
def test_scatter_broadcasts_index(convert, shape, index_shape, dim):
    src, index = make_inputs(shape, index_shape)
    for reduce in ("add", "mean", "max"):
        function = getattr(torch_scatter, f"scatter_{reduce}")
        actual = function(convert(src), convert(index), dim, dim_size=GROUP_COUNT)
        assert_close(actual, reduce_in_loop(src, index, dim, reduce))


@pytest.mark.parametrize("dtype", ["float64", "int32"])
@pytest.mark.parametrize("reduce", ["sum", "add", "mul", "mean", "min", "max"])
def test_scatter_and_coo_reduce_into_out(convert, reduce, dtype):
    src, index = make_inputs((7, 3), (7,), dtype)
    index.sort()
    families = [("scatter", f"scatter_{reduce}", {"dim": 0}, math.floor)]
    if reduce != "mul":
        families.append(("segment_coo", f"segment_{reduce}_coo", {}, math.trunc))
    for generic_name, name, options, rounding in families:
        operands = convert(src), convert(index)
        expected = reduce_in_loop(src, index, 0, reduce, rounding=rounding)
        actual = getattr(torch_scatter, generic_name)(*operands, reduce=reduce, **options)
        assert_close(actual, get_values(expected))
        initial = make_output(src, 0)
        out = convert(initial)
        actual = getattr(torch_scatter, name)(*operands, out=out, dim_size=99, **options)
        assert get_values(actual) is out
        assert_close(actual, reduce_in_loop(src, index, 0, reduce, initial, rounding))


CSR_LAYOUTS = [
    ((7, 3), [0, 2, 2, 6, 7]),
    ((7, 3), [1, 2, 2, 4, 6]),
    ((2, 7), [[0, 2, 2, 6, 7]]),
    ((2, 7, 3), [[2, 3, 3, 4, 5], [1, 1, 4, 6, 7]]),
]


@pytest.mark.parametrize("shape, indptr", [*CSR_LAYOUTS, ((0, 3), [0] * 5)])
def test_csr_overwrites_out(convert, shape, indptr):
    indptr = np.array(indptr)
    dim = indptr.ndim - 1
    src, index = make_inputs(shape, (), "int32")[0], expand_indptr(indptr, shape[dim])
    for reduce in ("sum", "add", "mean", "min", "max"):
        expected = reduce_in_loop(src, index, dim, reduce, rounding=math.trunc)
        actual = torch_scatter.segment_csr(convert(src), convert(indptr), reduce=reduce)
        assert_close(actual, get_values(expected))
        out = convert(make_output(src, dim))
        actual = getattr(torch_scatter, f"segment_{reduce}_csr")(convert(src), convert(indptr), out)
        assert get_values(actual) is out
        assert_close(actual, expected)


@pytest.mark.parametrize("shape, indptr", CSR_LAYOUTS)
def test_gathers(convert, shape, indptr):
    indptr, initial = np.array(indptr), make_inputs(shape, ())[0]
    dim = indptr.ndim - 1
    src = make_output(initial, dim)

    def gather_in_loop(index, default):
        result = default.copy()
        for target, positions in list_groups(result, index, dim)[1].items():
            for position in positions:
                result[position] = src[target]
        return result

    index, out = expand_indptr(indptr, 7), convert(initial)
    assert torch_scatter.gather_csr(convert(src), convert(indptr), out) is out
    assert_close(out, gather_in_loop(index, initial))
    expected = gather_in_loop(index, np.zeros(shape)).take(range(indptr.flat[-1]), dim)
    assert_close(torch_scatter.gather_csr(convert(src), convert(indptr)), expected)
    index = index.clip(0)
    expected = gather_in_loop(index, initial)
    assert_close(torch_scatter.gather_coo(convert(src), convert(index)), expected)
    assert torch_scatter.gather_coo(convert(src), convert(index), out) is out
    assert_close(out, expected)


@pytest.mark.parametrize("shape, index_shape, dim", [LAYOUTS[1], LAYOUTS[3], LAYOUTS[6]])
@pytest.mark.parametrize("has_options", [False, True])
def test_composite_functions(convert, shape, index_shape, dim, has_options):
    src, index = make_inputs(shape, index_shape)
    result_shape, groups = list_groups(src, index, dim)
    initial, eps = abs(make_output(src, dim)), 0.25 if has_options else 1e-12
    squares, std, logsumexp = np.zeros((3, *result_shape))
    softmax, log_softmax = np.zeros((2, *shape))
    for target, positions in groups.items():
        items = [src[position] for position in positions]
        squares[target] = sum((item - sum(items) / len(items)) ** 2 for item in items)
        squares[target] += initial[target] if has_options else 0
        std[target] = math.sqrt(squares[target] / (max(len(items) - (not has_options), 1) + 1e-6))
        if items:
            total, bias = sum(map(math.exp, items)), eps * math.exp(max(items))
            logsumexp[target] = math.log(total + bias + has_options * math.exp(initial[target]))
            for position in positions:
                softmax[position] = math.exp(src[position]) / total
                log_softmax[position] = src[position] - math.log(total + bias)

    operands, size = (convert(src), convert(index), dim), {"dim_size": GROUP_COUNT}
    assert_close(torch_scatter.scatter_softmax(*operands), softmax)
    if not has_options:
        assert_close(torch_scatter.scatter_std(*operands, **size), std)
        assert_close(torch_scatter.scatter_logsumexp(*operands, **size), logsumexp)
        assert_close(torch_scatter.scatter_log_softmax(*operands), log_softmax)
        return
    out = convert(initial)
    assert_close((torch_scatter.scatter_std(*operands, out, unbiased=False), out), (std, squares))
    out = convert(initial)
    assert torch_scatter.scatter_logsumexp(*operands, out, eps=eps) is out
    assert_close(out, logsumexp)
    assert_close(torch_scatter.scatter_log_softmax(*operands, eps), log_softmax)


def test_non_finite_values(convert):
    inf, nan = math.inf, math.nan
    src, index = convert([nan, 2.0, nan, -inf, -inf, inf]), convert([0, 0, 1, 2, 2, 3])
    maxima = np.array([2, 0, 0, inf]), np.array([1, 6, 6, 5])
    assert_close(torch_scatter.scatter_max(src, index), maxima)
    maxima = np.array([2, 0, -inf, inf]), np.array([1, 6, 3, 5])
    assert_close(torch_scatter.segment_max_csr(src, convert([0, 2, 3, 5, 6])), maxima)
    expected = np.array([2 + 1e-12, 0, 0, sys.float_info.max])
    assert_close(torch_scatter.scatter_logsumexp(src, index), expected)
    expected = np.array([nan, nan, nan, -inf, -inf, nan])
    assert_close(torch_scatter.scatter_log_softmax(src, index), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "uint8", "int64"])
def test_results_keep_the_dtype(dtype):
    torch = pytest.importorskip("torch")
    src, index = torch.full((3000,), 100, dtype=getattr(torch, dtype)), torch.zeros(3000).int()
    results = [torch_scatter.scatter(src, index, reduce=name) for name in ("mean", "min", "max")]
    results.append(torch_scatter.scatter_mean(src, index, out=src.new_zeros(1)))
    assert [(x.dtype, x.tolist()) for x in results] == [(src.dtype, [100])] * 4
    float_dtype = src.dtype if src.is_floating_point() else torch.float32
    assert torch_scatter.scatter_std(src, index).dtype == float_dtype
    if src.is_floating_point():
        assert torch_scatter.scatter_logsumexp(src, index).dtype == src.dtype
        assert torch_scatter.scatter_log_softmax(src, index).dtype == src.dtype


def test_expanded_and_empty_descriptions(convert):
    src, index = make_inputs((7, 3), (7,))
    expanded = broadcast(convert(index), src, -2)
    assert expanded.shape == (7, 3)
    actual = torch_scatter.scatter_max(convert(src), expanded, 0)
    assert_close(actual, reduce_in_loop(src, index, 0, "max"))
    empty = convert(index[:0])
    assert_close(torch_scatter.scatter(convert(src[:0]), empty, 0), src[:0])
    assert_close(torch_scatter.segment_csr(convert(src[:0]), empty), src[:0])
    assert_close(torch_scatter.gather_csr(convert(src[:0]), empty), src[:0])


def test_invalid_arguments_raise_and_leave_out_unchanged(convert):
    src, out = convert(np.ones((2, 3))), convert(np.zeros((2, 2)))
    for index in ([0, 2, 1], [0, -1, 1], [[0, 2, 1], [0, 0, 0]]):
        with pytest.raises(cuops.IndexOutOfRange, match=r"is (2|-1),"):
            torch_scatter.scatter(src, convert(index), out=out)
    with pytest.raises(cuops.IndexOutOfRange, match="is 2,"):
        torch_scatter.gather_coo(src, convert([2]))
    for indptr in ([[0, 2, 1]], [[-1, 2, 3]], [[0, 2, 4]], [[0, 2, 4], [2, 2, 3]]):
        with pytest.raises(ValueError, match=r"indptr must never decrease and must be in 0\.\.3"):
            torch_scatter.segment_csr(src, convert(indptr), out)
    assert_close(out, np.zeros((2, 2)))
    index = convert([0, 1, 1])
    for message, call in {
        "reduce is 'mul'": lambda: torch_scatter.segment_coo(src, index, reduce="mul"),
        "reduce is 'std'": lambda: torch_scatter.scatter(src, index, reduce="std"),
        "does not broadcast": lambda: torch_scatter.scatter(src, index, 0),
        "dim_size is -1": lambda: torch_scatter.scatter(src, index, dim_size=-1),
        "out is float64 of shape": lambda: torch_scatter.scatter(src, index, out=out[:1]),
        "out has 1 dimensions": lambda: torch_scatter.scatter(src, index, out=out[0]),
        "floating-point": lambda: torch_scatter.scatter_softmax(index, index),
        "describes 1 groups": lambda: torch_scatter.gather_csr(src, convert([0, 3])),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="index"):
        torch_scatter.scatter(src, src)


def call_every_function(src, index, indptr):
    """The float results of each function, for `src` of shape `(2, 7, 3)`."""
    results = []
    for name in torch_scatter.__all__:
        function = getattr(torch_scatter, name)
        if name == "gather_csr":
            result = function(src[:, :GROUP_COUNT], indptr, src * 2)
        elif name == "gather_coo":
            result = function(src, index)
        elif name.endswith("csr"):
            result = function(src, indptr)
        elif name.endswith("coo"):
            result = function(src, index, src[:, :GROUP_COUNT] * 2)
        elif name in ("scatter_mul", "scatter_logsumexp"):
            result = function(src, index, 1, src[:, :GROUP_COUNT] * 2)
        else:
            result = function(src, index, 1, dim_size=GROUP_COUNT)
        results.append(get_values(result))
    return tuple(results)


def make_operands(make_tensor, seed=0, batch_count=2):
    generator = np.random.default_rng(seed)
    src = make_tensor(generator.normal(size=(2, 7, 3)), requires_grad=True)
    index = make_tensor(generator.integers(0, GROUP_COUNT, (batch_count, 7)))
    return src, index, make_tensor(np.sort(generator.integers(0, 8, (batch_count, 5))))


def run_step(torch, function, src, *descriptions):
    results = function(src, *descriptions)
    return (*results, *torch.autograd.grad(sum(x.sin().sum() for x in results), src))


def convert_to_arrays(tensors):
    return tuple(x.detach().cpu().numpy() for x in tensors)


def test_gradients_match_finite_differences(torch, make_tensor):
    src, *descriptions = make_operands(make_tensor)
    direction = make_operands(make_tensor, seed=1)[0].detach()
    with torch.no_grad():
        after, before = (
            call_every_function(src + step * direction, *descriptions) for step in (1e-6, -1e-6)
        )
    for k, result in enumerate(call_every_function(src, *descriptions)):
        (grad,) = torch.autograd.grad(result.sin().sum(), src)
        expected = (after[k].sin() - before[k].sin()).sum().item() / 2e-6
        actual = (grad * direction).sum().item()
        assert actual == pytest.approx(expected, abs=1e-6), torch_scatter.__all__[k]


def test_the_first_extremum_gets_the_gradient(make_tensor):
    src = make_tensor([3.0, 3.0, 1.0], requires_grad=True)
    torch_scatter.scatter(src, make_tensor([1, 1, 0]), reduce="max").sum().backward()
    assert src.grad.tolist() == [1, 0, 1]


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_results_can_be_modified_in_place(make_tensor, reduce):
    src = make_tensor([3.0, -1.0], requires_grad=True)
    torch_scatter.scatter(src, make_tensor([1, 0]), reduce=reduce).relu_().sum().backward()
    assert src.grad.tolist() == [1, 0]


def run_layer(src, index, indptr):
    out = src[:, :GROUP_COUNT].clone()
    torch_scatter.scatter_mean(src, index, 1, out)
    return (
        out,
        torch_scatter.scatter_max(src, index[0], 1, dim_size=src.shape[1])[0],
        torch_scatter.scatter_logsumexp(src, index[0], 1, out.clone()),
        torch_scatter.segment_csr(src, indptr),
    )


def test_compiled_values_gradients_and_errors(torch, make_tensor):
    torch.compiler.reset()
    compiled = torch.compile(run_layer, fullgraph=True, backend="aot_eager")
    src, index, indptr = make_operands(make_tensor)
    expected = convert_to_arrays(run_step(torch, run_layer, src, index, indptr))
    assert_close(convert_to_arrays(run_step(torch, compiled, src, index, indptr)), expected)
    with pytest.raises(cuops.IndexOutOfRange):
        compiled(src, index + GROUP_COUNT, indptr)
    with pytest.raises(ValueError, match="decrease"):
        compiled(src, index, indptr + 8)


def test_new_sizes_do_not_recompile(torch, make_tensor):
    def aggregate_edges(src, index, indptr):
        maxima, _ = torch_scatter.scatter_max(src, index, 0, dim_size=indptr.shape[0] - 1)
        totals = torch_scatter.segment_csr(src, indptr)
        return (torch_scatter.gather_csr(maxima + totals, indptr, src.clone()),)

    torch.compiler.reset()
    compiled = torch.compile(aggregate_edges, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, item_count, group_count in [("default", 9, 4), ("fail_on_recompile", 17, 6)]:
        src, index = make_inputs((item_count, 3), (item_count,))
        descriptions = make_tensor(index), make_tensor(range(1, group_count + 2))
        operands = make_tensor(src, requires_grad=True), *descriptions
        with torch.compiler.set_stance(stance):
            actual = convert_to_arrays(run_step(torch, compiled, *operands))
        assert_close(actual, convert_to_arrays(run_step(torch, aggregate_edges, *operands)))


def test_compiled_call_without_dim_size(torch, make_tensor):
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: torch_scatter.scatter(*args) + 1, backend="aot_eager")
    assert compiled(make_tensor([1.0, 2.0]), make_tensor([2, 0])).tolist() == [3, 1, 2]


@pytest.fixture
def reset_capture_state(monkeypatch):
    monkeypatch.setattr(capture, "_status_arrays", {})
    monkeypatch.setattr(capture, "_captured_devices", set())


@pytest.fixture
def cuda_torch(cupy, reset_capture_state):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    return module


@pytest.mark.parametrize("batch_count", [1, 2])
def test_captured_step_replays_on_new_inputs(cuda_torch, batch_count):
    torch = cuda_torch

    def make_tensor(array, **options):
        return torch.tensor(array, device="cuda", **options)

    operands = make_operands(make_tensor, 0, batch_count)
    run_step(torch, call_every_function, *operands)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_step(torch, call_every_function, *operands)
    new_operands = make_operands(make_tensor, 1, batch_count)
    for operand, new_operand in zip(operands, new_operands, strict=True):
        operand.detach().copy_(new_operand)
    graph.replay()
    expected = run_step(torch, call_every_function, *new_operands)
    assert_close(convert_to_arrays(results), convert_to_arrays(expected), 1e-11)


@pytest.mark.parametrize(
    "name, valid, invalid, expected, value",
    [
        ("segment_coo", [0, 1, 1], [0, 2, 1], [1, 4], 2),
        ("segment_coo", [0, 1, 1], [-1, 1, 1], [0, 6], -1),
        ("segment_csr", [0, 1, 3], [0, 1, 9], [1, 6], 9),
        ("segment_csr", [0, 1, 3], [0, 2, 1], [3, 0], 1),
    ],
)
def test_a_later_call_reports_an_invalid_replay(cuda_torch, name, valid, invalid, expected, value):
    torch = cuda_torch
    src, description = (torch.tensor(x, device="cuda") for x in ([1.0, 2.0, 4.0], valid))

    def run_function():
        return getattr(torch_scatter, name)(src, description, src.new_zeros(2))

    with torch.inference_mode():
        run_function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run_function()
    description.copy_(torch.tensor(invalid))
    graph.replay()
    assert result.tolist() == expected
    description.copy_(torch.tensor(valid))
    graph.replay()
    with pytest.raises(cuops.IndexOutOfRange, match=f"replay .* value {value};"):
        run_function()
    assert run_function().tolist() == [1, 6]


def test_cupy_capture_needs_a_warm_up_and_a_size(cupy, reset_capture_state):
    src, index = cupy.array([1.0, 2.0, 4.0]), cupy.array([1, 0, 1])
    pool = cupy.cuda.MemoryPool()

    def capture_call(**options):
        with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                result = torch_scatter.scatter(src, index, **options)
            finally:
                graph = stream.end_capture()
            graph.launch()
            return result.tolist()

    with pytest.raises(RuntimeError, match="warm-up"):
        capture_call(dim_size=2)
    torch_scatter.scatter(src, index)
    with pytest.raises(RuntimeError, match="pass dim_size"):
        capture_call()
    assert capture_call(dim_size=2) == [2, 5]


def test_parameter_order():
    expected = {
        "scatter": "src index dim out dim_size reduce",
        "scatter_std": "src index dim out dim_size unbiased",
        "scatter_logsumexp": "src index dim out dim_size eps",
        "scatter_softmax": "src index dim dim_size",
        "scatter_log_softmax": "src index dim eps dim_size",
        "segment_coo": "src index out dim_size reduce",
        "segment_csr": "src indptr out reduce",
    }
    assert len(torch_scatter.__all__) == 25
    for name, parameters in expected.items():
        assert " ".join(inspect.signature(getattr(torch_scatter, name)).parameters) == parameters


def test_numpy_calls_import_neither_torch_nor_cupy():
    script = """
import sys, numpy
from cuops.torch_scatter import scatter_max
scatter_max(numpy.ones(3), [0, 2, 2])
assert not {"torch", "cupy"}.intersection(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
