"""Eager calls on PyTorch tensors: memory, streams, CUDA graphs and PyTorch's conventions."""

import pytest

import cuops
from cuops import Segments
from tests.op_table import OPS, as_tuple

torch = pytest.importorskip("torch")


@pytest.fixture
def torch_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    return device


@pytest.fixture
def torch_cuda(cupy):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")


def list_small_calls(x, targets, index, offsets):
    segments = Segments.from_offsets(offsets)
    return [
        lambda: cuops.max_with_index(x, 1),
        lambda: cuops.compat.sort(x),
        lambda: cuops.topk(x, 8),
        lambda: cuops.scatter_reduce(targets, 0, index, x, "sum", mode="drop"),
        lambda: cuops.segment_reduce(x, segments, "sum"),
    ]


def make_cuda_operands():
    operands = torch.randn(64, 256), torch.zeros(8, 256), torch.randint(8, (64, 256))
    return [x.cuda() for x in (*operands, torch.arange(9) * 8)]


def test_small_calls_launch_directly_on_the_current_stream(gpusim, torch_cuda, monkeypatch):
    from cuops.interop.torch import handler

    calls = list_small_calls(*make_cuda_operands())
    monkeypatch.delattr(handler, "run_on_views")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for call in calls:
            call()
            with gpusim.trace() as log:
                call()
            assert {event["stream"] for event in log.events} == {stream.cuda_stream}


@pytest.mark.parametrize("op", OPS, ids=str)
def test_every_launch_is_on_the_current_stream(op, gpusim, torch_cuda):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        arrays = op.inputs("float64", specials=False)
        inputs = [torch.tensor(x, device="cuda", requires_grad=op.differentiable) for x in arrays]
        with gpusim.trace() as log:
            values = as_tuple(op.call(*inputs))[0]
            if op.differentiable:
                values.backward(torch.ones_like(values))
    assert {event["stream"] for event in log.kernels} <= {stream.cuda_stream}


def test_a_recorded_plan_follows_its_operands(torch_cuda):
    storage = torch.randn(5000).cuda()
    for start in (0, 4, 1, 5, 8):  # equal layouts, at equal and different alignments
        x = storage[start : start + 4096].view(8, 512)
        torch.testing.assert_close(tuple(cuops.topk(x, 3)), tuple(x.topk(3)))
    for index in (0, 512):
        indices = torch.full((8, 1), index).cuda()
        if index:
            with pytest.raises(cuops.IndexOutOfRange, match="index 512"):
                cuops.take_along_axis(x, indices, 1)
        else:
            assert torch.equal(cuops.take_along_axis(x, indices, 1), x[:, :1])


def test_a_captured_training_step_replays(torch_cuda):
    x, ids = torch.randn(40, 4).cuda(), (torch.arange(40) % 5).cuda()
    weight = torch.ones(4, device="cuda", requires_grad=True)

    def run_step():
        groups = Segments.from_ids(ids, 5, mode="drop")
        pooled = cuops.segment_reduce(cuops.segment_softmax(x * weight, groups) * x, groups, "sum")
        (grad,) = torch.autograd.grad(cuops.topk(pooled, 2).values.sum(), weight)
        with torch.no_grad():
            weight.sub_(0.1 * grad)

    def compute_expected_weight():
        scores = (x * weight).exp()
        zeros = torch.zeros(5, 4, device="cuda")
        pooled = zeros.index_add(0, ids, scores * x) / zeros.index_add(0, ids, scores)
        return weight - 0.1 * torch.autograd.grad(pooled.topk(2).values.sum(), weight)[0]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        run_step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_step()
    for _ in range(3):
        x.copy_(torch.randn(40, 4))
        ids.copy_(torch.randperm(40) % 5)
        expected = compute_expected_weight().detach()
        graph.replay()
        torch.testing.assert_close(weight, expected)


def test_a_store_to_out_is_captured(torch_cuda):
    x, out = torch.ones(2, 3).cuda(), torch.zeros(2).cuda()
    cuops.sum(x, 1, out=out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cuops.sum(x, 1, out=out)
    x += 1
    graph.replay()
    assert out.tolist() == [6, 6]


def test_operands_and_results_stay_resizable(torch_device):
    x = torch.arange(6.0, device=torch_device)
    for tensor in (cuops.sort(x), cuops.segment_reduce(x, [0, 2, 6], "sum"), x):
        expected = tensor.tolist()
        assert tensor.resize_(1000)[: len(expected)].tolist() == expected


@pytest.mark.parametrize(
    "dtypes",
    [("int64", "float16"), ("int32", "float32"), ("bfloat16", "float16"), ("uint8", "int8")],
)
def test_dtypes_promote_as_in_pytorch(dtypes, torch_device):
    x, y = (torch.arange(3, device=torch_device).to(getattr(torch, name)) for name in dtypes)
    for other in (y.flip(0), y[1]):
        torch.testing.assert_close(cuops.maximum(x, other), torch.maximum(x, other))


def test_the_deterministic_flag_selects_the_reproducible_scatter(torch_device):
    from cuops.ops.scatter import DETERMINISTIC_SCATTER

    src, index = torch.ones(50, device=torch_device), torch.arange(50, device=torch_device) % 2
    DETERMINISTIC_SCATTER.plans.clear()
    torch.use_deterministic_algorithms(True)
    try:
        assert cuops.scatter_reduce(src[:2], 0, index, src, "sum").tolist() == [26, 26]
        assert DETERMINISTIC_SCATTER.plans
        DETERMINISTIC_SCATTER.plans.clear()
        table = torch.ones(2, device=torch_device, requires_grad=True)
        cuops.take_along_axis(table, index, 0).backward(src)
        assert table.grad.tolist() == [25, 25]
    finally:
        torch.use_deterministic_algorithms(False)
    assert DETERMINISTIC_SCATTER.plans


def test_matmul_follows_autocast(torch_device):
    x = torch.ones(2, 2, device=torch_device)
    with torch.autocast(torch_device, torch.float16):
        torch.testing.assert_close(cuops.matmul(x, x), x @ x)
        assert cuops.amax(x).dtype == torch.float32
