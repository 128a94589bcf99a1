"""Making TorchDynamo treat each public op as one call, without importing PyTorch.

Dynamo would otherwise trace the NumPy path as if it were PyTorch code. It inlines a function's
`_torchdynamo_inline` attribute instead of the function, and runs any import that it meets there.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cuops.ops.segment.descriptor import Segments

# Graphs refer to an op by its index here.
HOOKED_FUNCTIONS: list[Callable[..., Any]] = []


class _UninheritedAttributes(dict[str, Any]):
    """Hides the hooks from `functools.wraps`. Dynamo would skip a wrapper that inherited them."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if not name.startswith("_torchdynamo"))

    def keys(self) -> Any:
        return dict.fromkeys(iter(self)).keys()


def add_dynamo_hooks(objects: Iterable[Any]) -> None:
    """Hook the ops among `objects`."""
    ops = [each for each in objects if inspect.isfunction(each)]
    for function in ops:
        if function.__module__.startswith(("cuops.ops.", "cuops.compat", "cuops.torch_scatter")):
            _add_hook(function, is_constructor=False)


def _add_segments_hooks() -> None:
    for constructor in (Segments.from_offsets, Segments.from_lengths, Segments.from_ids):
        _add_hook(constructor, is_constructor=True)
    for name in ("offsets", "lengths", "ids"):
        _add_hook(vars(Segments)[name].fget, is_constructor=False)
    # The number of keys depends on the values, so this call breaks the graph.
    HOOKED_FUNCTIONS.append(Segments.from_keys)
    vars(Segments.from_keys)["_torchdynamo_disable"] = True


def _add_hook(function: Any, *, is_constructor: bool) -> None:
    index = len(HOOKED_FUNCTIONS)
    HOOKED_FUNCTIONS.append(function)

    def call_from_dynamo(*args: Any, **kwargs: Any) -> Any:
        from cuops.interop.torch import dynamo

        if is_constructor:
            return dynamo.trace_constructor(index, args, kwargs)
        return dynamo.trace_op(index, args, kwargs)

    def call_op(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    function.__dict__ = _UninheritedAttributes(vars(function))
    function._torchdynamo_inline = call_from_dynamo
    # `torch.compile(op)` compiles this caller instead. Dynamo keeps one cache per code object.
    call_op.__code__ = call_op.__code__.replace(co_name=function.__name__)
    function._torchdynamo_orig_callable = call_op
    function._torchdynamo_wrapper_id = id(function)


_add_segments_hooks()
