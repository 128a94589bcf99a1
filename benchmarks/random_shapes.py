"""Cases with random shapes, dtypes and layouts, for which nothing can have been tuned."""

import math
import random
from collections.abc import Callable
from dataclasses import replace

from benchmarks.cases import Case
from benchmarks.inputs import LAYOUTS

MIN_ELEMENTS = 10**3
MAX_GROUPS = 2**21  # their sizes are drawn on the host

FLOATS = ("float32",) * 4 + ("float64", "float16", "bfloat16")
WIDE = (*FLOATS, "int32", "int64")  # the reference negates to descend, which overflows an int8
REALS = (*WIDE, "int8")
INTEGER_VALUES = {"int8": "uniform", "int32": "below 2^20", "int64": "below 2^20"}
# The kinds, variants and dtypes of each category. Cases cycle through the categories.
CATEGORIES: dict[str, list[tuple[str, str, tuple[str, ...]]]] = {
    "sums": [("reduce", "sum", REALS), ("reduce", "mean", FLOATS)],
    "extrema": [("reduce", name, REALS) for name in ("amin", "amax", "aminmax")],
    "arg reductions": [("argmax", "", REALS), *(("arg_reduce", v, REALS) for v in ("max", "min"))],
    "sorts": [("sort", "", REALS), ("sort", "descending", WIDE), ("sort", "keys only", REALS)],
    "top-k": [("topk", "", WIDE)],
    "segment sums": [("segment", "sum", WIDE), ("segment", "mean", FLOATS)],
    "segment max and sort": [
        ("segment_arg_reduce", "max", FLOATS),
        ("segment_sort", "", FLOATS[:1]),
    ],
    "scatters": [("scatter", "sum", WIDE), ("scatter", "amax", WIDE), ("scatter", "mean", FLOATS)],
    "gather and maximum": [("gather", "", REALS), ("maximum", "", REALS)],
}


def draw_cases(seed: int, count: int, max_elements: int) -> list[tuple[str, Case]]:
    """`count` pairs of a category and a case. Sizes are log-uniform."""
    rng = random.Random(seed)

    def draw_size(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    cases = []
    for number in range(count):
        category = list(CATEGORIES)[number % len(CATEGORIES)]
        kind, variant, dtypes = rng.choice(CATEGORIES[category])
        dtype = rng.choice(dtypes)
        shape = _draw_shape(kind, draw_size(MIN_ELEMENTS, max_elements), rng, draw_size)
        values = "normal" if variant == "sum" else INTEGER_VALUES.get(dtype, "normal")
        case = Case(seed * count + number, kind, variant, dtype, shape, values)
        if rng.random() < 0.25:
            case = replace(case, layout=rng.choice(list(LAYOUTS)) if shape[1:] else "stepped")
        if kind.startswith(("segment", "scatter")):
            choices = ["uniform", "Zipf"] if kind == "scatter" else ["geometric", "power-law"]
            groups = draw_size(2, min(shape[0] // 2, MAX_GROUPS))
            case = replace(case, groups=groups, distribution=rng.choice(choices))
        elif kind == "topk":
            case = replace(case, k=draw_size(1, min(shape[-1], 1024)))
        elif kind != "maximum":
            case = replace(case, axis=rng.randrange(len(shape)))
        cases.append((category, case))
    return cases


def _draw_shape(
    kind: str, size: int, rng: random.Random, draw_size: Callable[[float, float], int]
) -> tuple[int, ...]:
    has_groups = kind.startswith(("segment", "scatter"))
    extra_axes = 0 if kind == "segment_sort" else rng.choice([0, 1] if has_groups else [0, 1, 1, 2])
    shape = [size]
    for _ in range(extra_axes):
        extent = draw_size(2, min(shape[0] // 16, 512) if has_groups else max(shape[0] // 2, 2))
        shape[:1] = max(shape[0] // extent, 2), extent
    return tuple(shape)
