"""Workspace and exact copies."""

import cupy
import numpy as np

from cuops.core.dtypes import get_unsigned_dtype, is_complex
from cuops.core.integer_math import ceil_div
from cuops.core.spec import Array
from cuops.cuda.compiler import active_recorder

_ALIGNMENT = 256


class Workspace:
    """Lays out, at plan time, the one temporary block that a call allocates."""

    def __init__(self) -> None:
        self.nbytes = 0

    def reserve(self, nbytes: int) -> int:
        """The byte offset of a new part; pass `block.ptr + offset` to a kernel."""
        offset = self.nbytes
        self.nbytes += ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT
        return offset

    def allocate(self) -> cupy.cuda.MemoryPointer:
        """Uninitialised memory for the current stream. Hold it until the last launch."""
        return cupy.cuda.alloc(self.nbytes)


def copy_contiguous(x: Array) -> Array:
    """A C-ordered, aligned copy with the same bits."""
    if is_complex(x.dtype):
        return x.copy()
    # As integers, one CuPy kernel serves every dtype of a width and no NaN is rewritten.
    return x.view(get_unsigned_dtype(x.dtype)).copy().view(x.dtype)


def fill_zeros(memory: cupy.cuda.MemoryPointer, nbytes: int) -> None:
    """A memset on the current stream, which a `Recorder` can intercept."""
    if recorder := active_recorder.get():
        recorder.record_memset(memory, nbytes)
    else:
        memory.memset_async(0, nbytes)


def allocate_zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    result = cupy.ndarray(shape, dtype)
    if result.size:
        fill_zeros(result.data, result.nbytes)
    return result
