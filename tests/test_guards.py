"""`to_static` never replays stale Python state, and never loses a side effect."""

import contextvars
import dataclasses
import functools
import gc
import os
import sys
import tracemalloc
import types

import numpy as np
import pytest

import cuops
from cuops import Segments
from cuops.jit import to_static

SCALE = 1.0
X = np.array([1.0, 2.0])
parametrize_cuda_graph = pytest.mark.parametrize("cuda_graph", [False, True])


def read_global_scale():
    return SCALE


class Base:
    factor = 1.0

    @property
    def scale(self):
        return self.factor


class Derived(Base):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def iterate_scenarios(monkeypatch, copy_to_device):
    """Pairs of a function that reads a scale of 1, and a function that makes that scale 10."""
    value = 1.0

    def rebind_cell():
        nonlocal value
        value = 10.0

    yield lambda: value, rebind_cell
    yield read_global_scale, lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 10.0)
    nested = {"layers": [types.SimpleNamespace(scale=1.0)]}
    yield lambda: nested["layers"][0].scale, lambda: setattr(nested["layers"][0], "scale", 10.0)
    inherited, shadowed, slotted = Derived(), Base(), Slotted()
    yield lambda: inherited.scale, lambda: monkeypatch.setattr(Derived, "factor", 10, raising=False)
    yield lambda: shadowed.scale, lambda: setattr(shadowed, "factor", 10.0)
    yield lambda: slotted.scale, lambda: setattr(slotted, "scale", 10.0)
    dynamic = types.SimpleNamespace(ab=1.0)
    yield lambda: getattr(dynamic, "AB".lower()), lambda: setattr(dynamic, "ab", 10.0)
    items = [0]
    yield lambda: len(items), lambda: items.extend(range(9))
    array = copy_to_device(np.ones(()))
    yield lambda: array * 1, lambda: array.fill(10)
    operand = copy_to_device(np.ones(()))
    yield lambda: operand, lambda: operand.fill(10)
    tensor = cuops.ones([], "float64")
    yield lambda: float(tensor), lambda: tensor.data.fill(10)
    container = [cuops.ones([], "float64")]
    old = container[0]
    yield lambda: container[0], lambda: container.__setitem__(0, old * 10)
    variable = contextvars.ContextVar("scale", default=1.0)
    yield variable.get, lambda: variable.set(10.0)
    yield lambda: float(os.environ.get("SCALE", 1)), lambda: monkeypatch.setenv("SCALE", "10")
    get_settings = functools.cache(lambda: {"scale": 1.0})
    yield lambda: get_settings()["scale"], lambda: get_settings().update(scale=10.0)
    defaults = {"scale": 1.0}
    yield lambda settings=defaults: settings["scale"], lambda: defaults.update(scale=10.0)
    decorated = {"scale": 1.0}
    yield cuops.no_grad()(lambda: decorated["scale"]), lambda: decorated.update(scale=10.0)


@parametrize_cuda_graph
def test_changed_state_is_never_replayed(cuda_graph, monkeypatch, copy_to_device):
    x = copy_to_device(X)
    for read_scale, change_scale in iterate_scenarios(monkeypatch, copy_to_device):
        traced = to_static(lambda x, read=read_scale: cuops.sum(x * read()), cuda_graph=cuda_graph)
        assert [float(traced(x)) for _ in range(2)] == [3, 3]
        change_scale()
        assert [float(traced(x)) for _ in range(2)] == [30, 30]


@parametrize_cuda_graph
def test_attributes_of_arguments_are_read_on_each_call(cuda_graph, device):
    class Batch:
        training = True

        def __init__(self):
            self.x = cuops.to_tensor(X)

        @to_static(cuda_graph=cuda_graph)
        def compute_sum(self):
            return self.x.sum() * (2 if self.training else 1)

    batch = Batch()
    assert batch.compute_sum().item() == 6
    batch.x = batch.x * 10
    assert batch.compute_sum().item() == 60
    batch.training = False
    assert batch.compute_sum().item() == 30


def test_unchanged_and_unread_state_causes_no_new_trace(device):
    calls = []

    class Layer:
        def __init__(self):
            self.weights, self.offsets = cuops.ones([2], "float64"), np.array([0, 2])
            self.epoch = 0

        def __call__(self, x):
            calls.append(1)
            return cuops.segment_reduce(x * self.weights, self.offsets, "sum") * np.sqrt(4.0)

    layer = Layer()
    traced = to_static(layer)
    for epoch in range(3):
        layer.epoch = epoch
        layer.weights += 1
        assert traced(cuops.to_tensor(X)).item() == 6 * (epoch + 2)
    assert len(calls) == 1


def test_state_that_the_function_changes_takes_effect():
    state = {"rate": 1.0, "visits": np.zeros(1)}

    def decay_rate(x):
        state["rate"] *= 0.5
        return x * state["rate"]

    def count_visits(x):
        state["visits"] += 1
        return x

    decay, count = to_static(decay_rate), to_static(count_visits)
    assert [decay(X)[0] for _ in range(3)] == [0.5, 0.25, 0.125]
    assert [count(X)[0] * state["visits"][0] for _ in range(3)] == [1, 2, 3]


def test_a_write_within_the_function_affects_only_later_ops():
    outer = cuops.as_tensor(np.ones(()))

    def reuse_buffers(x):
        buffer = np.ones(())
        first = x * buffer * outer
        buffer[...] = 2
        outer.data[...] += 1
        return first, x * buffer * outer

    traced = to_static(reuse_buffers)
    assert [[y.item() for y in traced(np.ones(()))] for _ in range(2)] == [[1, 4], [2, 6]]


def test_side_effects_that_cannot_take_effect_raise():
    @dataclasses.dataclass
    class Result:
        value: object

    outer = []
    for function, message in [
        (lambda state: state.update(w=state["w"] * 2), "cannot update its arguments"),
        (lambda state: state.update(step=1), "cannot update its arguments"),
        (lambda state: Result(state["w"] * 2), "escaped"),
        (lambda state: outer.append(state["w"] + 1), "escaped"),
    ]:
        state = {"w": X}
        with pytest.raises(RuntimeError, match=message):
            to_static(function)(state)
        assert list(state) == ["w"] and state["w"] is X


def test_the_default_device_is_part_of_a_trace(cupy):
    create = to_static(lambda: cuops.zeros([1]))
    for name in ("cpu", "cuda", "cpu"):
        with cuops.device(name):
            assert create().device.startswith(name)


def test_a_graph_is_reused_when_the_python_code_runs_again(cupy, gpusim):
    weights, x = cupy.ones(2), cupy.asarray(X)
    traced = to_static(lambda x: cuops.sum(x * (weights + 1)), cuda_graph=True)
    traced(x)
    for step in range(1, 20):
        weights += 1
        with gpusim.trace() as trace:
            assert traced(x).item() == 3 * (step + 2)
        assert [kernel["replayed"] for kernel in trace.kernels] == [0, 1, 1]


def test_a_capture_with_the_default_pool_raises(cupy):
    x = cupy.asarray(X)
    cuops.argsort(x).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match="default memory pool"):
                cuops.argsort(x)
        finally:
            stream.end_capture()


def test_released_graphs_traces_and_segments_do_not_leak(device, copy_to_device, disable_gc):
    x, ids = copy_to_device(np.arange(64.0)), copy_to_device(np.arange(64)[::-1] % 4)

    def run_iterations(count):
        for _ in range(count):
            traced = to_static(cuops.segment_max_with_index, cuda_graph=True)
            assert traced(x, Segments.from_ids(ids, 4)).indices.tolist() == [63, 62, 61, 60]

    def get_device_bytes():
        if device == "cpu":
            return 0
        cupy = sys.modules["cupy"]
        # Other processes may use a real GPU, so only the simulator's free memory is exact.
        free_bytes = cupy.cuda.runtime.memGetInfo()[0] if "GPUSIM_LIBRARY" in os.environ else 0
        allocators = [
            instance for instance in gc.get_objects() if type(instance).__name__ == "GraphAllocator"
        ]
        return cupy.get_default_memory_pool().used_bytes(), free_bytes, len(allocators)

    run_iterations(20)
    before = get_device_bytes()
    run_iterations(850)
    tracemalloc.start()
    try:
        run_iterations(150)
        assert get_device_bytes() == before
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 20_000
    finally:
        tracemalloc.stop()
