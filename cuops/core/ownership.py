"""Which allocation an array uses, and whether user code could write into it."""

import weakref

import numpy as np

from cuops.core.arrays import is_cupy
from cuops.core.dispatch import unwrap_operand
from cuops.core.spec import Array

# An entry dies with its array, so before any other array can get that memory.
_frozen: weakref.WeakValueDictionary[int | None, Array] = weakref.WeakValueDictionary()


def get_allocation_id(x: Array) -> int | None:
    """A number that all views of one allocation share; None for a symbolic or lazy operand."""
    array = unwrap_operand(x)
    if is_cupy(array):
        return array.data.mem.ptr
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return id(array) if isinstance(array, np.ndarray) else None


def freeze_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Declare that these arrays are private to cuops, which will never change them."""
    for array in arrays:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
        if (allocation := get_allocation_id(array)) is not None:
            _frozen[allocation] = array
    return arrays


def is_mutable(x: Array) -> bool:
    """Whether `x` is a NumPy or CuPy array that is not a view of a frozen one."""
    if is_cupy(x):
        return x.data.mem.ptr not in _frozen
    return type(x) is np.ndarray and get_allocation_id(x) not in _frozen
