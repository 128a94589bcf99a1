"""The op table under PyTorch's tracers and transforms."""

import subprocess
import sys

import numpy as np
import pytest

import cuops
from cuops import Segments
from tests.op_table import OPS, as_tuple

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

every_op = pytest.mark.parametrize("op", OPS, ids=str)


@pytest.fixture
def make_tensor(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    torch.compiler.reset()
    return lambda array, **options: torch.tensor(array, device=device, **options)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def make_inputs(op, make_tensor, scale=1.0):
    arrays = op.inputs("float64", specials=False)
    return tuple(make_tensor(x * scale, requires_grad=op.differentiable) for x in arrays)


def compute_loss(results):
    values = as_tuple(results)[0]
    return (torch.where(values.isfinite(), values, 0) ** 2).sum()


def assert_same(actual, expected):
    torch.testing.assert_close(as_tuple(actual), as_tuple(expected), equal_nan=True)


def assert_same_with_gradients(function, op, inputs):
    actual, expected = function(*inputs), op.call(*inputs)
    assert_same(actual, expected)
    if op.differentiable:
        assert_same(*(torch.autograd.grad(compute_loss(y), inputs) for y in (actual, expected)))


@every_op
def test_compile(op, make_tensor):
    compiled = torch.compile(op.call, backend="aot_eager", fullgraph=True, dynamic=True)
    for scale in (1.0, -0.5):
        assert_same_with_gradients(compiled, op, make_inputs(op, make_tensor, scale))


@every_op
def test_export_and_make_fx(op, make_tensor):
    inputs = make_inputs(op, make_tensor)
    exported = torch.export.export(Module(op.call), inputs).module()
    traced = make_fx(Module(op.call))(*inputs)
    for function in (exported, traced):
        assert_same_with_gradients(function, op, make_inputs(op, make_tensor, -0.5))


@every_op
def test_vmap_grad_and_functionalize(op, make_tensor):
    samples = [[x.detach() for x in make_inputs(op, make_tensor, scale)] for scale in (1.0, -0.5)]
    batch = [torch.stack(tensors, -1) for tensors in zip(*samples, strict=True)]

    def stack_results(function):
        results = zip(*(as_tuple(function(*sample)) for sample in samples), strict=True)
        return tuple(map(torch.stack, results))

    assert_same(tuple(as_tuple(torch.vmap(op.call, -1)(*batch))), stack_results(op.call))
    functional = torch.func.functionalize(lambda *xs: op.call(*(x * 1 for x in xs)))
    assert_same(functional(*samples[0]), op.call(*samples[0]))
    if op.differentiable:
        gradient = torch.func.grad(lambda *xs: compute_loss(op.call(*xs)), (*range(len(batch)),))
        inputs = make_inputs(op, make_tensor)
        assert_same(
            gradient(*samples[0]), torch.autograd.grad(compute_loss(op.call(*inputs)), inputs)
        )
        assert_same(torch.vmap(gradient, -1)(*batch), stack_results(gradient))


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "cuops":
            self.calls.setdefault(function, args)
        return function(*args, **kwargs or {})


def test_opcheck_passes_for_every_operator():
    from cuops.interop.torch.operators import OPERATORS
    from tests.torch_operator_calls import call_remaining_operators

    with OperatorLog() as log:
        for op in OPS:
            inputs = make_inputs(op, torch.tensor)
            results = op.call(*inputs)
            if op.differentiable:
                grads = torch.autograd.grad(compute_loss(results), inputs, create_graph=True)
                if grads[0].requires_grad:
                    torch.autograd.grad(compute_loss(grads), inputs, allow_unused=True)
        call_remaining_operators()
    missing = {*OPERATORS.values()} - log.calls.keys()
    assert not missing, " ".join(operator.name() for operator in missing)
    for operator, (tensors, *others) in log.calls.items():
        tensors = [
            x.detach().nan_to_num(0, 9, -9).requires_grad_(x.is_floating_point())
            if x.is_floating_point()
            else x
            for x in tensors
        ]
        torch.library.opcheck(operator, (tensors, *others))


def pool_messages(x, ids, nodes):
    groups = Segments.from_ids(ids, nodes.shape[0])
    weights = cuops.segment_softmax(x, groups)
    pooled = cuops.segment_reduce(weights * x, groups, "mean", empty=0) + nodes
    return (
        cuops.topk(pooled, 2, axis=1).values + cuops.segment_max_with_index(x, groups).values[:, :2]
    )


def make_graph(make_tensor, edge_count, node_count):
    rng = np.random.default_rng(edge_count)
    x = make_tensor(rng.normal(size=(edge_count, 3)), requires_grad=True)
    ids = make_tensor(rng.permutation(edge_count) % node_count)
    return x, ids, make_tensor(rng.normal(size=(node_count, 3)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_change_of_size_does_not_recompile(backend, device, make_tensor):
    if backend == "inductor" and device == "cuda":
        pytest.importorskip("triton")
        if "gpusim" in sys.modules:
            pytest.skip("the simulator cannot run Triton")
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(pool_messages, backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(20, 5), (31, 7), (64, 9)]:
        inputs = make_graph(make_tensor, *sizes)
        actual, expected = compiled(*inputs), pool_messages(*inputs)
        assert_same(actual, expected)
        assert_same(*(torch.autograd.grad(compute_loss(y), inputs[0]) for y in (actual, expected)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("is_sorted", [False, True])
def test_segments_as_an_argument(is_sorted, make_tensor):
    def pool_rows(x, groups):
        return cuops.segment_expand(cuops.segment_logsumexp(x, groups), groups)

    def make_arguments(*sizes):
        x, ids, nodes = make_graph(make_tensor, *sizes)
        return x, Segments.from_ids(ids.sort().values if is_sorted else ids, len(nodes))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(pool_rows, backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(20, 5), (31, 7)]:
        assert_same(compiled(*make_arguments(*sizes)), pool_rows(*make_arguments(*sizes)))
    assert counter.frame_count == 1
    x, groups = make_arguments(20, 5)
    exported = torch.export.export(Module(pool_rows), (x, groups)).module()
    other = Segments.from_ids(make_tensor(np.arange(20) // 4 if is_sorted else np.arange(20) % 5))
    assert_same(exported(x * 2, other), pool_rows(x * 2, other))


def test_properties_and_keys_under_compile(make_tensor):
    def compute_means(x, ids):
        groups = Segments.from_ids(ids, 5)
        return cuops.segment_reduce(x, groups, "sum") / groups.lengths[:, None]

    def sum_by_key(x, keys):
        return cuops.segment_reduce(x * 2, Segments.from_keys(keys), "sum")

    def sum_by_id(x, ids):
        return cuops.segment_reduce(x * 2, Segments.from_ids(ids), "sum")

    x, ids, nodes = make_graph(make_tensor, 20, 5)
    sums = torch.zeros_like(nodes).index_add(0, ids, x)
    assert_same(torch.compile(compute_means, backend="aot_eager", fullgraph=True)(x, ids), sums / 4)
    assert_same(torch.compile(sum_by_key, backend="aot_eager")(x, ids * 7), sums * 2)
    assert_same(torch.compile(sum_by_id, backend="aot_eager")(x, ids), sums * 2)


def test_segments_survive_a_graph_break(make_tensor):
    def pool_twice(x, ids):
        groups = Segments.from_ids(ids, 5)
        torch._dynamo.graph_break()
        return cuops.segment_softmax(x, groups), groups

    x, ids, _ = make_graph(make_tensor, 20, 5)
    weights, groups = torch.compile(pool_twice, backend="aot_eager")(x, ids)
    assert_same((weights, cuops.segment_softmax(x, groups)), (pool_twice(x, ids)[0],) * 2)


@pytest.mark.parametrize(
    "function",
    ["lambda x: cuops.topk(x, 2)", "functools.partial(cuops.topk, k=2)", "call_after_a_break"],
)
def test_the_first_call_may_be_compiled(function):
    script = f"""
import cuops, functools, torch
def call_after_a_break(x):
    for k in (2,):
        print(end="")
        return cuops.topk(x, k)
print(torch.compile({function}, backend="eager")(torch.tensor([1.0, 5.0, 2.0]))[0].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[5.0, 2.0]\n"


def test_errors_keep_their_type_and_forward_mode_is_refused(make_tensor):
    x = make_tensor([1.0, 2.0])
    take = torch.compile(lambda index: cuops.take_along_axis(x, index, 0), backend="aot_eager")
    with pytest.raises(cuops.IndexOutOfRange, match="index 7"):
        take(make_tensor([7]))
    with pytest.raises(NotImplementedError, match="cuops"):
        torch.func.jvp(cuops.amax, (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="cuops"):
        cuops.amax(torch.autograd.forward_ad.make_dual(x, x))


def test_only_operators_that_synchronize_are_unsafe_for_cuda_graphs():
    def list_tags(mode):
        with OperatorLog() as log:
            cuops.take_along_axis(torch.ones(2), torch.tensor([0]), 0, mode=mode)
        return [torch.Tag.cudagraph_unsafe in operator.tags for operator in log.calls]

    assert (list_tags("raise"), list_tags("drop")) == ([True], [False])
