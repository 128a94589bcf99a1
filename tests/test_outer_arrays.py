"""Outer CuPy arrays in a `to_static` function, and the cached seed of a backward pass."""

import numpy as np
import pytest

import cuops
from cuops.jit import to_static

ORDER = [1, 2, 0]


def make_functions(weights):
    """By name, a function of `x`, and whether it uses `weights` only as an operand."""
    return {
        "operand": (lambda x: cuops.maximum(x, weights), True),
        "first operand": (lambda x: cuops.maximum(weights, 2 * x + 1), True),
        "keyword": (lambda x: cuops.maximum(x, y=weights), True),
        "operator": (lambda x: cuops.maximum(x, weights + 1), False),
        "right operand": (lambda x: cuops.maximum(x, 2 * weights), False),
        "element": (lambda x: cuops.maximum(cuops.maximum(x, weights), weights[1] * 2), False),
        "subscript": (lambda x: cuops.maximum(cuops.maximum(x, weights), weights[ORDER]), False),
        "conditional": (lambda x: cuops.maximum(x, (weights if x.ndim else x) * 2), False),
        "both": (lambda x: cuops.maximum(x, weights) * float(weights[0]), False),
        "nested call": (lambda x: cuops.maximum(x * abs(weights), weights), False),
        "eager op": (lambda x: cuops.maximum(x, weights) * float(cuops.sum(weights)), False),
        "identity": (
            lambda x: cuops.maximum(x, weights) * float(cuops.reshape(weights, (3,))[0]),
            False,
        ),
    }


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("name", make_functions(None))
def test_writes_into_an_outer_array_are_seen(cupy, monkeypatch, name, cuda_graph):
    weights, x = cupy.asarray([1.0, 5.0, 2.0]), cupy.asarray([3.0, 1.0, 4.0])
    function, is_traced_once = make_functions(weights)[name]
    trace_call, traces = cuops.jit.trace_call, []

    def count_trace(*args, **kwargs):
        traces.append(None)
        return trace_call(*args, **kwargs)

    monkeypatch.setattr(cuops.jit, "trace_call", count_trace)
    traced = to_static(function, cuda_graph=cuda_graph)
    for _ in range(3):
        assert traced(x).tolist() == function(x).tolist()
        weights += 1.5
    assert len(traces) == (1 if is_traced_once else 3)


def test_a_rebound_outer_array_is_seen(cupy):
    weights, x = cupy.zeros(2), cupy.ones(2)
    traced = to_static(lambda x: cuops.maximum(x, weights), cuda_graph=True)
    assert traced(x).tolist() == [1, 1]
    weights = cupy.asarray([0.0, 3.0])
    assert traced(x).tolist() == [1, 3]


def test_a_gradient_uses_the_outer_values_of_its_forward_pass(cupy):
    weights = cupy.asarray([0.0, 3.0])
    traced = to_static(lambda x: cuops.maximum(x, weights))
    x = cuops.as_tensor(cupy.ones(2), stop_gradient=False)
    traced(x)
    result = traced(x)
    weights.fill(5)
    result.backward()
    assert x.grad.tolist() == [1, 0]


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_a_write_into_a_gradient_does_not_reach_the_next_seed(copy_to_device, shape):
    x = cuops.as_tensor(copy_to_device(np.zeros(shape)), stop_gradient=False)
    for _ in range(2):
        x.clear_grad()
        (x + 1).backward()
        assert np.array_equal(x.grad.numpy(), np.ones(shape))
        x.grad.data.fill(7)
