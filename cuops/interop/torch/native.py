"""Primitives that PyTorch computes itself.

It must make views, to see an in-place change through them. Its arithmetic follows autocast, and
its compiler fuses it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cuops.core.primitive import Primitive
from cuops.core.spec import Array
from cuops.interop.torch.memory import get_torch_dtype
from cuops.ops import cast, fill, shape
from cuops.ops.elementwise import arithmetic
from cuops.ops.matmul import MATMUL
from cuops.ops.segment.validation import CHECK_ROWS

# PyTorch lacks most arithmetic on the wider unsigned types, and orders no complex numbers.
_ARITHMETIC_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_ARITHMETIC_DTYPES |= {torch.bool, torch.int32, torch.int64}


def _fill_tensor(like: Any, value: np.generic, size: Any, is_view: bool) -> torch.Tensor:
    options = {"dtype": get_torch_dtype(value.dtype), "device": like.device}
    result = torch.full(() if is_view else size, value.item(), **options)
    return result.expand(size) if is_view else result


def _make_iota(like: Any, size: Any, start: int) -> torch.Tensor:
    return torch.arange(start, start + math.prod(size), device=like.device).reshape(size)


def _make_extent(like: Any, extent: int, dtype: np.dtype) -> torch.Tensor:
    return torch.full((), extent, dtype=get_torch_dtype(dtype), device=like.device)


# These take every dtype. Their first operand is a tensor.
STRUCTURAL_FUNCTIONS: dict[Primitive, Callable[..., torch.Tensor]] = {
    shape.RESHAPE: torch.reshape,
    shape.TRANSPOSE: torch.permute,
    shape.BROADCAST_TO: torch.broadcast_to,
    shape.SUM_TO: lambda x, size: x.sum_to_size(size),
    shape.SLICE: lambda x, bounds: x[shape.make_slice_key(bounds)],
    cast.ASTYPE: lambda x, dtype: x.to(get_torch_dtype(dtype)),
    fill.FULL: _fill_tensor,
    fill.IOTA: _make_iota,
    fill.EXTENT: _make_extent,
    CHECK_ROWS: lambda x, rows: x,  # the shape rule is its whole job
}
_ARITHMETIC_FUNCTIONS: dict[Primitive, Callable[..., torch.Tensor]] = {
    arithmetic.ADD: operator.add,
    arithmetic.SUBTRACT: operator.sub,
    arithmetic.MULTIPLY: operator.mul,
    arithmetic.DIVIDE: operator.truediv,
    arithmetic.NEGATIVE: operator.neg,
    arithmetic.EXP: torch.exp,
    arithmetic.LOG: torch.log,
    arithmetic.SQRT: torch.sqrt,
    arithmetic.WHERE: torch.where,
    arithmetic.COMPARISONS["equal"]: operator.eq,
    arithmetic.COMPARISONS["not_equal"]: operator.ne,
    arithmetic.COMPARISONS["less"]: operator.lt,
    arithmetic.BITWISE["bitwise_and"]: operator.and_,
    MATMUL: torch.matmul,
}


def find_native_function(
    primitive: Primitive, operands: Sequence[Array]
) -> Callable[..., torch.Tensor] | None:
    if primitive in STRUCTURAL_FUNCTIONS:
        return STRUCTURAL_FUNCTIONS[primitive]
    function = _ARITHMETIC_FUNCTIONS.get(primitive)
    if function is None:
        return None
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    scalars = [x for x in operands if isinstance(x, np.generic)]
    # A leading number would be rounded to a half type first, or leave the dtype undecided.
    if len(tensors) + len(scalars) < len(operands) or isinstance(operands[-2:][0], np.generic):
        return None
    if any(x.dtype not in _ARITHMETIC_DTYPES or x.device != tensors[0].device for x in tensors):
        return None
    if primitive is MATMUL and not tensors[0].is_floating_point():
        return None
    return lambda *values: function(*[x.item() if isinstance(x, np.generic) else x for x in values])


NATIVE_PRIMITIVES = frozenset([*STRUCTURAL_FUNCTIONS, *_ARITHMETIC_FUNCTIONS])
