"""The sort kernels that a simpler one could replace."""

from benchmarks.cases import Case
from benchmarks.variants import Variant

VARIANTS = (
    Variant(
        "sample sort",
        "radix sort",
        {"LEVEL_COST_PASSES": 8.0},
        (
            Case(100, "sort", "", "float32", (256, 2**17)),
            Case(101, "sort", "", "float32", (32, 2**20)),
            Case(102, "sort", "", "float64", (2**25,)),
        ),
    ),
    Variant(
        "in-block bucket sort",
        "bitonic network, in the same kernel",
        {"MAX_BITONIC_SORT_LENGTH": 16384},
        (
            Case(103, "sort", "", "float32", (2**14, 2048)),
            Case(104, "sort", "", "float32", (2**13, 4096)),
            Case(105, "sort", "", "float32", (2**11, 16384)),
        ),
    ),
    Variant(
        "shared-memory sort of rows above 4096",
        "multi-pass sort",
        {"MAX_SHARED_SORT_LENGTH": 4096, "MAX_NARROW_SHARED_SORT_LENGTH": 4096},
        (
            Case(106, "sort", "", "float32", (2**11, 16384)),
            Case(107, "sort", "", "bfloat16", (2**12, 8192)),
        ),
    ),
)
