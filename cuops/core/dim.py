"""Extents that are unknown until a recorded program runs."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

type Extent = int | Dim


def _compute_slice_length(
    extent: int, start: int | None, stop: int | None, step: int | None
) -> int:
    if step not in (None, 1):
        return len(range(extent)[start:stop:step])
    # Arithmetic keeps a `torch.SymInt` symbolic, where `range` would fix its value.
    first, last = (
        max(bound + extent, 0) if bound < 0 else min(bound, extent)
        for bound in (start or 0, extent if stop is None else stop)
    )
    return max(last - first, 0)


_RULES: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda dividend, divisor: dividend // divisor if divisor else 0,
    "broadcast": lambda first, second: second if first == 1 else first,
    "slice": _compute_slice_length,
}


class UnknownExtentError(TypeError):
    """Python needs the value of an extent that only a running program knows."""


def derive_extent(rule: str, *terms: Any) -> Any:
    """Apply `rule` now if every term is static; otherwise return the `Dim` that will."""
    return _RULES[rule](*terms) if is_static(*terms) else Dim(rule, terms)


@dataclass(frozen=True, slots=True, eq=False)
class Dim:
    """A named unknown extent, or an unsimplified expression of such extents."""

    name: str
    terms: tuple[Any, ...] = ()
    program: Any = None  # of a named extent: the `Program` whose input has it

    def __add__(self, other: Any) -> Any:
        return self if is_provably_equal(other, 0) else self._combine("+", other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._combine("-", other)

    def __mul__(self, other: Any) -> Any:
        return self if is_provably_equal(other, 1) else self._combine("*", other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return self if is_provably_equal(other, 1) else self._combine("//", other)

    def __eq__(self, other: object) -> bool:
        """True for the same expression. Any other comparison of extents is undecidable."""
        if type(other) is Dim and is_provably_equal(self._get_key(), other._get_key()):
            return True
        return isinstance(other, int | Dim) and bool(self)

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __rtruediv__(self, other: Any) -> Any:
        return other / self.__index__()

    def __index__(self) -> int:
        raise UnknownExtentError(
            f"the extent {self} is unknown while tracing, so Python cannot use it as a number; "
            "give that extent a size in the input's shape"
        )

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = lambda self, *_: self.__index__()

    def __repr__(self) -> str:
        if not self.terms:
            return self.name
        if self.name.isalpha():
            return f"{self.name}({', '.join(map(str, self.terms))})"
        return f"({self.terms[0]} {self.name} {self.terms[1]})"

    def _get_key(self) -> tuple[Any, ...]:
        return self.name, self.terms, self.program

    def _combine(self, rule: str, other: Any) -> Any:
        return Dim(rule, (self, other)) if type(other) in (int, Dim) else NotImplemented


def iterate_named_dims(value: object) -> Iterator[Dim]:
    """The named extents inside a value or nested tuples of values."""
    if type(value) is Dim:
        yield from iterate_named_dims(value.terms) if value.terms else [value]
    elif type(value) is tuple:
        for item in value:
            yield from iterate_named_dims(item)


def bind_dims(value: Any, sizes: Mapping[Dim, int]) -> Any:
    """Replace every `Dim` inside a value or nested tuples of values by its size."""
    if type(value) is Dim:
        return _RULES[value.name](*bind_dims(value.terms, sizes)) if value.terms else sizes[value]
    return tuple(bind_dims(item, sizes) for item in value) if type(value) is tuple else value


def is_static(*extents: object) -> bool:
    return Dim not in map(type, extents)


def is_provably_equal(first: object, second: object) -> bool:
    """Whether two extents, or two shapes, are equal for every value of the unknown extents."""
    try:
        return bool(first == second)
    except (UnknownExtentError, RuntimeError):  # the latter is PyTorch's, for a data-dependent size
        return False


def is_provably_different(first: Extent, second: Extent) -> bool:
    """What this cannot decide is checked when the program runs."""
    return is_static(first, second) and first != second


def is_provably_greater(first: Extent, second: Extent) -> bool:
    return is_static(first, second) and bool(first > second)
