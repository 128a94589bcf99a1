"""A primitive's operands and params, in the three argument types of its PyTorch operator.

Tensors and symbolic sizes go in two lists, and everything else in one JSON string.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import torch

from cuops.core.dtypes import as_dtype
from cuops.core.spec import Array

SCHEMA = "(Tensor[] tensors, SymInt[] sizes, str signature) -> Tensor[]"


def encode_call(
    operands: Sequence[Array], params: tuple[Any, ...]
) -> tuple[list[torch.Tensor], list[int], str]:
    tensors: list[torch.Tensor] = []
    sizes: list[int] = []

    def encode_value(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return {"tensor": None}
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return {"size": None}
        if isinstance(value, np.generic):
            return {"scalar": [value.dtype.name, value.tobytes().hex()]}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, StrEnum):
            return {"enum": [type(value).__name__, value.value]}
        return list(map(encode_value, value)) if isinstance(value, tuple) else value

    return tensors, sizes, json.dumps(encode_value((tuple(operands), params)))


def decode_call(
    tensors: Sequence[torch.Tensor], sizes: Sequence[int], signature: str
) -> tuple[tuple[Array, ...], tuple[Any, ...]]:
    return _fill_template(_parse_signature(signature), {_TENSOR: iter(tensors), _SIZE: iter(sizes)})


class _Placeholder:
    pass


_TENSOR = _Placeholder()
_SIZE = _Placeholder()


@functools.lru_cache(maxsize=1024)
def _parse_signature(signature: str) -> Any:
    return json.loads(signature, object_hook=_decode_object)


def _decode_object(encoded: dict[str, Any]) -> Any:
    match encoded:
        case {"scalar": [dtype, text]}:
            return np.frombuffer(bytes.fromhex(text), as_dtype(dtype))[0]
        case {"dtype": name}:
            return as_dtype(name)
        case {"enum": [name, value]}:
            classes = [
                cls for cls in StrEnum.__subclasses__() if cls.__module__.startswith("cuops.")
            ]
            return next(cls for cls in classes if cls.__name__ == name)(value)
    return _TENSOR if "tensor" in encoded else _SIZE


def _fill_template(template: Any, sources: dict[_Placeholder, Iterator[Any]]) -> Any:
    if type(template) is list:
        return tuple([_fill_template(item, sources) for item in template])
    return next(sources[template]) if type(template) is _Placeholder else template
