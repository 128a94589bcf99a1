"""Writes into memory that a tensor, a view or a pending backward pass shares."""

import copy
import random
import threading

import numpy as np
import pytest

import cuops
from cuops.core.arrays import get_array_module
from cuops.jit import to_static


def make_leaf_tensor(values):
    return cuops.to_tensor(values, "float64", stop_gradient=False)


def export_interface(tensor):
    xp = get_array_module(tensor.payload)
    return xp.asarray(tensor)  # `__array__`, or `__cuda_array_interface__`


EXPORTS = {
    "data": lambda tensor: tensor.data,
    "asarray": export_interface,
    "dlpack": lambda tensor: get_array_module(tensor.payload).from_dlpack(tensor),
    "view": lambda tensor: tensor[::-1].reshape(2, 1).data,
    "detach": lambda tensor: tensor.detach().data,
    "copy": lambda tensor: copy.copy(tensor).data,
    "as_tensor": lambda tensor: cuops.as_tensor(tensor).data,
    "traced view": lambda tensor: to_static(lambda x: x.detach().T)(tensor).data,
}


@pytest.mark.parametrize("export_method", EXPORTS)
@pytest.mark.parametrize("is_exported_first", [False, True])
def test_write_between_forward_and_backward_preserves_the_gradient(
    export_method, is_exported_first, device
):
    p = make_leaf_tensor([0, 1])
    hidden = p.exp()
    array = EXPORTS[export_method](hidden) if is_exported_first else None
    loss = (hidden * hidden).sum()
    array = array if is_exported_first else EXPORTS[export_method](hidden)
    array -= 1
    assert hidden.tolist() == pytest.approx([0, np.e - 1])  # the write reached the tensor
    assert cuops.grad(loss, p)[0].tolist() == pytest.approx([2, 2 * np.e**2])


@pytest.mark.parametrize("is_traced", [False, True])
def test_saved_indices_are_unaffected_by_a_write(is_traced, device):
    x = make_leaf_tensor([3, 1, 2])
    values, indices = (to_static(cuops.topk) if is_traced else cuops.topk)(x, 1)
    indices.data[...] = 1
    assert cuops.grad(values, x)[0].tolist() == [1, 0, 0]


def test_overwriting_an_as_tensor_buffer_preserves_the_gradient(copy_to_device):
    buffer = copy_to_device(np.array([1.0, 2.0]))
    x = cuops.as_tensor(buffer, stop_gradient=False)
    (gradient,) = cuops.grad(x**3, x, create_graph=True)
    buffer[...] = 0
    assert cuops.grad(gradient, x)[0].tolist() == [6, 12]


def test_only_reachable_memory_that_a_gradient_needs_is_copied(cupy, gpusim):
    owned = cuops.to_tensor(np.ones(4096), device="cuda", stop_gradient=False)
    shared = cuops.as_tensor(cupy.ones(4096), stop_gradient=False)
    owned.numpy(), repr(owned)
    for compute, copy_count in [
        (lambda: owned * owned, 0),
        (lambda: shared.sum(), 0),
        (lambda: shared * owned.detach(), 0),
        (lambda: shared * owned, 1),
    ]:
        with gpusim.trace() as trace:
            compute()
        assert len(trace.of_kind("copy")) == copy_count


def test_a_write_into_a_view_raises_while_its_base_is_referenced(device):
    base, y = cuops.zeros([2, 2]), cuops.ones([3, 2])
    for view in (base[0], base.T[0], base.detach()[1], to_static(lambda x: x[0])(base)):
        with pytest.raises(RuntimeError, match="view"):
            cuops.amax(y, 0, out=view)
        with pytest.raises(RuntimeError, match="view"):
            view += 1
        with pytest.raises(RuntimeError, match="view"):
            view.data = y[0].data
    assert base.tolist() == [[0, 0], [0, 0]]
    matrix = cuops.zeros([4]).reshape(2, 2)
    row = matrix[0]
    with pytest.raises(RuntimeError, match="view"):
        row += 1
    matrix += 1
    del matrix
    row += 2
    assert row.tolist() == [2, 2]


def test_overlapping_outputs_are_rejected(copy_to_device):
    x, out = copy_to_device(np.array([[1, 9], [4, 2]])), copy_to_device(np.zeros(4, int))
    tensor = cuops.zeros([2])
    for targets in [(out[:2], out[:2]), (out[:2], out[1:3]), (tensor, tensor)]:
        with pytest.raises(ValueError, match="share memory"):
            cuops.aminmax(x, 0, out=targets)
    assert out.tolist() == [0] * 4
    cuops.aminmax(x, 0, out=(out[::2], out[1::2]))
    assert out.tolist() == [1, 4, 2, 9]


def test_copy_keeps_the_graph_and_deepcopy_raises(device):
    x = make_leaf_tensor([1, 2])
    assert cuops.grad(copy.copy(x * x), x)[0].tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="detach"):
        copy.deepcopy(x * x)
    shallow_copy = copy.copy(x)
    (shallow_copy * 3).backward()
    assert (shallow_copy.grad.tolist(), x.grad) == ([3, 3], None)


def test_concurrent_backward_passes_all_accumulate(device):
    p = make_leaf_tensor([1.0])
    (p * 0.0 + p).backward()

    def accumulate():
        for _ in range(250):
            (p * 1.0).backward()

    threads = [threading.Thread(target=accumulate) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert p.grad.item() == 1001


def test_backward_memory_traffic_is_linear_in_the_row_count(cupy, gpusim):
    def count_bytes(row_count):
        x = cuops.to_tensor(np.ones((row_count, 64)), device="cuda", stop_gradient=False)
        loss = sum(row.sum() * k for k, row in enumerate(x))
        with gpusim.trace() as trace:
            loss.backward()
        assert x.grad.numpy()[:, 0].tolist() == list(range(row_count))
        return trace.memory_bytes

    assert count_bytes(160) < 4.5 * count_bytes(40)


def test_overlapping_slices_add_their_gradients():
    x = make_leaf_tensor(np.arange(6.0))
    (gradient,) = cuops.grad([x[:2] ** 2, x[1:3] ** 2, x[::2], x[1] ** 3], x, create_graph=True)
    assert gradient.tolist() == [1, 7, 5, 0, 1, 0]
    assert cuops.grad(gradient, x)[0].tolist() == [2, 10, 2, 0, 0, 0]


class Model:
    """Random interleavings of tensor operations, checked against NumPy arrays."""

    def __init__(self, rng, copy_to_device, cuda_graph):
        self.rng = rng
        self.buffer = copy_to_device(np.array([1.0, 2.0, 3.0]))
        self.x = cuops.as_tensor(self.buffer, stop_gradient=False)
        self.weights = cuops.to_tensor(np.array([2.0, -1.0, 0.5]))
        self.array_factor = copy_to_device(np.ones(3)) if rng.random() < 0.3 else 1.0
        self.options = {"scale": 1.0}
        self.traced = to_static(self.compute_loss, cuda_graph=cuda_graph)
        self.pending_losses = []

    def compute_loss(self, x):
        return x * x * self.weights * (self.array_factor * self.options["scale"])

    def run_forward(self):
        factor = (
            self.weights.numpy()
            * cuops.to_tensor(self.array_factor * self.options["scale"]).numpy()
        )
        x = self.x.numpy()
        loss = self.rng.choice([self.traced, self.compute_loss])(self.x)
        np.testing.assert_allclose(loss.numpy(), x * x * factor)
        self.pending_losses.append((loss, 2 * x * factor))
        with cuops.no_grad():
            np.testing.assert_allclose(self.traced(self.x).numpy(), x * x * factor)

    def run_backward(self):
        if self.pending_losses:
            loss, expected = self.pending_losses.pop(self.rng.randrange(len(self.pending_losses)))
            self.x.grad = None
            loss.backward()
            np.testing.assert_allclose(self.x.grad.numpy(), expected)

    def write_buffer(self):
        self.buffer[self.rng.randrange(3)] = self.rng.randrange(9)

    def write_through_a_view(self):
        self.rng.choice([self.x, self.weights])[1:].data[0] += 1

    def write_into_a_view(self):
        row = self.weights[:1]
        with pytest.raises(RuntimeError, match="view"):
            row *= 0

    def update_in_place(self):
        with cuops.no_grad():
            self.x -= 0.5
            self.weights *= -1

    def rebind_state(self):
        self.weights = self.weights + 1

    def change_options(self):
        self.options["scale"] = float(self.rng.randrange(4))
        self.array_factor += 1


@pytest.mark.parametrize("seed", range(12))
def test_random_interleavings_equal_the_eager_computation(seed, copy_to_device):
    rng = random.Random(seed)
    model = Model(rng, copy_to_device, cuda_graph=seed % 2 == 1)
    actions = [name for name in vars(Model) if not name.startswith(("_", "compute"))]
    for name in rng.choices([*actions, "run_forward", "run_forward", "run_backward"], k=60):
        getattr(model, name)()
    while model.pending_losses:
        model.run_backward()
