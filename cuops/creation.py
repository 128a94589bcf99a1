"""Making tensors."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cuops.autograd.tensor import Tensor, get_storage, wrap_array
from cuops.core import dtypes
from cuops.core.arrays import CPU, get_device_id, is_cupy
from cuops.core.context import active_trace
from cuops.core.devices import move_to_device, resolve_device, use_device
from cuops.core.dim import Dim, derive_extent, is_static
from cuops.core.dispatch import apply, get_concrete_array, is_operand
from cuops.core.dtypes import DType, as_dtype, get_dtype
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Plan, Shape, Spec
from cuops.core.types import DTypeLike
from cuops.ops.arguments import as_int, as_shape, reject_masked_items
from cuops.ops.cast import astype, materialize_array

_generator: Any = None
_PYTHON_DEFAULTS = {dtypes.float64: dtypes.float32, dtypes.complex128: dtypes.complex64}


def to_tensor(
    data: object,
    dtype: DTypeLike | None = None,
    *,
    stop_gradient: bool = True,
    device: str | None = None,
) -> Tensor:
    """A new tensor with a copy of `data`.

    The tensor owns its memory, so ops save it for a backward pass without another copy.

    Args:
        data: A number, nested lists, or an array or tensor of any supported library.
        dtype: By default that of an array; for Python values float32, int64 or complex64.
        stop_gradient: False to record gradients for the tensor.
        device: "cpu", "cuda" or "cuda:N"; by default the default device.

    Returns:
        A `Tensor`.

    Raises:
        TypeError: The dtype is unsupported, or `data` holds a masked array.

    Example:
        >>> cuops.to_tensor([[1.0, 2.0]]).dtype
        dtype('float32')
    """
    if _is_array(data):
        array = _as_array(data)
    else:
        reject_masked_items(data, "data")
        array = np.array(data)
        if dtype is None:
            dtype = as_dtype(array.dtype)
            dtype = dtype if _holds_typed_values(data) else _PYTHON_DEFAULTS.get(dtype, dtype)
        elif dtypes.is_integer(as_dtype(dtype)):  # NumPy then refuses what does not fit
            array = np.array(data, as_dtype(dtype))
    target = resolve_device(device)
    if device is None and target != CPU and is_cupy(array):
        target = get_device_id(array)
    with use_device(target):
        converted = astype(
            move_to_device(array, target), get_dtype(array) if dtype is None else dtype
        )
        copied = converted.astype(get_dtype(converted), order="C", copy=converted is array)
        tensor = Tensor(materialize_array(copied))
    tensor.stop_gradient = stop_gradient
    return tensor


def as_tensor(array: object, *, stop_gradient: bool = True) -> Tensor:
    """A tensor that shares the memory of `array`.

    Since the array can still be written, an op copies the tensor if its gradient needs the values.

    Args:
        array: A NumPy or CuPy array, or an object with `__dlpack__` or `__cuda_array_interface__`.
        stop_gradient: False to record gradients for the tensor.

    Returns:
        A `Tensor`.

    Raises:
        TypeError: `array` is not an array, or its dtype is unsupported.

    Example:
        >>> array = np.zeros(2)
        >>> cuops.as_tensor(array).data is array
        True
    """
    if not _is_array(array):
        raise TypeError(f"as_tensor needs an array, not {type(array).__name__}; use to_tensor")
    tensor = wrap_array(_as_array(array), True)
    get_dtype(tensor)
    if isinstance(array, Tensor):
        tensor.storage = get_storage(array)
    tensor.stop_gradient = stop_gradient
    return tensor


def zeros(
    shape: Sequence[int], dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """A tensor of zeros.

    Args:
        shape: The extents; `[]` is 0-d.
        dtype: By default float32.
        device: "cpu", "cuda" or "cuda:N"; by default the default device.

    Returns:
        A `Tensor`.

    Raises:
        ValueError: An extent is negative, or the size overflows.

    Example:
        >>> cuops.zeros([2]).tolist()
        [0.0, 0.0]
    """
    return _create_tensor(_call_constructor, shape, dtype, device, "zeros")


def ones(
    shape: Sequence[int], dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """A tensor of ones.

    Args:
        shape: The extents; `[]` is 0-d.
        dtype: By default float32.
        device: "cpu", "cuda" or "cuda:N"; by default the default device.

    Returns:
        A `Tensor`.

    Raises:
        ValueError: An extent is negative, or the size overflows.

    Example:
        >>> cuops.ones([2], "int8").tolist()
        [1, 1]
    """
    return _create_tensor(_call_constructor, shape, dtype, device, "ones")


def empty(
    shape: Sequence[int], dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """An uninitialized tensor.

    Args:
        shape: The extents; `[]` is 0-d.
        dtype: By default float32.
        device: "cpu", "cuda" or "cuda:N"; by default the default device.

    Returns:
        A `Tensor`.

    Raises:
        ValueError: An extent is negative, or the size overflows.

    Example:
        >>> cuops.empty([2, 0]).shape
        (2, 0)
    """
    return _create_tensor(_call_constructor, shape, dtype, device, "empty")


def arange(
    start: Any, stop: Any = None, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """The numbers from `start` up to `stop`, in steps of 1.

    Args:
        start: The first number; with no `stop`, it is `stop` and the first number is 0.
        stop: The bound, which is excluded.
        dtype: By default int64 for ints, and otherwise float32.
        device: "cpu", "cuda" or "cuda:N"; by default the default device.

    Returns:
        A 1-D `Tensor`.

    Raises:
        ValueError: The size overflows.

    Example:
        >>> cuops.arange(2, 5).tolist()
        [2, 3, 4]
    """
    start, stop = (as_int(n, "a bound") if is_operand(n) else n for n in (start, stop))
    start, stop = (0, start) if stop is None else (start, stop)
    is_integral = all(isinstance(n, int | np.integer | Dim) for n in (start, stop))
    difference = derive_extent("-", stop, start)
    length = max(int(np.ceil(difference)), 0) if is_static(difference) else difference
    default = dtypes.int64 if is_integral else dtypes.float32
    return _create_tensor(
        _make_range, (length,), default if dtype is None else dtype, device, start, is_integral
    )


def randn(
    shape: Sequence[int], dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """Standard normal values, drawn on the host.

    Args:
        shape: The extents; `[]` is 0-d.
        dtype: A float dtype; by default float32.
        device: "cpu", "cuda" or "cuda:N"; by default the default device.

    Returns:
        A `Tensor`.

    Raises:
        ValueError: An extent is negative, or the size overflows.

    Example:
        >>> cuops.randn([2, 3]).shape
        (2, 3)
    """
    if dtype is not None and not dtypes.is_float(as_dtype(dtype)):
        raise TypeError(f"randn needs a float dtype, not {as_dtype(dtype)}")
    return _create_tensor(_draw_normal, shape, dtype, device)


def randint(low: int, high: int, shape: Sequence[int], *, device: str | None = None) -> Tensor:
    """Uniform integers, drawn on the host.

    Args:
        low: The smallest value.
        high: The bound, which is excluded.
        shape: The extents; `[]` is 0-d.
        device: "cpu", "cuda" or "cuda:N"; by default the default device.

    Returns:
        An int64 `Tensor`.

    Raises:
        ValueError: `low` is not below `high`, or an extent is negative.

    Example:
        >>> cuops.randint(3, 4, [2]).tolist()
        [3, 3]
    """
    return _create_tensor(
        _draw_uniform, shape, "int64", device, as_int(low, "low"), as_int(high, "high")
    )


def seed(n: int) -> None:
    """Make `randn` and `randint` reproducible, with the same values on every device.

    Args:
        n: A non-negative int.

    Example:
        >>> cuops.seed(0)
        >>> first = cuops.randn([2]).tolist()
        >>> cuops.seed(0)
        >>> cuops.randn([2]).tolist() == first
        True
    """
    global _generator
    _generator = np.random.default_rng(n)


def _is_array(value: Any) -> bool:
    foreign = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return foreign or is_operand(value) or isinstance(value, np.generic)


def _as_array(value: Any) -> Array:
    if is_operand(value) or isinstance(value, np.generic):
        return get_concrete_array(value, "the data of a new tensor")
    if not hasattr(value, "__dlpack__"):
        return importlib.import_module("cupy").asarray(value)
    on_host = value.__dlpack_device__()[0] in (
        1,
        3,
    )  # DLPack's codes for pageable and pinned memory
    return (np if on_host else importlib.import_module("cupy")).from_dlpack(value)


def _holds_typed_values(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "__array__")


def _create_tensor(
    make: Callable[..., Array], shape: Any, dtype: Any, device: str | None, *args: Any
) -> Tensor:
    shape, dtype = as_shape(shape), as_dtype("float32" if dtype is None else dtype)
    if any(is_static(n) and n < 0 for n in shape):
        raise ValueError(f"the shape {shape} has a negative extent")
    params = (make, shape, dtype, resolve_device(device), *args)
    trace = active_trace.get()
    if trace is not None and make in (_draw_normal, _draw_uniform):  # new numbers on each call
        return Tensor(trace.record_call(CREATE, params)[0])
    return Tensor(apply(CREATE, (), params)[0])


def _plan_create(
    make: Callable[..., Array], shape: Shape, dtype: DType, device: int, *args: Any
) -> Plan:
    xp = np if device == CPU else importlib.import_module("cupy")

    def create_array() -> tuple[Array]:
        with use_device(device):
            return (astype(move_to_device(make(xp, shape, dtype, *args), device), dtype),)

    return create_array


def _call_constructor(xp: Any, shape: Shape, dtype: DType, name: str) -> Array:
    return getattr(xp, name)(shape, dtype)


def _make_range(xp: Any, shape: Shape, dtype: DType, start: Any, is_integral: bool) -> Array:
    return xp.arange(shape[0], dtype=dtypes.int64 if is_integral else dtypes.float64) + start


def _draw_normal(xp: Any, shape: Shape, dtype: DType) -> Array:
    return np.asarray(_get_generator().standard_normal(shape, dtypes.widen_dtype(dtype)))


def _draw_uniform(xp: Any, shape: Shape, dtype: DType, low: int, high: int) -> Array:
    return np.asarray(_get_generator().integers(low, high, shape))


def _get_generator() -> Any:
    return _generator or np.random.default_rng()


# It has no operand to take a device from, so the device is a param.
CREATE = Primitive(
    "create",
    lambda make, shape, dtype, *_: (Spec(shape, dtype),),
    empty_planner=_plan_create,
    is_capturable=False,
)
