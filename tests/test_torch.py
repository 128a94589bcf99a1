"""PyTorch tensors as operands, against PyTorch's own ops and autograd."""

import numpy as np
import pytest

import cuops
from tests.op_table import OPS, as_tuple
from tests.support import assert_close, make_sample

torch = pytest.importorskip("torch")


@pytest.fixture
def make_tensor(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    return lambda array, **options: torch.tensor(array, device=device, **options)


def copy_to_host(results):
    return tuple(result.detach().cpu().numpy() for result in as_tuple(results))


@pytest.mark.parametrize("op", OPS, ids=str)
def test_values_and_second_order_gradients(op, make_tensor):
    inputs = op.inputs()
    op.compare(copy_to_host(op.call(*map(make_tensor, inputs))), as_tuple(op.expected(*inputs)))
    if op.differentiable:
        leaves = [make_tensor(x, requires_grad=True) for x in op.inputs("float64", specials=False)]

        def compute_finite_values(*xs):
            return as_tuple(op.call(*xs))[0].nan_to_num(posinf=0, neginf=0)

        options = {"fast_mode": True, "nondet_tol": 1e-9}
        assert torch.autograd.gradcheck(compute_finite_values, leaves, **options)
        assert torch.autograd.gradgradcheck(compute_finite_values, leaves, **options)


def iterate_shared_calls(index):
    yield lambda lib, x: lib.amax(x, 1)
    yield lambda lib, x: lib.mean(x, dim=(0, 1), keepdim=True)
    yield lambda lib, x: getattr(lib, "compat", lib).min(x)
    yield lambda lib, x: getattr(lib, "compat", lib).max(x, x.flip(0))
    yield lambda lib, x: getattr(lib, "compat", lib).sort(x, dim=0, descending=True, stable=True)
    for reduction in ("sum", "prod", "mean", "amin", "amax"):
        yield lambda lib, x, reduction=reduction: lib.scatter_reduce(x[:3], 0, index, x, reduction)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ties_and_zeros_agree_with_pytorch(dtype, make_tensor):
    rng = np.random.default_rng(0)
    x = make_tensor(rng.integers(-2, 3, (6, 4)), dtype=getattr(torch, dtype), requires_grad=True)
    for call in iterate_shared_calls(make_tensor(rng.integers(0, 3, (6, 4)))):
        actual, expected = as_tuple(call(cuops, x)), as_tuple(call(torch, x))
        torch.testing.assert_close(actual, expected)
        grads = [torch.autograd.grad(results[0].sum(), x) for results in (actual, expected)]
        torch.testing.assert_close(*grads, atol=0.02 if dtype == "bfloat16" else 1e-6, rtol=0)


def test_a_plain_index_may_be_refilled_before_the_backward_pass(make_tensor):
    x, index = make_tensor([1.0, 2.0, 3.0], requires_grad=True), np.array([2, 2, 0])
    result = cuops.take_along_axis(x, index, 0)
    index[:] = 1
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1, 0, 2]


def test_segments_parameters_and_out(make_tensor):
    x = torch.nn.Parameter(make_tensor(make_sample((5, 2))))
    segments = cuops.Segments.from_ids(make_tensor([2, 0, 2, 1, 0]))
    cuops.segment_reduce(x, segments, "mean").sum().backward()
    assert x.grad[:, 0].tolist() == [0.5, 0.5, 0.5, 1, 0.5]
    out = torch.zeros_like(x[0])
    assert cuops.sum(x.detach(), 0, out=out) is out
    assert_close(copy_to_host(out), copy_to_host(x.sum(0)))
    with pytest.raises(ValueError, match="shape"):
        cuops.sum(x, 1, out=out)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_is_shared(dtype, make_tensor):
    x = make_tensor([1.0, 2.0], dtype=getattr(torch, dtype))
    view = cuops.as_tensor(x)
    x += 1
    assert view.tolist() == [2, 3]


def test_pytorch_sees_an_in_place_change(make_tensor):
    x = make_tensor(make_sample(4), requires_grad=True) * 1
    for y in (cuops.amax(x), cuops.scatter_reduce(x, 0, [0, 1], x, "prod")):
        x += 1
        with pytest.raises(RuntimeError, match="inplace"):
            y.sum().backward()


def test_a_gradient_that_passes_through_is_not_overwritten(make_tensor):
    x, other = (make_tensor([[1.0], [2.0]], requires_grad=True) for _ in range(2))
    sibling, scaled = other * 1, x * 10
    y = cuops.scatter_reduce(x, 0, [[0]], 1, "sum")
    ((sibling + scaled + y) * torch.ones_like(x)).sum().backward()
    assert other.grad.tolist() == [[1], [1]]
    x.grad, seed = None, make_tensor([1.0, 1.0])
    for _ in range(3):
        cuops.sum(x, 1).backward(seed)
    assert (x.grad.tolist(), seed.tolist()) == ([[3], [3]], [1, 1])


def test_unsupported_operands_raise_type_error():
    x = torch.ones(2)
    with pytest.raises(TypeError, match="detach"):
        cuops.maximum(x, cuops.as_tensor(np.ones(2, "float32"), stop_gradient=False))
    with pytest.raises(TypeError, match="dense"):
        cuops.sum(x.to_sparse())
    with pytest.raises(TypeError, match="float8"):
        cuops.sum(x.to(torch.float8_e5m2))


def test_work_goes_to_pytorchs_current_stream(cupy):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(2**20, device="cuda")
        torch.cuda._sleep(10**8)
        x += 1
        assert cuops.sum(x).item() == 2**20
