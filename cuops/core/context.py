"""Per-thread state: whether gradients are recorded, and the active trace."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Protocol


class Tracer(Protocol):
    """What `jit.to_static` must be told while it traces a function."""

    calls_grad: bool
    default_device: int | None  # set if the function used the default device

    def get_symbol(self, tensor: Any) -> Any:
        """The symbol that stands for a `Tensor` in the recorded program."""

    def record_read(self, value: object, *, exposes: bool = False) -> None:
        """Python has read the values of an operand; if `exposes`, it can also write them."""

    def record_update(self, tensor: Any) -> None:
        """A `Tensor` is about to be updated in place."""

    def record_call(self, primitive: Any, params: tuple[Any, ...]) -> tuple[Any, ...]:
        """Record a primitive with no operands, which must run again on each call."""


grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)
active_trace: ContextVar[Tracer | None] = ContextVar("active_trace", default=None)


class override_context[T]:
    """Gives a context variable a value for one `with` block."""

    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable = variable
        self._value = value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *_: object) -> None:
        self._variable.reset(self._token)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """A `with` block, or a decorator, inside which this thread records no gradients.

    Example:
        >>> p = cuops.to_tensor([1.0], stop_gradient=False)
        >>> with cuops.no_grad():
        ...     p -= 0.5
        >>> p.tolist(), p.stop_gradient
        ([0.5], False)
    """
    with override_context(grad_enabled, False):
        yield
