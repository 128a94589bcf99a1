"""The table of benchmark cases that every command uses."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

N = 2**26
MIN_ELEMENTS = 2**14
MIN_TARGETS = 256

# The kinds of case in each op family.
FAMILIES = {
    "reduce": ("reduce", "arg_reduce", "argmax"),
    "elementwise": ("maximum",),
    "sort": ("sort", "segment_sort"),
    "topk": ("topk",),
    "gather": ("gather", "backward"),
    "scatter": ("scatter",),
    "segment": ("segment", "segment_arg_reduce"),
}


@dataclass(frozen=True)
class Case:
    number: int  # also the seed of its inputs
    kind: str
    variant: str  # the reduction; for a sort, "descending" or "keys only"
    dtype: str
    shape: tuple[int, ...]
    values: str = "normal"
    axis: int | None = None  # None is all axes of a reduction, and the last axis of a sort
    k: int = 0
    groups: int = 0  # the number of segments or scatter targets
    distribution: str = ""  # of the rows over the groups
    extra: bool = False  # reported, but excluded from every mean
    layout: str = ""  # of `x`: contiguous, or a key of `inputs.LAYOUTS`

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        op = {
            "reduce": self.variant,
            "arg_reduce": f"{self.variant} with index",
            "segment": f"segment {self.variant}",
            "segment_arg_reduce": f"segment {self.variant} with index",
            "segment_sort": "segment sort",
            "topk": f"top-k {self.k}",
            "backward": f"{self.variant} backward",
        }.get(self.kind, f"{self.kind} {self.variant}".strip())
        parts = [
            op if self.axis is None else f"{op} axis {self.axis}",
            f"{self.dtype} {' x '.join(map(_format_size, self.shape))}",
            f"{_format_size(self.groups)} {self.distribution} groups" if self.groups else "",
            "" if self.values == "normal" else self.values,
            self.layout,
        ]
        return ", ".join(filter(None, parts))

    @property
    def family(self) -> str:
        return next(name for name, kinds in FAMILIES.items() if self.kind in kinds)

    def scale_size(self, fraction: float) -> "Case":
        """About `fraction` of the elements: fewer rows and groups, each of the same length."""
        fraction = max(fraction, MIN_ELEMENTS / self.element_count)
        if fraction >= 1:
            return self
        if self.axis == 0 and self.shape == (self.shape[0],) * 2:  # stay square and aligned
            return replace(self, shape=(16 * round(self.shape[0] * fraction**0.5 / 16),) * 2)
        row_count = max(round(self.shape[0] * fraction), 1)
        min_groups = min(self.groups, MIN_TARGETS if self.kind == "scatter" else 2)
        groups = max(round(self.groups * fraction), min_groups)
        shape = (row_count, *self.shape[1:])
        return replace(self, shape=shape, groups=groups, k=min(self.k, shape[-1]))


F32, BF16, SQUARE = "float32", "bfloat16", (8192, 8192)
CASES = (
    Case(1, "reduce", "sum", F32, (N,)),
    Case(2, "reduce", "mean", BF16, SQUARE, axis=0),
    Case(3, "arg_reduce", "max", F32, SQUARE, axis=1),
    Case(4, "arg_reduce", "max", BF16, SQUARE, axis=1),
    Case(5, "arg_reduce", "max", F32, (2**22, 16), axis=1),
    Case(6, "arg_reduce", "min", F32, SQUARE, axis=0),
    Case(7, "arg_reduce", "min", F32, (2**24, 4), axis=0),
    Case(8, "reduce", "aminmax", F32, (N,)),
    Case(9, "reduce", "aminmax", "int8", (2**28,), "uniform"),
    Case(10, "arg_reduce", "max", F32, (64, 256), axis=1),
    Case(11, "segment", "sum", F32, (N,), groups=2**23, distribution="geometric"),
    Case(12, "segment", "sum", F32, (N,), groups=2**14, distribution="equal"),
    Case(13, "segment", "mean", F32, (N,), groups=2**21, distribution="power-law"),
    Case(14, "segment_arg_reduce", "max", F32, (N,), groups=2**21, distribution="power-law"),
    Case(15, "segment_arg_reduce", "min", F32, (N,), groups=2**21, distribution="one-giant"),
    Case(16, "segment", "sum", F32, (2**22, 64), groups=2**17, distribution="equal"),
    Case(17, "segment", "sum", F32, (2**22, 64), groups=2**17, distribution="power-law"),
    Case(
        18, "segment_arg_reduce", "max", BF16, (2**22, 128), groups=2**17, distribution="power-law"
    ),
    Case(19, "sort", "", F32, (2**21, 32)),
    Case(20, "sort", "", F32, (2**18, 256)),
    Case(21, "sort", "", F32, (2**16, 1024)),
    Case(22, "sort", "", BF16, (2**16, 1024)),
    Case(23, "sort", "", F32, (2**14, 4096)),
    Case(24, "sort", "", F32, (2**13, 8192)),
    Case(25, "sort", "descending", F32, (256, 128256)),
    Case(26, "sort", "", F32, (32, 2**17)),
    Case(27, "sort", "", F32, (N,)),
    Case(28, "sort", "keys only", "uint32", (N,), "uniform"),
    Case(29, "sort", "", "float64", (N,)),
    Case(30, "sort", "", "int64", (N,), "below 2^20"),
    Case(31, "segment_sort", "", F32, (2**24,), groups=2**19, distribution="geometric"),
    Case(32, "segment_sort", "", F32, (2**24,), groups=2**19, distribution="power-law"),
    Case(33, "topk", "", F32, (2**20, 64), k=8),
    Case(34, "topk", "", F32, (2**16, 1024), k=32),
    Case(35, "topk", "", BF16, (512, 128256), k=50),
    Case(36, "topk", "", F32, (1024, 32768), k=1024),
    Case(37, "topk", "", F32, (1, 128256), k=50),
    Case(38, "topk", "", F32, (N,), k=100),
    Case(38, "topk", "", F32, (N,), "ascending", k=100, extra=True),
    Case(39, "scatter", "sum", F32, (N,), groups=2**20, distribution="uniform"),
    Case(40, "scatter", "sum", F32, (N,), groups=256, distribution="uniform"),
    Case(41, "scatter", "amax", F32, (N,), groups=2**20, distribution="uniform"),
    Case(42, "scatter", "amax", F32, (2**24,), groups=2**20, distribution="Zipf"),
    Case(43, "scatter", "mean", F32, (2**22, 64), groups=2**16, distribution="uniform"),
    Case(44, "backward", "max", F32, SQUARE, axis=1),
)


def select_cases(terms: str | None, cases: Sequence[Case] = CASES) -> list[Case]:
    """The cases that match any of the comma-separated numbers, ranges, families or substrings."""
    if terms is None:
        return list(cases)
    found = [case for case in cases if any(_is_match(case, t.strip()) for t in terms.split(","))]
    if not found:
        raise SystemExit(f"no case matches {terms!r}")
    return found


def _is_match(case: Case, term: str) -> bool:
    if bounds := re.fullmatch(r"(\d+)(?:-(\d+))?", term):
        return int(bounds[1]) <= case.number <= int(bounds[2] or bounds[1])
    if term in FAMILIES:
        return term == case.family
    return bool(term) and term.lower() in case.name.lower()


def _format_size(size: int) -> str:
    return f"2^{size.bit_length() - 1}" if size > 8192 and size.bit_count() == 1 else str(size)
