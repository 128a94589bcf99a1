"""Errors that both back ends raise."""


class IndexOutOfRange(IndexError, RuntimeError):
    """An index or segment id is outside its axis. It is an `IndexError` and a `RuntimeError`.

    Example:
        >>> cuops.take_along_axis(np.zeros(3), [3], 0)
        Traceback (most recent call last):
        cuops.core.errors.IndexOutOfRange: index 3 is out of range for an axis of size 3
    """


def make_index_error(value: int, extent: int) -> IndexOutOfRange:
    return IndexOutOfRange(f"index {value} is out of range for an axis of size {extent}")
