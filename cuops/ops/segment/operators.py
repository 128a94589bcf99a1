"""The operators of `segment_reduce`."""

from enum import StrEnum

from cuops.core.reduction import Reduction


class Statistic(StrEnum):
    """Each `Reduction`, which scatter has too, and the operators that only segments have."""

    SUM = "sum"
    PROD = "prod"
    MEAN = "mean"
    AMIN = "amin"
    AMAX = "amax"
    COUNT = "count"
    VAR = "var"
    STD = "std"
    FIRST = "first"
    LAST = "last"

    def __init__(self, name: str) -> None:
        self.reduction = next((member for member in Reduction if member == name), None)
        self.is_dispersion = name in ("var", "std")
        self.is_endpoint = name in ("first", "last")


_STATISTICS = {member.value: member for member in Statistic}
_STATISTICS |= {"min": Statistic.AMIN, "max": Statistic.AMAX}


def as_statistic(reduce: object) -> Statistic:
    if not isinstance(reduce, str) or reduce not in _STATISTICS:
        raise ValueError(f"reduce must be one of {', '.join(_STATISTICS)}, not {reduce!r}")
    return _STATISTICS[reduce]
