"""The kernel variants of the reduce family."""

from benchmarks.cases import BF16, F32, Case
from benchmarks.variants import Variant

VARIANTS = (
    Variant(
        "reduce_tiles on rows",
        "reduce_rows or reduce_columns",
        {"MAX_TILED_ROW_BYTES": 0, "MAX_STRIDED_OUTPUT_ITEMS": 0},
        (
            Case(100, "arg_reduce", "max", F32, (2**24, 3), axis=1),
            Case(101, "arg_reduce", "max", BF16, (2**20, 49), axis=1),
            Case(102, "reduce", "sum", F32, (2**19, 101), axis=1),
        ),
    ),
    Variant(
        "reduce_tiles on a middle axis",
        "reduce_columns",
        {"MAX_TILED_MATRIX_BYTES": 0},
        (
            Case(103, "reduce", "sum", F32, (2**18, 64, 3), axis=1),
            Case(104, "arg_reduce", "max", BF16, (2**20, 9, 5), axis=1),
        ),
    ),
    Variant(
        "reduce_strided_outputs",
        "reduce_columns",
        {"MAX_STRIDED_OUTPUT_ITEMS": 0},
        (
            Case(105, "arg_reduce", "max", F32, (5, 2**23 + 1), axis=0),
            Case(106, "reduce", "sum", BF16, (32, 2**21 - 1), axis=0),
        ),
    ),
    Variant(
        "reduce_columns with a deferred axis",
        "reduce_columns with scalar loads",
        {"MIN_DEFERRED_AXIS_BYTES": 2**62},
        (
            Case(107, "arg_reduce", "min", F32, (2**24, 3), axis=0),
            Case(108, "reduce", "mean", BF16, (2**16, 1001), axis=0),
        ),
    ),
    Variant(
        "reduce_rows",
        "reduce_columns",
        {"MIN_RUN_BYTES": 2**62, "MAX_TILED_ROW_BYTES": 0},
        (
            Case(109, "reduce", "sum", F32, (2**26,)),
            Case(110, "arg_reduce", "max", BF16, (2**13, 2**13), axis=1),
        ),
    ),
)
