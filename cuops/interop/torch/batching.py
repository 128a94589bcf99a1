"""The `vmap` rule of every operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cuops.core.primitive import Primitive
from cuops.core.spec import Array
from cuops.ops import gather
from cuops.ops.reduce import values
from cuops.ops.reduce.arg_reduce import ARG_REDUCE
from cuops.ops.scatter import primitives as scatter
from cuops.ops.sort.axis import SORT
from cuops.ops.topk.axis import TOPK

type Call = Callable[[Sequence[Array], tuple[Any, ...]], Sequence[torch.Tensor]]

# Primitives that treat every other axis as a batch axis, and the index of their axis param.
_AXIS_PARAMS = {
    **dict.fromkeys([values.REDUCE_SUM, values.REDUCE_EXTREMUM, ARG_REDUCE, TOPK], 1),
    **dict.fromkeys([values.AMINMAX, values.EXTREMUM_GRAD, SORT], 0),
    **dict.fromkeys([gather.GATHER, gather.SCATTER_UNIQUE, scatter.SCATTER_EXTREMUM_GRAD], 0),
    **dict.fromkeys([scatter.SCATTER, scatter.DETERMINISTIC_SCATTER], 0),
    **dict.fromkeys([scatter.SCATTER_MEAN_WITH_COUNTS, scatter.SCATTER_EXTREMUM_X_GRAD], 0),
}


def run_batched(
    primitive: Primitive,
    call: Call,
    operands: Sequence[Array],
    params: tuple[Any, ...],
    is_batched: Sequence[bool],
    batch_size: int,
) -> list[torch.Tensor]:
    """Batched operands and all results have the batch as axis 0."""
    pairs = list(zip(operands, is_batched, strict=True))
    if primitive.is_elementwise:
        rank = max(x.ndim - 1 if has_batch else x.ndim for x, has_batch in pairs)
        padded = [x[:, *[None] * (rank + 1 - x.ndim)] if has_batch else x for x, has_batch in pairs]
        return list(call(padded, params))
    index = _AXIS_PARAMS.get(primitive)
    # A flat index would count the batch axis too.
    if index is not None and not (primitive is ARG_REDUCE and len(params[index]) > 1):
        axis = params[index]
        shifted = tuple(k + 1 for k in axis) if isinstance(axis, tuple) else axis + 1
        expanded = [
            x if has_batch or x is None else x.expand(batch_size, *x.shape)
            for x, has_batch in pairs
        ]
        return list(call(expanded, (*params[:index], shifted, *params[index + 1 :])))
    samples = [
        call([x[k] if has_batch else x for x, has_batch in pairs], params)
        for k in range(batch_size)
    ]
    return [torch.stack(results) for results in zip(*samples, strict=True)]
