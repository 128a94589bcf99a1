"""The top-k kernels that a simpler one could replace."""

import math

from benchmarks.cases import Case
from benchmarks.variants import Variant

VARIANTS = (
    Variant(
        "radix select",
        "full sort",
        {"MIN_LENGTH_PER_SELECTED": math.inf, "MAX_WORKSPACE_RATIO": math.inf},
        (
            Case(110, "topk", "", "float32", (2**26,), k=8192),
            Case(111, "topk", "", "float32", (64, 2**18), k=5000),
            Case(112, "topk", "", "float32", (2**24,), k=2**20),
        ),
    ),
    Variant(
        "chunk summaries",
        "one block per row",
        {"MIN_UNSUMMARIZED_ROWS_PER_MULTIPROCESSOR": 0},
        (
            Case(113, "topk", "", "float32", (2**24,), k=100),
            Case(114, "topk", "", "float32", (32, 2**17), k=50),
            Case(115, "topk", "", "float32", (256, 2**17), k=50),
        ),
    ),
    Variant(
        "per-lane top-k of short rows",
        "one warp per row",
        {"MAX_SHORT_ROW_LENGTH": 0},
        (
            Case(116, "topk", "", "float32", (2**19, 64), k=8),
            Case(117, "topk", "", "float32", (2**16, 512), k=16),
        ),
    ),
    Variant(
        "register sort of short rows",
        "one warp per row",
        {"MAX_REGISTER_SORT_LENGTH": 0},
        (
            Case(118, "topk", "", "float32", (2**19, 64), k=32),
            Case(119, "topk", "", "float32", (2**18, 128), k=64),
        ),
    ),
)
