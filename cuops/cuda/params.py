"""Kernel argument structs and C++ constants that Python mirrors.

CUDA does not check kernel arguments, so each declaration records a `static_assert` condition, and
the compile test checks every one against the C++ source.
"""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from cuops.core.integer_math import ceil_div

# The conditions to check, by the `cuda_src` file that declares their C++ names.
STATIC_ASSERTIONS: defaultdict[str, set[str]] = defaultdict(set)


class ArrayField(NamedTuple):
    """A fixed-size array member of a struct."""

    element: "Struct | type[np.generic]"
    length: int


class Struct:
    """The layout of the C++ struct `cpp_type` in `file`, with its fields in declaration order.

    A struct template is mirrored by a cached function that returns a `Struct`.
    """

    def __init__(
        self, file: str, cpp_type: str, /, **fields: "Struct | ArrayField | type[np.generic]"
    ) -> None:
        self.cpp_type = cpp_type
        members = [(name, _get_field_dtype(field)) for name, field in fields.items()]
        self.dtype = np.dtype(members, align=True)
        mirror_constant(file, f"sizeof({cpp_type})", self.dtype.itemsize)
        for name, (dtype, offset, *_) in (self.dtype.fields or {}).items():
            mirror_constant(file, f"OFFSET_OF({name}, {cpp_type})", offset)
            mirror_constant(file, f"sizeof({cpp_type}::{name})", dtype.itemsize)

    def pack(self, **values: object) -> np.void:
        """A kernel argument. Nested structs are given packed, and arrays as sequences.

        A missing field, an unknown field and an integer out of its field's range all raise.
        """
        if values.keys() != set(self.dtype.names or ()):
            raise TypeError(f"{self.cpp_type} has the fields {self.dtype.names}, got {[*values]}")
        record = np.zeros((), self.dtype)
        for name, value in values.items():
            dtype = self.dtype[name]
            if dtype.base.names:
                parts: Any = value if isinstance(value, list | tuple) else [value]
                value = np.frombuffer(b"".join(map(bytes, parts)), dtype.base).reshape(dtype.shape)
            record[name] = value
        return np.void(record.tobytes())


def mirror_constant(file: str, expression: str, value: int) -> int:
    """Return `value`, and record that the C++ constant `expression` in `file` must equal it."""
    STATIC_ASSERTIONS[file].add(f"({expression}) == {int(value)}")
    return value


def _get_field_dtype(field: Struct | ArrayField | type[np.generic]) -> np.dtype:
    if isinstance(field, ArrayField):
        return np.dtype((_get_field_dtype(field.element), (field.length,)))
    return field.dtype if isinstance(field, Struct) else np.dtype(field)


FAST_DIVISOR_32 = Struct("thread/fast_divisor.cuh", "FastDivisor<u32>", reciprocal=np.uint32)
FAST_DIVISOR_64 = Struct(
    "thread/fast_divisor.cuh", "FastDivisor<u64>", reciprocal=np.uint64, shift=np.uint32
)


@functools.lru_cache(maxsize=256)
def pack_fast_divisor(divisor: int, *, bits: int = 32) -> np.void:
    """A `FastDivisor<u32>`, or a `FastDivisor<u64>` for `bits=64`."""
    if bits == 32:
        return FAST_DIVISOR_32.pack(reciprocal=ceil_div(2**31, divisor))
    shift = (divisor - 1).bit_length() - 1
    return FAST_DIVISOR_64.pack(reciprocal=ceil_div(1 << (64 + shift), divisor), shift=shift)
