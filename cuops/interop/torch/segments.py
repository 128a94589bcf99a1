"""`Segments` as tensors and sizes, the values that PyTorch's tracers can carry."""

from typing import Any

import torch
from torch.utils import _pytree

from cuops.interop.torch.handler import convert_to_tensor
from cuops.ops.segment.descriptor import Segments

# Where `list_fields` puts the offsets and the ids.
_OFFSETS_FIELD = 2
_IDS_FIELD = 3


class TracedSegments(Segments):
    """A `Segments` over tensors. Construction only stores them, which any tracer can follow."""

    def __init__(self, *fields: Any) -> None:
        self.num_segments = fields[0]
        self.num_rows = fields[1]
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_fields" not in vars(self) or "_cache" in vars(self):
            raise AttributeError(name)
        Segments.__init__(self, *self._fields)
        return getattr(self, name)


def list_fields(segments: Segments) -> tuple[Any, ...]:
    """The constructor's arguments, with the description in the array type it was built from."""
    if hasattr(segments, "_fields"):
        return segments._fields
    description = segments._foreign_description
    return (
        segments.num_segments,
        segments.num_rows,
        *((description, None) if segments._ids is None else (None, description)),
        segments._kept_row_count,
        segments._is_partial,
    )


def _flatten_segments(segments: Segments) -> tuple[list[Any], Any]:
    fields = list(list_fields(segments))
    index = _OFFSETS_FIELD if fields[_IDS_FIELD] is None else _IDS_FIELD
    description = fields.pop(index)
    if not hasattr(segments, "_fields") and not isinstance(description, torch.Tensor):
        description = convert_to_tensor(description)
    return [description], [index, *fields]


def _unflatten_segments(leaves: Any, context: Any) -> Segments:
    index, *fields = context
    fields[index:index] = leaves
    if torch.compiler.is_dynamo_compiling():
        return TracedSegments(*fields)
    # `torch.export` compares types, and also rebuilds the tree around leaves that are not tensors.
    is_usable = isinstance(fields[index], torch.Tensor)
    segments = Segments(*fields) if is_usable else Segments.__new__(Segments)
    vars(segments)["_fields"] = tuple(fields)
    return segments


def _flatten_with_keys(segments: Segments) -> tuple[list[Any], Any]:
    leaves, context = _flatten_segments(segments)
    return [(_pytree.GetAttrKey("_foreign_description"), leaves[0])], context


for _class in (Segments, TracedSegments):
    _pytree.register_pytree_node(
        _class,
        _flatten_segments,
        _unflatten_segments,
        serialized_type_name=f"cuops.{_class.__name__}",
        flatten_with_keys_fn=_flatten_with_keys,
    )
