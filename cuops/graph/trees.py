"""Taking arrays out of nested tuples, lists and dicts, and putting others back."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from cuops.core.dispatch import is_operand
from cuops.core.spec import Array


def flatten_tree(value: Any, leaves: list[Array], objects: list[object] | None = None) -> Any:
    """Append the arrays and tensors to `leaves`, and return the rest as a comparable structure.

    With `objects`, every other leaf is appended to it, and the structure does not keep alive one
    that is equal only to itself.
    """
    kind = type(value)
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return kind, tuple([flatten_tree(item, leaves, objects) for item in value])
    if kind is dict or kind is OrderedDict:
        return kind, tuple([(k, flatten_tree(item, leaves, objects)) for k, item in value.items()])
    if is_operand(value):
        leaves.append(value)
        return None
    if objects is not None:
        objects.append(value)
        if kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
            return "weak", weakref.ref(value)
    # The type tells 1 from True, and the text 0.0 from -0.0.
    return "constant", value, kind, repr(value) if isinstance(value, float) else None


def unflatten_tree(structure: Any, leaves: Iterator[Array]) -> Any:
    if structure is None:
        return next(leaves)
    kind, content = structure[:2]
    if kind == "constant":
        return content
    if kind == "weak":
        return content()
    if kind is dict or kind is OrderedDict:
        return kind([(key, unflatten_tree(item, leaves)) for key, item in content])
    items = [unflatten_tree(item, leaves) for item in content]
    return kind(items) if kind is tuple or kind is list else kind._make(items)


def has_expired(structure: Any) -> bool:
    """Whether an object in a structure has died, so that no later structure can equal it."""
    if type(structure) is not tuple:
        return type(structure) is weakref.ref and structure() is None
    return any(map(has_expired, structure))
