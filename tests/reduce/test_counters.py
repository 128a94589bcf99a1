"""Memory traffic, instruction counts and grids of the reduction kernels, on the simulator."""

import functools
import math

import numpy as np
import pytest

import cuops
from cuops.core.dispatch import apply
from cuops.cuda.tuning import reduce as tuning
from cuops.ops.reduce.values import EXTREMUM_GRAD
from tests.reduce.test_cuda import make_grad_operands
from tests.support import (
    BFLOAT16,
    make_sample,
    move_to_test_device,
)


@pytest.fixture
def copy_to_device(cupy):
    return functools.partial(move_to_test_device, device="cuda")


@pytest.fixture
def one_multiprocessor(cupy, override_tuning):
    """Plans as for one multiprocessor, so that a small input gives a thread a large one's work."""
    multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
    override_tuning(tuning, TARGET_BYTES_IN_FLIGHT=tuning.TARGET_BYTES_IN_FLIGHT // multiprocessors)


def count_bytes(*results):
    return sum(array.nbytes for array in results)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((200_000 // n, n), 1) for n in (3, 5, 16, 17, 100, 1001, 70_001)]
    + [((200_000 // n, n), 0) for n in (3, 4, 255, 512, 50_000)]
    + [((20, 100, 100), 1), ((400, 500), None)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_traffic(copy_to_device, gpusim, shape, axis, transposed):
    x = copy_to_device(make_sample(shape).T if transposed else make_sample(shape))
    with gpusim.trace() as trace:
        results = cuops.max_with_index(x, axis)
    assert trace.memory_bytes <= 1.15 * count_bytes(x, *results)
    assert len(trace.kernels) <= 2
    assert trace.syncs == trace.total("local_accesses") == 0


def test_a_broadcast_input_is_not_materialized(copy_to_device, gpusim):
    x = copy_to_device(np.broadcast_to(make_sample(512), (400, 512)))
    with gpusim.trace() as trace:
        cuops.sum(x, 1)
    assert trace.memory_bytes < 10 * 512 * 4


@pytest.mark.parametrize(("shape", "axis"), [((64, 2048), 1), ((2048, 64), 0), ((1, 2**17), 1)])
def test_traffic_of_the_gradient(copy_to_device, gpusim, shape, axis):
    x = make_sample(shape)
    operands = [
        copy_to_device(array) for array in (x, *make_grad_operands(x, (axis,), ["amax"])[0])
    ]
    with gpusim.trace() as trace:
        apply(EXTREMUM_GRAD, operands, ((axis,),))
    assert trace.memory_bytes <= 1.15 * 2 * x.nbytes
    assert trace.syncs == 0


@pytest.mark.parametrize(
    ("shape", "dtype", "max_instructions"),
    [
        ((32, 8192), "float32", 3.5),
        ((32, 8192), BFLOAT16, 2.3),
        ((40_000, 3), "float32", 22),
        ((2000, 49), BFLOAT16, 11),
        ((1, 5, 30_001), "float32", 22),
    ],
)
def test_instructions_per_element(
    copy_to_device, gpusim, sm_90, one_multiprocessor, shape, dtype, max_instructions
):
    x = copy_to_device(make_sample(shape, dtype))
    with gpusim.trace() as trace:
        cuops.max_with_index(x, 1)
    assert 32 * trace.total("instructions") / x.size <= max_instructions


def count_instructions_per_word(trace, *arrays):
    """Lane instructions for each 4 bytes of `arrays`."""
    return 32 * trace.total("instructions") / (count_bytes(*arrays) / 4)


@pytest.mark.parametrize("length", [3, 31, 100, 300])
def test_instructions_on_reversed_rows(copy_to_device, gpusim, sm_90, one_multiprocessor, length):
    x = copy_to_device(make_sample((100_000 // length, length), "float16"))[:, ::-1]
    with gpusim.trace() as trace:
        results = cuops.max_with_index(x, 1)
    assert count_instructions_per_word(trace, x, *results) <= 40


@pytest.mark.parametrize("op", [cuops.max_with_index, cuops.aminmax])
@pytest.mark.parametrize("shape", [(30_000, 5), (8000, 5, 5), (2000, 31, 3)])
def test_instructions_on_short_axes_of_bytes(
    copy_to_device, gpusim, sm_90, one_multiprocessor, shape, op
):
    x = copy_to_device(make_sample(shape, "int8"))
    with gpusim.trace() as trace:
        results = op(x, 1)
    assert count_instructions_per_word(trace, x, *results) <= 40


@pytest.mark.parametrize(
    ("shape", "offset"),
    [((3000, 31), 1), ((300, 301), 0), ((96, 1024), 1), ((600, 31, 5), 0), ((15_000, 2, 3), 0)],
)
def test_instructions_of_an_unaligned_gradient(
    copy_to_device, gpusim, sm_90, one_multiprocessor, shape, offset
):
    x = copy_to_device(make_sample(math.prod(shape) + offset, "float16"))[offset:].reshape(shape)
    extremum = cuops.amax(x, 1, True)
    operands = x, extremum, extremum.copy()
    with gpusim.trace() as trace:
        results = apply(EXTREMUM_GRAD, (*operands, None, None), ((1,),))
    assert count_instructions_per_word(trace, *operands, *results) <= 40
    assert trace.memory_bytes <= 1.15 * count_bytes(*operands, *results)


@pytest.mark.parametrize(
    ("shape", "strides", "axis"),
    [
        ((2**33,), (1,), None),
        ((2**31 + 5, 4), (4, 1), 0),
        ((2**26, 64), (64, 1), 1),
        ((2**40,), (0,), None),
        ((2, 2, 2, 2, 2, 2**28), (1, 3, 7, 15, 31, 0), None),
    ],
)
def test_huge_shapes_fill_the_gpu(cupy, gpusim, shape, strides, axis):
    memory = cupy.cuda.UnownedMemory(cupy.empty(1).data.ptr, 2**40, None)
    pointer = cupy.cuda.MemoryPointer(memory, 0)
    x = cupy.ndarray(shape, "float32", pointer, tuple(4 * stride for stride in strides))
    with gpusim.trace() as trace, gpusim.skip_kernels():
        cuops.argmax(x, axis)
    assert trace.kernels[0]["blocks"] >= math.prod(shape) // 2**20
