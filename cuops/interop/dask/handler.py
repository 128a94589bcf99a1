"""The handler for Dask arrays, and the rule that each primitive has for them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from cuops.core.dispatch import HANDLERS, Handler, Priority
from cuops.core.dtypes import get_dtype
from cuops.core.primitive import PRIMITIVES, Primitive
from cuops.core.spec import Array, Shape, Spec
from cuops.interop.dask import blockwise, reduce, scatter, segment_ops
from cuops.interop.dask.shape import as_lazy, broadcast_array, make_constant, reshape_array
from cuops.ops.fill import FULL
from cuops.ops.gather import GATHER
from cuops.ops.reduce.arg_reduce import ARG_REDUCE
from cuops.ops.reduce.values import AMINMAX, REDUCE_EXTREMUM, REDUCE_SUM
from cuops.ops.scatter import DETERMINISTIC_SCATTER, SCATTER
from cuops.ops.segment.scan import SEGMENT_SCAN
from cuops.ops.segment.softmax import SEGMENT_LOG_SOFTMAX, SEGMENT_LOGSUMEXP, SEGMENT_SOFTMAX
from cuops.ops.segment.validation import CHECK_IDS
from cuops.ops.shape import BROADCAST_TO, CONCAT, RESHAPE, SLICE, TRANSPOSE, Bounds
from cuops.ops.sort.axis import SORT
from cuops.ops.sort.quantile import SEGMENT_QUANTILE
from cuops.ops.sort.segmented import SEGMENT_SORT
from cuops.ops.topk.axis import TOPK
from cuops.ops.topk.segmented import SEGMENT_TOPK

# Takes the primitive, its results' specs, the operands and the params.
type Rule = Callable[..., Sequence[Array]]


class DaskHandler(Handler):
    priority = Priority.DASK

    def apply_primitive(
        self, primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
    ) -> tuple[Array, ...]:
        arrays = [_convert_operand(x) for x in operands]
        if primitive not in _RULES:
            raise TypeError(
                f"{primitive.name} has no rule for Dask arrays; use map_blocks or compute"
            )
        operand_specs = [None if x is None else Spec(x.shape, get_dtype(x)) for x in operands]
        specs = primitive.infer(*operand_specs, *params)
        if all(0 in spec.shape for spec in specs):
            like = next(x for x in operands if isinstance(x, da.Array))
            return tuple(_make_empty(spec, like) for spec in specs)
        return tuple(_RULES[primitive](primitive, specs, *arrays, *params))

    def run_chunked(self, op_name: str, *args: Any, **kwargs: Any) -> Any:
        x, *others = args
        return _SEGMENT_OPS[op_name](_convert_operand(x), *others, **kwargs)


def _convert_operand(x: Array) -> Array:
    if type(x) in HANDLERS and not isinstance(x, da.Array):
        raise TypeError(f"a Dask array cannot be mixed with a {type(x).__name__}")
    return x if x is None or isinstance(x, np.generic) else as_lazy(x)


def _make_empty(spec: Spec, like: Array) -> Array:
    return make_constant(spec.dtype.type(0), tuple((extent,) for extent in spec.shape), like)


def _fill_array(like: Array, value: np.generic, shape: Shape, is_view: bool) -> Array:
    chunks = like.chunks if shape == like.shape else tuple((extent,) for extent in shape)
    return make_constant(value, chunks, like)


def _slice_array(x: Array, bounds: Bounds) -> Array:
    return x[tuple(itertools.starmap(slice, bounds))]


def _make_rule(function: Callable[..., Array]) -> Rule:
    return lambda primitive, specs, *args: [function(*args)]


_SEGMENT_OPS: dict[str, Callable[..., Any]] = {
    "reduce": segment_ops.reduce_segments,
    "arg_reduce": segment_ops.arg_reduce_segments,
    "expand": segment_ops.expand_segments,
}
_WHOLE_SEGMENT_PRIMITIVES = [
    SEGMENT_SOFTMAX,
    SEGMENT_LOG_SOFTMAX,
    SEGMENT_LOGSUMEXP,
    SEGMENT_SCAN,
    SEGMENT_SORT,
    SEGMENT_TOPK,
    SEGMENT_QUANTILE,
]
_RULES: dict[Primitive, Rule] = {
    **{each: blockwise.map_elementwise for each in PRIMITIVES.values() if each.is_elementwise},
    **dict.fromkeys(_WHOLE_SEGMENT_PRIMITIVES, blockwise.map_whole_segments),
    RESHAPE: lambda primitive, specs, x, shape: [reshape_array(x, specs[0].shape)],
    TRANSPOSE: _make_rule(da.Array.transpose),
    BROADCAST_TO: _make_rule(broadcast_array),
    SLICE: _make_rule(_slice_array),
    CONCAT: lambda primitive, specs, *args: [da.concatenate(args[:-1], args[-1])],
    FULL: _make_rule(_fill_array),
    GATHER: blockwise.map_gather,
    SORT: blockwise.map_sort,
    CHECK_IDS: blockwise.map_check_ids,
    TOPK: reduce.reduce_topk,
    REDUCE_SUM: reduce.reduce_sum,
    REDUCE_EXTREMUM: reduce.reduce_extremum,
    AMINMAX: reduce.reduce_min_and_max,
    ARG_REDUCE: reduce.reduce_with_index,
    SCATTER: scatter.reduce_scatter,
    DETERMINISTIC_SCATTER: scatter.reduce_scatter,
}
