"""Variants of gather and scatter_unique."""

from benchmarks.cases import F32, Case
from benchmarks.variants import Variant

VARIANTS = (
    Variant(
        "scatter_unique staged in shared memory",
        "a memset and direct stores",
        {"MAX_STAGED_BYTES_PER_VALUE": 0},
        (
            Case(100, "backward", "max", F32, (2**22, 16), axis=1),
            Case(101, "backward", "max", F32, (2**19, 128), axis=1),
        ),
    ),
)
