"""Programs: ops recorded on symbols instead of being run."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from cuops.core.context import grad_enabled
from cuops.core.dim import Dim
from cuops.core.dispatch import HANDLERS, Handler, Priority
from cuops.core.dtypes import DType, get_dtype
from cuops.core.ownership import freeze_arrays, is_mutable
from cuops.core.primitive import Primitive
from cuops.core.spec import Array, Shape, Spec
from cuops.ops.cast import take_snapshot


class Symbol:
    """A value of a program, known by its shape and dtype alone."""

    __slots__ = ("__weakref__", "dtype", "name", "ndim", "program", "shape")

    def __init__(self, program: "Program", name: str, shape: Shape, dtype: DType) -> None:
        self.program = program
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self.ndim = len(shape)


class Instruction(NamedTuple):
    primitive: Primitive
    operands: tuple[Array, ...]  # symbols and constants
    params: tuple[Any, ...]
    results: tuple[Symbol, ...]
    is_differentiable: bool  # False inside `no_grad`


class Program:
    """A list of recorded ops. `str(program)` shows each with its shapes and dtypes.

    Example:
        >>> with cuops.static.program_guard(program := cuops.static.Program()):
        ...     y = -cuops.static.data("x", [None])
        >>> print(program)
        x: float32[x.0] = input
        %0: float32[x.0] = negative(x)
    """

    def __init__(self) -> None:
        self._inputs: dict[str, Symbol] = {}
        self._instructions: list[Instruction] = []
        # For `to_static`: the array behind each constant that is a copy, by the copy's id.
        self._constant_sources: dict[int, Array] | None = None

    def __str__(self) -> str:
        lines = [f"{_format_declaration(symbol)} = input" for symbol in self._inputs.values()]
        for primitive, operands, params, results, _ in self._instructions:
            arguments = ", ".join([*map(_format_operand, operands), *map(str, params)])
            declarations = ", ".join(map(_format_declaration, results))
            lines.append(f"{declarations} = {primitive.name}({arguments})")
        return "\n".join(lines)

    def _add_input(self, name: str, shape: Sequence[int | None], dtype: DType) -> Symbol:
        """A new input. Each None in `shape` becomes an unknown extent."""
        if name in self._inputs:
            raise ValueError(f"this program already has an input named {name!r}")
        extents = [Dim(f"{name}.{k}", (), self) if n is None else n for k, n in enumerate(shape)]
        self._inputs[name] = Symbol(self, name, tuple(extents), dtype)
        return self._inputs[name]

    def _record_op(
        self, primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
    ) -> tuple[Symbol, ...]:
        if any(type(x) is Symbol and x.program is not self for x in operands):
            raise ValueError(f"{primitive.name}: the operands belong to different programs")
        specs = [None if x is None else Spec(x.shape, get_dtype(x)) for x in operands]
        name = f"%{len(self._instructions)}"
        results = tuple(
            Symbol(self, f"{name}.{k}" if k else name, *spec)
            for k, spec in enumerate(primitive.infer(*specs, *params))
        )
        constants = tuple(map(as_constant, operands))
        if self._constant_sources is not None:
            pairs = zip(constants, operands, strict=True)
            self._constant_sources |= {id(copy): x for copy, x in pairs if copy is not x}
        self._instructions.append(
            Instruction(primitive, constants, params, results, grad_enabled.get())
        )
        return results


current_program: ContextVar[Program] = ContextVar("current_program", default=Program())  # noqa: B039


def as_constant(x: Array) -> Array:
    """`x`, or a copy of an array that could change before the program runs."""
    return freeze_arrays(take_snapshot(x))[0] if is_mutable(x) else x


def _format_type(x: Array) -> str:
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


def _format_declaration(symbol: Symbol) -> str:
    return f"{symbol.name}: {_format_type(symbol)}"


def _format_operand(x: Array) -> str:
    if x is None or isinstance(x, np.generic):
        return str(x)
    return x.name if type(x) is Symbol else f"constant {_format_type(x)}"


class _SymbolHandler(Handler):
    priority = Priority.SYMBOL

    def apply_primitive(
        self, primitive: Primitive, operands: Sequence[Array], params: tuple[Any, ...]
    ) -> tuple[Array, ...]:
        program = next(x.program for x in operands if type(x) is Symbol)
        return program._record_op(primitive, operands, params)


HANDLERS[Symbol] = _SymbolHandler()
