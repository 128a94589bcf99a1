"""Variants of scatter-reduce."""

from benchmarks.cases import F32, Case
from benchmarks.variants import Variant

_UNREACHABLE = 2**40
# The last override shrinks the unused table to one slot for each slice.
_NO_SHARED_TABLE = {
    "MIN_ITEMS_PER_PRIVATIZED_SLOT": _UNREACHABLE,
    "MIN_CACHE_ENTRIES": 0,
    "TARGET_ITEMS_PER_CACHE_SLOT": _UNREACHABLE,
}


def _make_case(
    number: int,
    reduction: str,
    shape: tuple[int, ...],
    target_count: int,
    distribution: str = "uniform",
    dtype: str = F32,
) -> Case:
    return Case(
        number, "scatter", reduction, dtype, shape, groups=target_count, distribution=distribution
    )


VARIANTS = (
    Variant(
        "randomized float64 flush",
        "float64 accumulators",
        {"MIN_WIDE_ITEMS_PER_TARGET": 0},
        (
            _make_case(100, "sum", (2**26,), 2**22),
            _make_case(101, "sum", (2**24,), 2**24),
            _make_case(102, "sum", (2**24,), 2**20, "Zipf"),
        ),
    ),
    Variant(
        "randomized float64 flush with vector atomics",
        "float64 accumulators with scalar atomics",
        {"MIN_WIDE_ITEMS_PER_TARGET": 0, "USE_SLICE_VECTORS": False},
        (_make_case(103, "sum", (2**20, 64), 2**16), _make_case(104, "mean", (2**20, 64), 2**14)),
    ),
    Variant(
        "shared-memory cache",
        "global atomics",
        _NO_SHARED_TABLE,
        (
            _make_case(105, "sum", (2**26,), 2**20),
            _make_case(106, "sum", (2**24,), 2**20, "Zipf"),
            _make_case(107, "amax", (2**24,), 2**20, "Zipf"),
        ),
    ),
    Variant(
        "privatized tables",
        "global atomics",
        _NO_SHARED_TABLE,
        (_make_case(108, "sum", (2**26,), 256), _make_case(109, "amax", (2**26,), 4096)),
    ),
    Variant(
        "privatized tables without tags",
        "shared-memory cache",
        {"MIN_ITEMS_PER_PRIVATIZED_SLOT": _UNREACHABLE},
        (_make_case(110, "sum", (2**26,), 256), _make_case(111, "sum", (2**26,), 4096)),
    ),
    Variant(
        "hash table for sparse targets",
        "dense accumulators",
        {"MIN_SPARSE_SAVING_RATIO": _UNREACHABLE},
        (_make_case(112, "mean", (2**22,), 2**26), _make_case(113, "mean", (2**16, 64), 2**20)),
    ),
    Variant(
        "block-exclusive kernel",
        "global accumulators",
        {"USE_BLOCK_EXCLUSIVE": False},
        (_make_case(114, "sum", (256, 2**17), 16), _make_case(115, "amax", (64, 2**19), 64)),
    ),
    Variant(
        "compare-and-swap on 16-bit extrema",
        "32-bit accumulators",
        {"MAX_NARROW_ITEMS_PER_TARGET": 0},
        (_make_case(116, "amax", (2**24,), 2**23, dtype="float16"),),
    ),
)
