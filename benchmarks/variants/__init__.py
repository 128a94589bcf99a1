"""Each kernel variant, beside the simpler kernel that could replace it.

A module here is named after a family and lists that family's `VARIANTS`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.cases import Case


class Variant(NamedTuple):
    name: str
    replacement: str  # the simpler kernel
    # Constants of `cuops.cuda.tuning.<family>` under which planners choose the replacement.
    overrides: Mapping[str, object]
    cases: Sequence[Case]  # on which planners choose the variant by default
