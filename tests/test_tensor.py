"""Tensor creation, conversion and transfer between devices."""

import copy
import pickle

import numpy as np
import pytest

import cuops
from tests.support import BFLOAT16, FLOATS, assert_identical, make_sample


@pytest.mark.parametrize(
    ("data", "dtype", "shape"),
    [
        (1.5, "float32", ()),
        ([], "float32", (0,)),
        ([[1, 2]], "int64", (1, 2)),
        ([1j], "complex64", (1,)),
        (True, "bool", ()),
        (np.float64(1), "float64", ()),
        ([np.zeros(2)], "float64", (1, 2)),
        (np.zeros(3, ">i2"), "int16", (3,)),
    ],
)
def test_to_tensor_infers_dtypes(data, dtype, shape, device):
    tensor = cuops.to_tensor(data)
    assert (tensor.dtype, tensor.shape, tensor.stop_gradient) == (dtype, shape, True)
    assert tensor.device.startswith(device)


def test_to_tensor_copies_and_as_tensor_shares(copy_to_device):
    array = copy_to_device(np.zeros(3, "float32"))
    copied, shared = cuops.to_tensor(array), cuops.as_tensor(array)
    array += 1
    assert (copied.tolist(), shared.tolist()) == ([0] * 3, [1] * 3)
    assert shared.data is array
    shared.numpy()[...] = 7
    assert shared.tolist() == [1] * 3


def test_creation(device):
    assert_identical(cuops.zeros([]), np.float32(0))
    assert_identical(cuops.ones((2, 0), "bfloat16"), np.ones((2, 0), BFLOAT16))
    assert cuops.empty([2], np.int8).dtype == "int8"
    assert_identical(cuops.arange(2, 5), np.arange(2, 5))
    assert_identical(cuops.arange(2.5), np.arange(3, dtype="float32"))
    assert_identical(cuops.arange(3, dtype="float64"), np.arange(3.0))
    assert cuops.arange(3, 1).shape == (0,)
    like = cuops.full_like(cuops.to_tensor([1.0, 2.0], stop_gradient=False), 7, "int32")
    assert (like.tolist(), like.dtype, like.stop_gradient) == ([7, 7], "int32", True)
    with pytest.raises(OverflowError):
        cuops.to_tensor([300], "int8")
    with pytest.raises(ValueError, match="negative"):
        cuops.zeros([-1])


def test_seeded_random_tensors_are_reproducible(device):
    def draw_samples():
        cuops.seed(5)
        return (cuops.randint(2, 4, [99]), *(cuops.randn([999], dtype) for dtype in FLOATS))

    ints, *normals = first = draw_samples()
    assert_identical(draw_samples(), tuple(tensor.numpy() for tensor in first))
    assert set(ints.tolist()) == {2, 3}
    assert [tensor.dtype for tensor in normals] == FLOATS
    assert all(0.9 < tensor.numpy().astype(float).std() < 1.1 for tensor in normals)


def test_accessors_and_conversions(device):
    x = cuops.to_tensor([[1.0, 2.0], [3.0, 4.0]], stop_gradient=False)
    assert np.asarray(x).tolist() == [row.tolist() for row in x] == [[1, 2], [3, 4]]
    assert (x[1, 0].item(), float(x[0, 1]), len(x), x.size, f"{x.sum():.1f}") == (
        3,
        2,
        2,
        4,
        "10.0",
    )
    assert "[3., 4.]" in repr(x)
    assert x.unsqueeze(-1).shape == (2, 2, 1)
    assert x[:1].squeeze_(0).shape == (2,)
    assert x.to("int32").dtype == "int32"
    for tensor_copy in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert (tensor_copy.tolist(), tensor_copy.stop_gradient) == (x.tolist(), False)


@pytest.mark.parametrize(
    ("dtype", "other", "result"),
    [
        ("float16", 2.5, "float16"),
        ("bfloat16", np.float64(2), "bfloat16"),
        ("int8", 2, "int8"),
        ("int32", 0.5, "float64"),
        ("bool", 2, "int64"),
        ("float32", 1j, "complex64"),
        ("bfloat16", np.ones(1, "float16"), "float32"),
        ("float32", np.ones(1, "float64"), "float64"),
    ],
)
def test_promotion(dtype, other, result, copy_to_device):
    x = cuops.ones([1], dtype)
    for product in (x * copy_to_device(other), copy_to_device(other) * x):
        assert (type(product), product.dtype) == (cuops.Tensor, cuops.ones([], result).dtype)
        assert product.item() == np.ravel(other)[0]


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_scalar_is_not_rounded_to_half_precision(dtype, device):
    x = cuops.to_tensor([1000], dtype)
    for result, exact in [(x / 70_000, 1 / 70), (1e-8 * x, 1e-5), (x * 0.001 * 60_001, 60_001)]:
        assert_identical(result, np.array([exact], dtype))


def test_comparisons_with_scalars_outside_the_dtype_range(device):
    x = cuops.to_tensor([0, 255], "uint8")
    assert ((x < 300).tolist(), (x == -1).tolist()) == ([True, True], [False, False])
    assert (x == "text") is False


@pytest.mark.parametrize("key", [5, -6, (0, 0, 0), [5], np.ones(4, bool), (..., ...)], ids=str)
def test_invalid_indices_raise(key):
    with pytest.raises(IndexError):
        cuops.as_tensor(np.zeros((5, 2)))[key]


def test_dlpack_import_and_export(copy_to_device):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    array = copy_to_device(np.arange(3.0))
    tensor = cuops.as_tensor(Foreign(array))
    exported = cuops.core.arrays.get_array_module(array).from_dlpack(tensor)
    array += 1
    assert tensor.tolist() == exported.tolist() == [1, 2, 3]


def test_cuda_array_interface_import_and_export(cupy):
    class Foreign:
        __cuda_array_interface__ = property(lambda self: array.__cuda_array_interface__)

    array = cupy.arange(3)
    assert cupy.asarray(cuops.as_tensor(Foreign())).data.ptr == array.data.ptr
    assert not hasattr(cuops.as_tensor(np.zeros(1)), "__cuda_array_interface__")


def test_gradients_cross_devices(cupy):
    x = cuops.to_tensor(make_sample(3), device="cpu", stop_gradient=False)
    moved = x.to("cuda")
    (moved * 2).backward()
    assert (moved.device, x.grad.device, x.grad.tolist()) == ("cuda:0", "cpu", [2, 2, 2])
    with cuops.device("cpu"):
        assert (cuops.zeros([1]).device, cuops.zeros([1], device="cuda").device) == (
            "cpu",
            "cuda:0",
        )
