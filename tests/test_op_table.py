"""Every row of the op table: values, layouts, tensors, gradients and tracing, on both devices."""

import zlib

import numpy as np
import pytest

import cuops
from cuops.static import Executor, InputSpec, Program, data, program_guard
from cuops.testing import check_gradients
from tests.op_table import AUXILIARY_OPS, OPS, as_tuple
from tests.support import assert_close, assert_identical, copy_to_host, iterate_views

parametrize_ops = pytest.mark.parametrize("op", OPS, ids=str)
parametrize_all_ops = pytest.mark.parametrize("op", OPS + AUXILIARY_OPS, ids=str)
parametrize_differentiable_ops = pytest.mark.parametrize(
    "op", [op for op in OPS + AUXILIARY_OPS if op.differentiable], ids=str
)


def select_dtypes(op, device, request):
    """All dtypes on the CPU or with --thorough; else one per op, as each compiles a kernel."""
    if device == "cpu" or request.config.getoption("thorough"):
        return op.dtypes
    return [op.dtypes[zlib.crc32(op.name.encode()) % len(op.dtypes)]]


@parametrize_all_ops
def test_values(op, device, copy_to_device, request):
    for dtype in select_dtypes(op, device, request):
        inputs = op.inputs(dtype, specials=False if op in AUXILIARY_OPS else None)
        op.compare(op.call(*map(copy_to_device, inputs)), op.expected(*inputs))


@parametrize_ops
def test_strided_inputs_match_the_reference_and_are_not_modified(op, copy_to_device):
    inputs = op.inputs()
    for layouts in zip(*map(iterate_views, inputs), strict=True):
        arrays = [copy_to_device(view) for _, view in layouts]
        results = op.call(*arrays)
        op.compare(results, op.expected(*inputs))
        assert all(type(result) is type(arrays[0]) for result in as_tuple(results))
        assert_identical(tuple(arrays), tuple(inputs))


@parametrize_ops
def test_broadcast_read_only_and_byte_swapped_inputs(op, device, copy_to_device):
    broadcasts = [np.broadcast_to(x[:1], x.shape) for x in op.inputs()]
    op.compare(op.call(*map(copy_to_device, broadcasts)), op.expected(*broadcasts))
    if device == "cpu":
        inputs = op.inputs()
        op.compare(op.call(*(x.astype(">f4") for x in inputs)), op.expected(*inputs))


@parametrize_ops
def test_results_own_their_memory(op):
    inputs = op.inputs()
    for result in as_tuple(op.call(*inputs)):
        assert result.flags.writeable
        assert not any(np.shares_memory(result, x) for x in inputs)


@parametrize_ops
def test_one_tensor_operand_makes_the_results_tensors(op, copy_to_device):
    first, *others = inputs = op.inputs()
    results = op.call(cuops.as_tensor(copy_to_device(first)), *map(copy_to_device, others))
    assert all(type(result) is cuops.Tensor for result in as_tuple(results))
    op.compare(results, op.expected(*inputs))


@parametrize_differentiable_ops
def test_gradients_match_finite_differences(op, device, copy_to_device):
    inputs = op.inputs("float64", specials=False)
    order = 3 if device == "cpu" else 2
    check_gradients(op.call, list(map(copy_to_device, inputs)), order, directions=1)


@parametrize_differentiable_ops
def test_float16_gradients_match_float64(op):
    inputs = op.inputs("float16", specials=False)
    half_grads, double_grads = (
        compute_gradients(op.call, inputs),
        compute_gradients(op.call, [x.astype("f8") for x in inputs]),
    )
    for actual, expected in zip(half_grads, double_grads, strict=True):
        assert_close(actual, expected.astype("float16"), scale=4 * max(1, np.abs(expected).max()))


@parametrize_all_ops
@pytest.mark.parametrize("extents", ["known", "unknown"])
def test_program_results_match_eager_results(op, extents, device, copy_to_device):
    inputs = op.inputs(specials=False)
    eager_results = as_tuple(op.call(*map(copy_to_device, inputs)))
    with program_guard(Program()):
        shapes = [x.shape if extents == "known" else [None] * x.ndim for x in inputs]
        symbols = [data(f"x{k}", shape) for k, shape in enumerate(shapes)]
        outputs = as_tuple(op.call(*symbols))
        fetched = Executor().run(
            feed={f"x{k}": x for k, x in enumerate(inputs)}, fetch_list=outputs
        )
    op.compare(tuple(fetched), tuple(map(copy_to_host, eager_results)))
    for symbol, array in zip(outputs, fetched, strict=True):
        assert (symbol.dtype, symbol.ndim) == (array.dtype, array.ndim)
        assert all(
            type(n) is not int or n == m for n, m in zip(symbol.shape, array.shape, strict=True)
        )
        assert extents == "unknown" or symbol.shape == array.shape


@parametrize_differentiable_ops
def test_traced_gradients_match_eager_gradients(op, copy_to_device):
    inputs = [copy_to_device(x) for x in op.inputs("float64", specials=False)]
    specs = [InputSpec([None] * x.ndim, "float64") for x in inputs]
    expected = compute_gradients(op.call, inputs)
    assert_close(compute_gradients(cuops.jit.to_static(op.call, specs), inputs), expected)
    # Here the gradient itself is traced, and on the GPU captured and replayed.
    step = cuops.jit.to_static(
        lambda *xs: compute_weighted_grad(op.call, xs), specs, cuda_graph=True
    )
    step(*(x * 0 for x in inputs))
    assert_close(tuple(step(*inputs)), expected)


def compute_weighted_grad(function, tensors):
    values = as_tuple(function(*tensors))[0]
    finite = cuops.where(abs(values) < np.inf, values, 0)
    return cuops.grad(finite * finite, tensors)


def compute_gradients(function, arrays):
    tensors = [cuops.as_tensor(x, stop_gradient=False) for x in arrays]
    return tuple(g.numpy() for g in compute_weighted_grad(function, tensors))
