"""`Tensor`: an array, and its origin in the autograd graph."""

import copy
import functools
import math
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cuops.autograd.methods import OpMethods
from cuops.autograd.storage import Storage
from cuops.autograd.tape import Edge, Leaf, Node, backpropagate, separate_grad
from cuops.core.arrays import CPU, format_device, get_device_id, is_cupy
from cuops.core.context import active_trace, grad_enabled
from cuops.core.devices import move_to_device, resolve_device
from cuops.core.dim import is_provably_different, is_provably_equal
from cuops.core.dispatch import (
    HANDLERS,
    Handler,
    Priority,
    apply,
    get_concrete_array,
    is_concrete,
    validate_operand,
)
from cuops.core.dtypes import DType, can_cast, is_inexact
from cuops.core.ownership import get_allocation_id, is_mutable
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Shape, Spec
from cuops.core.types import Axes, DTypeLike, Operand
from cuops.ops.cast import STOP_GRADIENT, astype, copy_to_device, take_snapshot
from cuops.ops.elementwise.arithmetic import add, divide, multiply, subtract
from cuops.ops.fill import broadcast_scalar
from cuops.ops.shape import squeeze

MAX_SHARED_SEEDS = 64

_shared_ones: dict[tuple[Shape, DType, int], Array] = {}  # by shape, dtype and device
_make_spec = functools.partial(tuple.__new__, Spec)  # a third of the cost of `Spec(...)`
_accumulation_lock = threading.Lock()


def _define_in_place(function: Callable[[Any, Any], Any]) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda self, other: self._update_values(function(self, other))


class Tensor(OpMethods):
    """A NumPy or CuPy array that can record gradients, or a symbol in a static program.

    Make one with `to_tensor` or `as_tensor`. cuops never writes into a tensor's memory: `-=` and
    `out=` give the tensor new memory, and raise for a view of a tensor that is still referenced.

    It has `shape`, `ndim`, `size`, `dtype`, `grad`, `T`, the arithmetic and comparison operators,
    and indexing. Each op is also a method, apart from `compat.*` and `*_with_index`.

    Example:
        >>> x = cuops.to_tensor([3.0, 1.0, 3.0], stop_gradient=False)
        >>> (2 * x).max().backward()
        >>> x.grad.tolist()
        [1.0, 0.0, 1.0]
    """

    __slots__ = ("__weakref__", "bases", "edge", "grad", "payload", "storage")
    __array_ufunc__ = None  # so that `array * tensor` calls `__rmul__`

    def __init__(
        self, payload: Array, edge: Edge | None = None, storage: Storage | None = None
    ) -> None:
        self.payload = payload
        self.edge = edge  # None if no gradient is recorded
        self.storage = storage  # None until the memory is viewed, saved or exposed
        self.bases: Sequence[weakref.ref[Tensor]] = ()  # the tensors that this is a view of
        self.grad: Tensor | None = None

    @property
    def data(self) -> Array:
        """The NumPy or CuPy array inside, writable and not copied."""
        array = self._read_array()
        if trace := active_trace.get():
            trace.record_read(self, exposes=True)
        get_storage(self).expose_memory()
        return array

    @data.setter
    def data(self, value: Operand) -> None:
        array = value.data if isinstance(value, Tensor) else get_concrete_array(value, "data")
        if array.dtype != self.dtype or not is_provably_equal(array.shape, self.shape):
            raise ValueError(
                f"data must stay {self.dtype} of shape {self.shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        if array is not self.payload:
            _require_own_values(self)
        _record_update(self)
        self.payload = array
        self.storage = Storage(is_exposed=True)

    @property
    def shape(self) -> Shape:
        return self.payload.shape

    @property
    def ndim(self) -> int:
        return self.payload.ndim

    @property
    def size(self) -> int:
        return math.prod(self.payload.shape)

    @property
    def dtype(self) -> DType:
        return self.payload.dtype

    @property
    def device(self) -> str:
        """The device of the values: "cpu" or "cuda:N"."""
        if not is_concrete(self):
            raise TypeError("a symbolic tensor has no device")
        return format_device(get_device_id(self.payload))

    @property
    def name(self) -> str | None:
        """The name of a symbolic tensor."""
        return getattr(self.payload, "name", None)

    @property
    def requires_grad(self) -> bool:
        """The opposite of `stop_gradient`."""
        return self.edge is not None

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.stop_gradient = not value

    @property
    def stop_gradient(self) -> bool:
        """Set it to False to record gradients for this tensor."""
        return self.edge is None

    @stop_gradient.setter
    def stop_gradient(self, value: bool) -> None:
        if value and self.edge:
            self.payload = self.detach().payload
            self.edge = None
        elif not value and not self.edge:
            if not is_inexact(self.dtype):
                raise TypeError(f"a tensor of dtype {self.dtype} cannot have a gradient")
            self.edge = (Leaf(weakref.ref(self)), 0)

    def backward(self, grad_tensor: Operand | None = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to the `grad` of each leaf.

        Args:
            grad_tensor: The gradient of this tensor; by default ones, for any shape.
            retain_graph: Whether to keep the saved values for another backward pass.

        Raises:
            RuntimeError: No leaf records a gradient, or an earlier pass freed the saved values.
        """
        if type(self.payload) in HANDLERS:
            raise TypeError("backward() cannot fill `grad` while tracing; return cuops.grad(...)")
        if self.edge is None:
            raise RuntimeError("this tensor depends on no tensor with stop_gradient=False")
        if grad_tensor is None and active_trace.get() is None:
            seed = _get_shared_ones(self.payload)
        else:
            seed = make_seed(self, get_payload(grad_tensor))
        # The rules get arrays and no tensors, so they record nothing.
        grads = backpropagate([(self.edge, seed)], None, retain_graph=retain_graph)
        _accumulate_grads(grads, seed)

    def clear_grad(self) -> None:
        """Set `grad` to None, so that the next backward pass starts from zero."""
        self.grad = None

    def detach(self) -> "Tensor":
        """A view of the same values, with no gradient."""
        return apply(STOP_GRADIENT, (self,))[0]

    def numpy(self) -> np.ndarray:
        """A copy of the values as a NumPy array."""
        array = self._read_array()
        return np.require(move_to_device(array, CPU), None, "W") if is_cupy(array) else array.copy()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self._read_array().size != 1:
            raise ValueError(f"item() needs one element, but the shape is {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def to(self, target: DTypeLike) -> "Tensor":
        """The tensor on the device "cpu", "cuda" or "cuda:N", or cast to a dtype."""
        if isinstance(target, str) and target.startswith(("cpu", "cuda")):
            return copy_to_device(self, resolve_device(target))
        return astype(self, target)

    def squeeze_(self, axis: Axes = None) -> "Tensor":
        """`squeeze`, in place."""
        return self._replace_payload(squeeze(self, axis))

    __iadd__ = _define_in_place(add)
    __isub__ = _define_in_place(subtract)
    __imul__ = _define_in_place(multiply)
    __itruediv__ = _define_in_place(divide)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[k] for k in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        details = f"dtype={self.dtype}, stop_gradient={self.stop_gradient}"
        if not is_concrete(self):
            return f"Tensor(name={self.name!r}, shape={self.shape}, {details})"
        array = move_to_device(self._read_array(), CPU)
        values = np.array2string(array, separator=", ", prefix="Tensor(")
        return f"Tensor({values}, device={self.device!r}, {details})"

    def __copy__(self) -> "Tensor":
        """A leaf gives a new leaf; a computed tensor stays in its graph."""
        result = Tensor(self.payload, None if is_leaf(self) else self.edge, get_storage(self))
        result.stop_gradient = self.stop_gradient
        result.bases = self.bases
        if trace := active_trace.get():
            result.payload = trace.get_symbol(self)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        if self.edge and not is_leaf(self):
            raise RuntimeError("deepcopy would cut a computed tensor from its graph; detach() it")
        result = Tensor(copy.deepcopy(self._read_array()))
        result.stop_gradient = self.stop_gradient
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap_array, (self.data, self.stop_gradient)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self._read_array()
        if is_cupy(array) and copy is False:
            raise ValueError("a tensor on the GPU cannot become a NumPy array without a copy")
        if is_cupy(array) or copy:
            return np.asarray(self.numpy(), dtype)
        return np.array(self.data, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._read_array().__dlpack_device__()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return (self.data if is_cupy(self.payload) else self.payload).__cuda_array_interface__

    def _read_array(self) -> Array:
        return get_concrete_array(self, "a tensor that Python reads or branches on")

    def _update_values(self, result: "Tensor") -> "Tensor":
        _require_own_values(self)
        if is_concrete(result) and result.shape != self.shape:
            raise ValueError(
                f"an in-place result of shape {result.shape} does not fit {self.shape}"
            )
        if not can_cast(result.dtype, self.dtype):
            raise TypeError(f"an in-place result of dtype {result.dtype} does not fit {self.dtype}")
        return self._replace_payload(astype(result, self.dtype))

    def _replace_payload(self, result: "Tensor") -> "Tensor":
        if self.edge and is_leaf(self) == grad_enabled.get():
            raise RuntimeError(
                "update a leaf that has a gradient inside cuops.no_grad()"
                if is_leaf(self)
                else "updating a computed tensor inside cuops.no_grad() would falsify its gradient"
            )
        _record_update(self)
        self.payload = result.payload
        self.storage = result.storage
        if not is_leaf(self):
            self.edge = result.edge
        return self


class _TensorHandler(Handler):
    priority = Priority.TENSOR

    def apply_primitive(
        self, primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
    ) -> tuple[Tensor, ...]:
        trace = active_trace.get()
        payloads = [*operands]
        edges: list[Edge | None] = [None] * len(payloads)
        for k, x in enumerate(operands):
            if isinstance(x, Tensor):
                payloads[k] = x.payload if trace is None else trace.get_symbol(x)
                edges[k] = x.edge
        arrays = apply(primitive, payloads, params)
        results = [Tensor(array) for array in arrays]
        if primitive.may_alias and isinstance(operands[0], Tensor):
            link_view(results[0], operands[0])
        if any(edges) and primitive.vjp and grad_enabled.get() and is_inexact(arrays[0].dtype):
            payloads += arrays
            node = _make_node(primitive, params, edges, (*operands, *results), payloads)
            for k, array in enumerate(arrays):
                if not k or is_inexact(array.dtype):
                    results[k].edge = (node, k)
        return tuple(results)

    def unwrap_operand(self, x: Tensor) -> Array:
        return x.payload

    def requires_grad(self, x: Tensor) -> bool:
        return x.edge is not None

    def prepare_store(self, target: Tensor, result: Array) -> Callable[[], None]:
        if not isinstance(result, Tensor):
            result = Tensor(get_concrete_array(result, "a result stored in a Tensor"))
        _require_own_values(target)
        _record_update(target)
        return functools.partial(_rebind_tensor, target, result)


def wrap_array(array: Array, stop_gradient: bool) -> Tensor:
    """A tensor over memory that user code can also reach."""
    tensor = Tensor(array, None, Storage(is_exposed=True))
    tensor.stop_gradient = stop_gradient
    return tensor


def is_leaf(tensor: Tensor) -> bool:
    return tensor.edge is not None and type(tensor.edge[0]) is Leaf


def get_storage(tensor: Tensor) -> Storage:
    if tensor.storage is None:
        tensor.storage = Storage()
    return tensor.storage


def link_view(view: Tensor, base: Tensor) -> None:
    view.storage = get_storage(base)
    view.bases = [weakref.ref(base), *[each for each in base.bases if each() is not None]]


def get_payload(x: Array) -> Array:
    """The array or symbol that stands for an operand."""
    if not isinstance(x, Tensor):
        return x
    trace = active_trace.get()
    return x.payload if trace is None else trace.get_symbol(x)


def make_seed(output: Tensor, grad: Array) -> Array:
    """The gradient with which a backward pass starts at `output`."""
    if grad is None:
        return broadcast_scalar(output.dtype.type(1), output.shape, get_payload(output))
    grad = validate_operand(grad, "a starting gradient")
    if grad.ndim != output.ndim or any(map(is_provably_different, grad.shape, output.shape)):
        raise ValueError(f"a starting gradient has shape {grad.shape}, not {output.shape}")
    return astype(grad, output.dtype)


def _get_shared_ones(like: Array) -> Array:
    """Ones like `like`, for reading only. They are cached, which saves a kernel launch."""
    key = (like.shape, like.dtype, CPU)
    if is_cupy(like):
        key = (like.shape, like.dtype, device := like.data.device_id)
        # Only the default stream is never captured, and outlives every array that is made on it.
        if sys.modules["cupy"].cuda.get_current_stream(device).ptr:
            return broadcast_scalar(like.dtype.type(1), like.shape, like)
    if (ones := _shared_ones.get(key)) is None:
        if len(_shared_ones) >= MAX_SHARED_SEEDS:
            _shared_ones.clear()
        ones = _shared_ones[key] = broadcast_scalar(like.dtype.type(1), like.shape, like)
    return ones


def _make_node(
    primitive: Primitive,
    params: tuple[Any, ...],
    edges: Sequence[Edge | None],
    owners: Sequence[Array],
    arrays: Sequence[Array],
) -> Node:
    """`arrays` are the operands and then the results, and `owners` those as the caller has them."""
    saved = primitive.get_saved_indices(params, edges)
    values = [
        x if k in saved or x is None else _make_spec((x.shape, x.dtype))
        for k, x in enumerate(arrays)
    ]
    node = Node(primitive, params, edges, values, bool(saved))
    if type(arrays[-1]) not in HANDLERS:  # a program runs both passes at once
        for k in saved:
            if isinstance(owner := owners[k], Tensor):
                get_storage(owner).protect_value(node, k)
            elif owner is not None and is_mutable(owner):
                values[k] = take_snapshot(owner)
    return node


def _accumulate_grads(grads: dict[Edge, Array], seed: Array) -> None:
    """Add to each leaf's `grad`: to all of them, or after an error to none."""
    allocations = {get_allocation_id(seed)}
    totals = []
    with _accumulation_lock:
        for (leaf, _), grad in grads.items():
            if type(leaf) is Leaf and (tensor := leaf.get_tensor()) is not None:
                total = separate_grad(_add_to_grad(leaf, tensor.grad, grad), allocations)
                totals.append((tensor, Tensor(total)))
        for tensor, total in totals:
            tensor.grad = total


def _add_to_grad(leaf: Leaf, previous: Tensor | None, grad: Array) -> Array:
    other_stream = None
    if is_cupy(grad):
        stream = sys.modules["cupy"].cuda.get_current_stream(grad.data.device_id)
        if previous is not None and leaf.stream is not None and leaf.stream.ptr != stream.ptr:
            other_stream = leaf.stream
        leaf.stream = stream
    if previous is None:
        return grad
    if other_stream is None:
        return add(previous.payload, grad)
    # The second wait keeps the other stream from reusing the memory of `previous` too early.
    with grad.device:
        stream.wait_event(other_stream.record())
        total = add(previous.payload, grad)
        other_stream.wait_event(stream.record())
    return total


def _require_own_values(tensor: Tensor) -> None:
    if any(base() is not None for base in tensor.bases):
        raise RuntimeError(
            "a write into a view would not reach the tensor that it views; "
            "assign the result instead, as in `row = row * 2`"
        )


def _rebind_tensor(target: Tensor, result: Tensor) -> None:
    is_same_kind = target.dtype == result.dtype and is_provably_equal(target.shape, result.shape)
    target.payload = result.payload
    target.storage = result.storage
    # Inside no_grad, `out=p` is an update of the parameter p, which stays a leaf.
    if not (is_leaf(target) and is_same_kind and not grad_enabled.get()):
        target.edge = result.edge
        target.grad = None


def _record_update(tensor: Tensor) -> None:
    if trace := active_trace.get():
        trace.record_update(tensor)


HANDLERS[Tensor] = _TensorHandler()
