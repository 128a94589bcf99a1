"""The types in the signatures of public functions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeVar

import numpy as np

if TYPE_CHECKING:
    import cupy
    import dask.array
    import torch

    from cuops.autograd.tensor import Tensor


class Operand(Protocol):
    """A NumPy, CuPy or Dask array, a `Tensor` or a `torch.Tensor`."""

    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> Any: ...


class DeviceArray(Operand, Protocol):
    """A NumPy or CuPy array."""

    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    @property
    def itemsize(self) -> int: ...


# Results have the array type of the operands. Constraints, unlike a bound, do not claim that they
# also have the same dtype. A missing library is `Any`, and mypy prefers the last match.
ArrayT = TypeVar(
    "ArrayT", "cupy.ndarray", "dask.array.Array", "torch.Tensor", "Tensor", np.ndarray[Any, Any]
)

type Scalar = complex | np.generic
type Axes = SupportsIndex | Sequence[SupportsIndex] | Operand | None
type Indices = Operand | Sequence[Any]
type DTypeLike = str | type | np.dtype[Any] | torch.dtype
