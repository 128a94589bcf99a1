"""What TorchDynamo traces instead of a public op.

The op becomes one node of the graph. AOTAutograd later runs it on fake tensors, which records its
operators.
"""

import inspect
import itertools
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cuops.interop.dynamo_hooks import HOOKED_FUNCTIONS
from cuops.interop.torch.handler import convert_to_tensor
from cuops.interop.torch.segments import TracedSegments, list_fields
from cuops.ops.segment.descriptor import Segments

_SEGMENTS_TAG = "cuops.Segments"
_EXTENT_PARAMETERS = ("k", "shape", "dim_size")  # a change of these does not recompile


def trace_op(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call_op(index, *map(_encode_argument, args), **_encode_keywords(kwargs))


def trace_constructor(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Segments:
    count = args[1] if len(args) > 1 else kwargs.get("num_segments")
    if HOOKED_FUNCTIONS[index] is Segments.from_ids and count is None:
        torch._dynamo.graph_break(msg="cuops needs num_segments for ids that are being traced")
    encoded = _build_segments(index, *map(_encode_argument, args), **_encode_keywords(kwargs))
    return TracedSegments(*[x if x is None or x.ndim == 1 else x.shape[0] for x in encoded])


def _encode_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: _encode_argument(value) for name, value in kwargs.items()}


def _encode_argument(value: Any) -> Any:
    if isinstance(value, Segments):
        return (_SEGMENTS_TAG, *map(_encode_argument, list_fields(value)))
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def _decode_argument(value: Any) -> Any:
    is_tagged = isinstance(value, tuple) and value and isinstance(value[0], str)
    return Segments(*value[1:]) if is_tagged and value[0] == _SEGMENTS_TAG else value


@torch.compiler.allow_in_graph
def _call_op(index: int, /, *args: Any, **kwargs: Any) -> Any:
    function = HOOKED_FUNCTIONS[index]
    names = itertools.chain(inspect.signature(function).parameters, itertools.repeat(""))
    keywords = {name: _decode_option(name, value) for name, value in kwargs.items()}
    return function(*map(_decode_option, names, args), **keywords)


def _decode_option(name: str, value: Any) -> Any:
    return value if name in _EXTENT_PARAMETERS else _specialize(_decode_argument(value))


def _specialize(value: Any) -> Any:
    """Replace symbolic numbers, which `dynamic=True` makes even of options, by their values."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_specialize, value))
    return guard_scalar(value) if isinstance(value, torch.SymInt | torch.SymFloat) else value


@torch.compiler.allow_in_graph
def _build_segments(index: int, /, *args: Any, **kwargs: Any) -> list[torch.Tensor | None]:
    """A node can return only tensors, so an int field is the first extent of an empty matrix."""
    fields = list_fields(HOOKED_FUNCTIONS[index](*args, **kwargs))
    return [
        torch.empty(x + 0, 0) if isinstance(x, int | torch.SymInt) else convert_to_tensor(x)
        for x in fields
    ]
