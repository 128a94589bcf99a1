"""The record that defines an op once for every mode."""

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from cuops.core.spec import Array, Plan, Spec

type Backend = Literal["cpu", "cuda"]
# Takes one `Layout` per operand (None for an absent one), then the params.
type Planner = Callable[..., Plan]

PRIMITIVES: dict[str, "Primitive"] = {}
ALL_OPERANDS = range(sys.maxsize)


class BackwardContext(NamedTuple):
    """The arguments of a gradient rule. Values that it does not save arrive as `Spec`s."""

    grads: Sequence[Array]  # one per result; None if nothing depends on that result
    operands: Sequence[Array]
    results: Sequence[Array]
    needs_grad: Sequence[bool]  # one per operand


@dataclass(frozen=True, eq=False, slots=True)
class Primitive:
    """An op, called through `apply(primitive, operands, params)`.

    Params are hashable and of one type each, since `1 == True` in a cache key.
    """

    name: str
    # The shape rule: a `Spec` per operand and the params in, `Spec`s out. It raises every shape and
    # dtype error.
    infer: Callable[..., tuple[Spec, ...]]
    # A planner that takes `numpy` or `cupy` first, for each back end that registers none.
    generic_planner: Callable[..., Plan] | None = None
    # `vjp(BackwardContext, *params)` gives the leading operands' gradients, using cuops ops alone.
    vjp: Callable[..., Sequence[Array]] | None = None
    # The operands and results whose values `vjp` reads. No others are kept alive.
    saved_operands: Sequence[int] = ()
    saved_results: Sequence[int] = ()
    # Takes the params. Where it returns True the op is linear, and only index operands are saved.
    is_linear: Callable[..., bool] | None = None
    # Whether each of two operands is read only for the other's gradient.
    is_bilinear: bool = False
    # Operands that hold indices, and so may be host arrays beside GPU data.
    index_operands: tuple[int, ...] = ()
    # Takes what `infer` takes. It returns one plan for both back ends if an operand is empty, and
    # otherwise None. Calls whose results are all empty need none, and reach no planner.
    empty_planner: Callable[..., Plan | None] | None = None
    # Whether a CUDA graph can hold its work.
    is_capturable: bool = True
    # Takes the params. Where it returns True, the call synchronizes to check its indices.
    checks_indices: Callable[..., bool] | None = None
    # Whether each output element depends only on the broadcast operands at its own index.
    is_elementwise: bool = False
    # Whether its result may share memory with its first operand.
    may_alias: bool = False
    planners: dict[Backend, Planner] = field(default_factory=dict, repr=False)
    plans: dict[tuple[Any, ...], Plan] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_primitive, (self.name,)

    def __dask_tokenize__(self) -> str:
        # Otherwise Dask would hash every field, and so pickle the plans' loaded kernels.
        return f"cuops.{self.name}"

    def get_saved_indices(self, params: tuple[Any, ...], needs_grad: Sequence[object]) -> list[int]:
        """Which values `vjp` reads, numbering the operands first and then the results."""
        if self.is_linear and self.is_linear(*params):
            return list(self.index_operands)
        if self.is_bilinear:
            return [k for k in (0, 1) if needs_grad[1 - k]]
        count = len(needs_grad)
        return [*self.saved_operands[:count], *[count + k for k in self.saved_results]]

    def get_planner(self, backend: Backend) -> Planner:
        # Back ends load on first use, so that `import cuops` does not import CuPy.
        importlib.import_module(f"cuops.{backend}.planners")
        if self.generic_planner and backend not in self.planners:
            return partial(
                self.generic_planner, sys.modules["cupy" if backend == "cuda" else "numpy"]
            )
        return self.planners[backend]


def register_planner[P: Planner](primitive: Primitive, backend: Backend) -> Callable[[P], P]:
    """A decorator that makes a function the planner of `primitive` on `backend`."""

    def register(planner: P) -> P:
        primitive.planners[backend] = planner
        return planner

    return register


def clear_plans() -> None:
    for primitive in PRIMITIVES.values():
        primitive.plans.clear()


def _get_primitive(name: str) -> Primitive:
    return PRIMITIVES[name]
