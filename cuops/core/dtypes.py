"""The supported dtypes and the rules that relate them."""

import functools
from typing import Any

import numpy as np

type DType = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int32 = np.dtype(np.int32)
int64 = np.dtype(np.int64)
uint64 = np.dtype(np.uint64)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)
complex64 = np.dtype(np.complex64)
complex128 = np.dtype(np.complex128)

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_MAX_ITEMSIZES = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}


def load_bfloat16() -> DType:
    """The bfloat16 dtype. Importing ml_dtypes takes longer than NumPy, so it is deferred."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


@functools.cache
def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


@functools.cache
def is_inexact(dtype: DType) -> bool:
    """Whether values of this dtype can carry a gradient."""
    return dtype.kind in "fc" or is_bfloat16(dtype)


@functools.lru_cache(maxsize=256)
def as_dtype(dtype: Any) -> DType:
    """The native NumPy dtype for a name, a scalar type, or a NumPy or PyTorch dtype."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, int):
        raise TypeError(f"{dtype!r} was passed as the dtype argument, but is not a dtype")
    result = load_bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    builtin = result.type.__module__ == "numpy" and result.itemsize <= _MAX_ITEMSIZES.get(
        result.kind, -1
    )
    if not builtin and not is_bfloat16(result):
        raise TypeError(
            f"cuops does not support dtype {result}: use bool, an integer, float16, bfloat16, "
            "float32, float64, complex64 or complex128"
        )
    return result if result.isnative else result.newbyteorder("=")


def get_dtype(operand: Any) -> DType:
    """The NumPy dtype of any operand, PyTorch tensors included."""
    return as_dtype(operand.dtype)


def get_unsigned_dtype(dtype: DType) -> DType:
    """The unsigned integer dtype that holds the bits of a real dtype."""
    return _UNSIGNED[dtype.itemsize]


def get_real_dtype(dtype: DType) -> DType:
    """The dtype of each part of a complex dtype; any other dtype is itself."""
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


def widen_dtype(dtype: DType) -> DType:
    """float32 for the two half types; any other dtype is itself."""
    return float32 if dtype.itemsize == 2 and is_float(dtype) else dtype


@functools.cache
def get_sum_dtype(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) or dtype == uint64 else int64


def get_mean_dtype(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else float64


@functools.lru_cache(maxsize=256)
def promote_dtypes(first: DType, second: DType) -> DType:
    """NumPy's promotion, with bfloat16 treated as a half type that float16 cannot hold."""
    if first == second:
        return first
    if not is_bfloat16(first) and not is_bfloat16(second):
        return np.promote_types(first, second)
    half, other = (first, second) if is_bfloat16(first) else (second, first)
    return half if other.itemsize == 1 else np.promote_types(float32, other)


def can_cast(source: DType, target: DType) -> bool:
    """NumPy's `same_kind` rule, with bfloat16 counted as a float."""
    source, target = widen_dtype(source), widen_dtype(target)
    return np.can_cast(source, target, "same_kind")
