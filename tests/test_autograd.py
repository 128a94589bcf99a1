"""The tape, and the tie rules that finite differences cannot check."""

import gc
import threading
import weakref

import numpy as np
import pytest

import cuops
from cuops import Segments, compat
from cuops.core.ownership import get_allocation_id
from cuops.testing import check_gradients
from tests.support import assert_close, assert_identical

NAN = np.nan


def make_leaf_tensor(values, dtype="float32"):
    return cuops.to_tensor(values, dtype, stop_gradient=False)


def scatter_max(x):
    return cuops.scatter_reduce(x[:1], 0, [0, 0, 0], x[1:], "amax")


OPS_DIVIDING_TIES = [
    cuops.max,
    compat.max,
    lambda x: cuops.aminmax(x).max,
    lambda x: -cuops.amin(-x[:, None], 0),
    lambda x: cuops.segment_reduce(x, [0, 4], "amax"),
    lambda x: cuops.segment_reduce(x[[0, 1, 2, 3, 0]], Segments.from_ids([1, 1, 1, 1, 0]), "amax")[
        1
    ],
    scatter_max,
]
OPS_SELECTING_FIRST_TIE = [
    lambda x: compat.max(x, 0).values,
    lambda x: cuops.max_with_index(x.reshape(2, 2)).values,
    lambda x: cuops.topk(x, 1).values,
    lambda x: cuops.sort(x, descending=True)[0],
    lambda x: cuops.segment_max_with_index(x, [0, 0, 4]).values,
    lambda x: cuops.segment_topk(x, 1, [0, 4, 4]).values,
]


@pytest.mark.parametrize("values", [[7, 1, 7, 2], [0.0, -1, -0.0, -2], [NAN, np.inf, -NAN, 2]])
def test_tie_rules(values, device):
    x = make_leaf_tensor(values)
    assert [cuops.grad(f(x), x)[0].tolist() for f in OPS_DIVIDING_TIES] == [[0.5, 0, 0.5, 0]] * len(
        OPS_DIVIDING_TIES
    )
    assert [cuops.grad(f(x), x)[0].tolist() for f in OPS_SELECTING_FIRST_TIE] == [
        [1, 0, 0, 0]
    ] * len(OPS_SELECTING_FIRST_TIE)


def test_tie_gradients_of_elementwise_extrema_and_aminmax(device):
    x, y = make_leaf_tensor([1, 2, 3, NAN, NAN]), make_leaf_tensor([2, 2, 2, 2, NAN])
    x_grad, y_grad = cuops.grad(cuops.maximum(x, y), [x, y])
    assert (x_grad.tolist(), y_grad.tolist()) == ([0, 0.5, 1, 1, 0.5], [1, 0.5, 0, 0, 0.5])
    assert cuops.grad(cuops.minimum(x, 2), x)[0].tolist() == [1, 0.5, 0, 1, 1]
    scalar = make_leaf_tensor(3)
    assert cuops.grad(list(cuops.aminmax(scalar)), scalar)[0].item() == 2


def test_gradient_counts_above_the_float16_range(device):
    x = cuops.as_tensor(cuops.zeros([70_000], "float16").data, stop_gradient=False)
    for y in (x.mean(), x.max(), cuops.segment_reduce(x, [0, 70_000], "mean")):
        assert_identical(cuops.grad(y, x)[0], np.full(70_000, 1 / 70_000, "float16"))


def test_backward_accumulates_until_cleared(device):
    x = make_leaf_tensor([1, NAN])
    assert x.grad is None
    (x * 3).backward()
    x.mean().backward(cuops.to_tensor(4.0))
    assert (x.grad.tolist(), x.grad.stop_gradient) == ([5, 5], True)
    x.clear_grad()
    x.sum().backward()
    x.grad.data[0] = 7  # a gradient is not a broadcast view
    assert x.grad.tolist() == [7, 1]


def test_empty_tensors_get_empty_gradients(device):
    x = cuops.as_tensor(cuops.zeros([0, 3]).data, stop_gradient=False)
    for y in (
        cuops.aminmax(x, 0).min,
        x.mean(0),
        x.sort(0),
        cuops.segment_reduce(x, [0, 0], "prod"),
        cuops.segment_max_with_index(x, [0, 0]).values,
        cuops.scatter_reduce(cuops.ones([2, 3]), 0, np.zeros((0, 3), int), x, "amax"),
    ):
        assert_identical(cuops.grad(y, x)[0], np.zeros((0, 3), "float32"))


def test_grad_of_intermediate_and_unused_tensors():
    x, unused = make_leaf_tensor([1, 2]), make_leaf_tensor(0)
    intermediate = x * x
    y = intermediate * 3
    with pytest.raises(ValueError, match=r"inputs\[1\].*no output depends"):
        cuops.grad(y, [x, unused], retain_graph=True)
    intermediate_grad, x_grad, unused_grad = cuops.grad(
        y, [intermediate, x, unused], allow_unused=True
    )
    assert (intermediate_grad.tolist(), x_grad.tolist(), unused_grad, x.grad) == (
        [3, 3],
        [6, 12],
        None,
        None,
    )
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad is None


def test_no_grad_detach_and_integer_results_stop_gradients():
    x = make_leaf_tensor([1, 2])
    with cuops.no_grad():
        assert (x * 2).stop_gradient
        thread_results = []
        thread = threading.Thread(target=lambda: thread_results.append(x * 2))
        thread.start()
        thread.join()
    assert not thread_results[0].stop_gradient
    assert all(y.stop_gradient for y in (x.detach(), x.argsort(), x.astype("int32"), x > 0))
    assert cuops.grad(x * x.detach(), x)[0].tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="stop_gradient=False"):
        x.detach().backward()


def test_in_place_update_before_backward_preserves_the_gradient(device):
    p = make_leaf_tensor([1, 2])
    loss = (p * p).sum()
    with cuops.no_grad():
        p -= 10
    loss.backward()
    assert (p.tolist(), p.grad.tolist(), p.stop_gradient) == ([-9, -8], [2, 4], False)
    with pytest.raises(RuntimeError, match="no_grad"):
        p -= 1
    computed = p * 1
    with cuops.no_grad(), pytest.raises(RuntimeError, match="falsify"):
        computed *= 2
    with cuops.no_grad(), pytest.raises(ValueError, match="does not fit"):
        p += cuops.ones([2, 2])
    computed *= 3
    assert cuops.grad(computed, p)[0].tolist() == [3, 3]


OPS_SAVING_ARRAYS = {
    "index": lambda x, ids, weights: x[ids],
    "broadcast index": lambda x, ids, weights: x[:, None].broadcast_to([3, 2])[ids].mean(1),
    "scatter": lambda x, ids, weights: cuops.scatter_reduce(weights, 0, ids, x * x, "amax"),
    "factor": lambda x, ids, weights: x * weights,
    "matrix": lambda x, ids, weights: weights[None] @ x,
    "mask": lambda x, ids, weights: cuops.maximum(x, weights[::-1]),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", OPS_SAVING_ARRAYS)
def test_arrays_may_be_overwritten_before_backward(name, traced, copy_to_device):
    function = cuops.jit.to_static(OPS_SAVING_ARRAYS[name]) if traced else OPS_SAVING_ARRAYS[name]
    x, ids, weights = (
        make_leaf_tensor([1, 2, 3]),
        copy_to_device(np.array([2, 2, 0])),
        copy_to_device(np.float32([5, 1, 2])),
    )
    (expected,) = cuops.grad(function(x, ids, weights), x)
    result = function(x, ids, weights)
    ids[...], weights[...] = 1, -7
    assert cuops.grad(result, x)[0].tolist() == expected.tolist()


def test_tensors_and_segments_are_saved_without_a_copy(copy_to_device):
    x, ids = make_leaf_tensor([1, 2, 3]), copy_to_device(np.array([1, 0, 1]))
    owned = cuops.to_tensor(ids)
    assert cuops.take_along_axis(x, owned, 0).edge[0].values[1] is owned.payload
    for segments in (Segments.from_ids(ids), Segments.from_lengths([1, 2])):
        first, second = (cuops.segment_reduce(x, segments, "sum").edge[0] for _ in range(2))
        assert get_allocation_id(first.values[1]) == get_allocation_id(second.values[1])


def test_writing_into_data_affects_only_later_passes(device):
    p = make_leaf_tensor([1, 2])
    loss = (p * p).sum()
    p.data -= 10
    assert cuops.grad(loss, p)[0].tolist() == [2, 4]
    assert cuops.grad(p * p, p)[0].tolist() == [-18, -16]


def test_gradients_share_no_memory(device):
    a, b, output_grad = make_leaf_tensor([1, 2]), make_leaf_tensor([3, 4]), cuops.ones([2])
    (a + b).backward(output_grad)
    for k, gradient in enumerate([a.grad, b.grad, *cuops.grad(a + b, [a, b], output_grad)]):
        gradient.data *= k + 2
        assert gradient.tolist() == [k + 2] * 2
    assert output_grad.tolist() == [1, 1]


def test_derivatives_of_powers_at_zero(device):
    x = make_leaf_tensor([0, 2])
    derivative = x**2
    for expected in ([0, 4], [2, 2], [0, 0]):
        (derivative,) = cuops.grad(derivative, x, create_graph=True)
        assert derivative.tolist() == expected


def test_complex_gradient_of_a_real_loss():
    z = cuops.as_tensor(np.array([3 + 4j, 1j]), stop_gradient=False)
    assert_close(cuops.grad(abs(z * (2 - 1j)) ** 2, z)[0], 10 * z.numpy())


def test_a_deep_graph_has_no_stack_overflow_or_leak(disable_gc):
    x = y = cuops.as_tensor(np.ones(()), stop_gradient=False)
    for _ in range(100_000):
        y = y * 1.0
    y.backward()
    assert x.grad.item() == 1
    tensor_ref = weakref.ref(x)
    del x, y
    assert tensor_ref() is None
    assert gc.collect() < 1000


def test_backward_frees_gpu_memory_without_the_collector(cupy, disable_gc):
    pool, x = cupy.get_default_memory_pool(), make_leaf_tensor(np.ones((64, 64)))
    before = pool.used_bytes()
    loss = cuops.exp(x).sort().max(0).sum()
    assert pool.used_bytes() > before + 2 * x.payload.nbytes
    loss.backward()
    x.clear_grad()
    assert pool.used_bytes() <= before + 512


def test_linear_ops_do_not_keep_their_input():
    x = cuops.as_tensor(np.ones(4), stop_gradient=False)
    messages = x + 1
    array_ref = weakref.ref(messages.data)
    sums = [
        cuops.segment_reduce(messages, s, "sum") for s in ([0, 4], Segments.from_ids([1, 0, 1, 0]))
    ]
    del messages
    assert array_ref() is None
    assert cuops.grad(sums, x)[0].tolist() == [2] * 4


def test_check_gradients_detects_incorrect_gradients():
    x = np.array([0.5, 2.0])
    with pytest.raises(AssertionError, match="order 1"):
        check_gradients(lambda x: x * x.detach(), [x])

    def compute_linearized_square(x):
        detached = x.detach()
        return detached**2 + 2 * detached * (x - detached)

    check_gradients(compute_linearized_square, [x])
    with pytest.raises(AssertionError, match="order 2"):
        check_gradients(compute_linearized_square, [x], order=2)


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2), None])
def test_a_large_broadcast_gradient_is_materialized(axis):
    x = cuops.as_tensor(np.ones((50, 30, 3), "float32"), stop_gradient=False)
    total = cuops.sum(x, axis, keepdim=True)
    seed = np.random.default_rng(0).standard_normal(total.shape, "float32")
    total.backward(cuops.as_tensor(seed))
    np.testing.assert_array_equal(x.grad.numpy(), np.broadcast_to(seed, x.shape), strict=True)
