"""`grad`: gradients as values."""

from collections.abc import Sequence
from typing import Any

from cuops.autograd.tape import backpropagate, separate_grad
from cuops.autograd.tensor import Tensor, get_payload, make_seed
from cuops.core.context import active_trace, grad_enabled, override_context
from cuops.core.ownership import get_allocation_id
from cuops.core.types import Operand


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Operand | Sequence[Operand | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> list[Any]:
    """The gradients of `outputs` with respect to `inputs`. No tensor's `grad` changes.

    Args:
        outputs: A tensor or a list of tensors.
        inputs: A tensor or a list of tensors, leaves or not.
        grad_outputs: The gradient of each output; by default ones.
        retain_graph: Whether to keep the saved values; by default `create_graph`.
        create_graph: Whether the results can be differentiated again.
        allow_unused: Whether an input that no output depends on gives None.

    Returns:
        A list with a `Tensor` for each input.

    Raises:
        ValueError: No output depends on an input, and `allow_unused` is false.
        RuntimeError: An earlier pass freed the saved values.

    Example:
        >>> x = cuops.to_tensor([2.0], stop_gradient=False)
        >>> (slope,) = cuops.grad(x**3, x, create_graph=True)
        >>> slope.tolist(), cuops.grad(slope, x)[0].tolist()
        ([12.0], [12.0])
    """
    outputs = _as_tensor_list(outputs, "outputs")
    inputs = _as_tensor_list(inputs, "inputs")
    weights = [None] * len(outputs) if grad_outputs is None else _as_list(grad_outputs)
    if len(weights) != len(outputs):
        raise ValueError(f"there are {len(outputs)} outputs, but {len(weights)} grad_outputs")
    if trace := active_trace.get():
        trace.calls_grad = True
    with override_context(grad_enabled, bool(create_graph)):
        seeds = [(y.edge, make_seed(y, w)) for y, w in zip(outputs, weights, strict=True) if y.edge]
        if not create_graph:
            seeds = [(edge, get_payload(seed)) for edge, seed in seeds]
        found = backpropagate(
            seeds,
            {x.edge for x in inputs if x.edge},
            retain_graph=create_graph if retain_graph is None else retain_graph,
            make_tensor=Tensor if create_graph else None,
        )
        for k, x in enumerate(inputs):
            if x.edge not in found and not allow_unused:
                reason = "no output depends on it" if x.edge else "it has stop_gradient=True"
                raise ValueError(
                    f"inputs[{k}] has no gradient: {reason}; allow_unused=True gives None"
                )
        allocations = {get_allocation_id(seed) for _, seed in seeds}
        return [
            _wrap_grad(separate_grad(found[x.edge], allocations)) if x.edge in found else None
            for x in inputs
        ]


def _wrap_grad(grad: Any) -> Tensor:
    """A new tensor, which is a view of no other."""
    if isinstance(grad, Tensor):
        return Tensor(grad.payload, grad.edge, grad.storage)
    return Tensor(grad)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _as_tensor_list(value: Any, name: str) -> list[Tensor]:
    tensors = _as_list(value)
    for item in tensors:
        if not isinstance(item, Tensor):
            raise TypeError(f"{name} must be Tensors, not {type(item).__name__}")
    return tensors
