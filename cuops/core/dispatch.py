"""`apply`: the entry point through which every mode reaches a primitive."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any

import numpy as np

from cuops.core.arrays import get_device_id, is_cupy
from cuops.core.context import active_trace
from cuops.core.dim import iterate_named_dims
from cuops.core.dtypes import DType
from cuops.core.planning import make_plan
from cuops.core.primitive import Primitive
from cuops.core.spec import Array

MAX_PLANS_PER_PRIMITIVE = 512


class Priority(IntEnum):
    """Among the handlers of a call's operands, the highest runs."""

    SYMBOL = 1
    TENSOR = 2
    TORCH = 3
    DASK = 4


class Handler:
    """How an operand type other than a NumPy or CuPy array takes part in ops.

    The defaults describe an operand that has no values yet.
    """

    priority: Priority

    def apply_primitive(
        self, primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
    ) -> tuple[Array, ...]:
        raise NotImplementedError

    def unwrap_operand(self, x: Array) -> Array:
        """The operand inside, which shares its memory and has no gradient; otherwise `x`."""
        return x

    def is_concrete(self, x: Array) -> bool:
        return type(self.unwrap_operand(x)) not in HANDLERS

    def get_device_id(self, x: Array) -> int:
        return get_device_id(self.unwrap_operand(x))

    def requires_grad(self, x: Array) -> bool:
        return False

    def run_chunked(self, op_name: str, *args: Any, **kwargs: Any) -> Any:
        """Run a segment op whose chunks merge in a tree, which no single primitive describes."""
        raise NotImplementedError

    def share_array(self, array: Array) -> Array:
        """A NumPy or CuPy array, as this library's tracers can take it."""
        return array

    def prefers_determinism(self) -> bool:
        return False

    def promote_dtypes(self, operands: Sequence[Any], *, inexact: bool = False) -> DType | None:
        """The common dtype of arrays and numbers, if this library's rule is not NumPy's."""
        return None

    def prepare_store(self, target: Array, result: Array) -> Callable[[], object]:
        """For `out=`: validate a target against a result, and return the function that stores."""
        raise TypeError(f"out cannot be a lazy {type(target).__name__}")

    def use_stream(self, x: Array) -> AbstractContextManager[object]:
        """A context in which CuPy uses the device and stream on which ops on `x` run."""
        return _use_array_device(self.unwrap_operand(x))


HANDLERS: dict[type, Handler] = {}
# Importing an adapter registers the handler for that library's arrays.
_ADAPTERS = {"torch": "cuops.interop.torch", "dask": "cuops.interop.dask"}

_numpy_array = np.ndarray
_cupy_array: Any = None  # CuPy's array type, once one has been seen


def apply(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...] = ()
) -> tuple[Array, ...]:
    """Run a primitive. An operand may also be None, or a NumPy scalar, which has no device."""
    key: tuple[Any, ...] = params
    for x in operands:
        kind = type(x)
        if kind is _cupy_array:
            data = x.data
            key += (x.shape, x.strides, x.dtype, data.device_id, data.ptr & 15)
        elif kind is _numpy_array:
            key += (x.shape, x.strides, x.dtype)
        elif kind not in HANDLERS and (x is None or isinstance(x, np.generic)):
            key += (kind,)
        else:
            return _apply_with_handler(primitive, operands, params)
    plans = primitive.plans
    plan = plans.get(key)
    if plan is None:
        for unknown in iterate_named_dims(params):  # concrete operands, but a symbolic size
            return unknown.program._record_op(primitive, operands, params)
        plan = make_plan(primitive, operands, params)
        if len(plans) >= MAX_PLANS_PER_PRIMITIVE:
            plans.clear()  # unlike evicting one entry, this needs no lock or bookkeeping on a hit
        plans[key] = plan
    return plan(*operands)


def find_handler(value: object) -> Handler | None:
    kind = type(value)
    if kind not in HANDLERS:
        for base in kind.__mro__:
            if adapter := _ADAPTERS.get(base.__module__.partition(".")[0]):
                importlib.import_module(adapter)
            if base in HANDLERS:
                HANDLERS[kind] = HANDLERS[base]
                break
    return HANDLERS.get(kind)


def is_operand(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_cupy(value) or find_handler(value) is not None


def validate_operand(value: Any, name: str) -> Array:
    """`value` as a type that `apply` takes, or a TypeError that calls it `name`."""
    global _cupy_array
    kind = type(value)
    if kind is _cupy_array or kind is _numpy_array or kind in HANDLERS:
        return value
    if isinstance(value, np.ndarray | np.generic):
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask cuops would ignore; fill it")
        return np.asarray(value)
    if is_cupy(value):
        _cupy_array = importlib.import_module("cupy").ndarray
        return value if kind is _cupy_array else value.view(type=_cupy_array)
    if find_handler(value):
        return value
    raise TypeError(f"{name} must be an array or a tensor, not {kind.__name__}")


def unwrap_operand(value: Array) -> Array:
    """The innermost operand: a NumPy or CuPy array, unless the value is symbolic or lazy."""
    handler = HANDLERS.get(type(value))
    return handler.unwrap_operand(value) if handler else value


def is_concrete(value: Array) -> bool:
    handler = HANDLERS.get(type(value))
    return handler is None or handler.is_concrete(value)


def is_lazy(value: Array) -> bool:
    handler = HANDLERS.get(type(value))
    return handler is not None and handler.priority is Priority.DASK


def is_torch_tensor(value: Array) -> bool:
    handler = HANDLERS.get(type(value))
    return handler is not None and handler.priority is Priority.TORCH


def requires_grad(value: Array) -> bool:
    handler = HANDLERS.get(type(value))
    return handler is not None and handler.requires_grad(value)


def prefers_determinism(value: Array) -> bool:
    handler = HANDLERS.get(type(value))
    return handler is not None and handler.prefers_determinism()


def get_concrete_array(value: Array, name: str) -> Array:
    """The NumPy or CuPy array behind an operand whose values Python needs, for reading only."""
    array = unwrap_operand(validate_operand(value, name))
    if type(array) in HANDLERS:
        raise TypeError(f"cuops needs the value of {name} now, but it is symbolic or lazy")
    if trace := active_trace.get():
        trace.record_read(value)
    return array


def get_operand_device(value: Array) -> int:
    """An operand's device; the CPU if it is symbolic or lazy."""
    handler = HANDLERS.get(type(value))
    return handler.get_device_id(value) if handler else get_device_id(value)


def use_operand_stream(value: Array) -> AbstractContextManager[object]:
    """A context in which CuPy uses the device and stream on which ops on `value` run."""
    handler = HANDLERS.get(type(value))
    return handler.use_stream(value) if handler else _use_array_device(value)


def _use_array_device(array: Array) -> AbstractContextManager[object]:
    return type(array.device)(array.device.id) if is_cupy(array) else nullcontext()


def _apply_with_handler(
    primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
) -> tuple[Array, ...]:
    chosen = None
    for x in operands:
        if (kind := type(x)) in HANDLERS:
            handler = HANDLERS[kind]
            if not chosen or (handler is not chosen and handler.priority > chosen.priority):
                chosen = handler
    if chosen:
        return chosen.apply_primitive(primitive, operands, params)
    name = f"an operand of {primitive.name}"
    validated = [
        x if x is None or isinstance(x, np.generic) else validate_operand(x, name) for x in operands
    ]
    return apply(primitive, validated, params)
