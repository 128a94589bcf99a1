"""How a kernel reports an index that is out of range.

The kernel skips the item and stores the index in a zeroed 64-bit word. Zero is in range on any
axis that has room for an index, so it can stand for "no error".
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import cupy

from cuops.core.context import override_context
from cuops.core.dtypes import DType, int64, uint64
from cuops.core.errors import make_index_error
from cuops.core.spec import Array
from cuops.cuda.memory import allocate_zeros


class IndexCheck(NamedTuple):
    word: Array
    extent: int

    def raise_if_failed(self) -> None:
        if value := self.word.item():
            raise make_index_error(value, self.extent)


_deferred: ContextVar[list[IndexCheck] | None] = ContextVar("deferred_checks", default=None)


def allocate_status_word(index_dtype: DType) -> Array:
    """A zeroed word for one call, to be passed to the kernel and then to `check_status`."""
    stream = cupy.cuda.get_current_stream()
    if stream.ptr and _deferred.get() is None and stream.is_capturing():
        raise RuntimeError(
            'mode="raise" synchronizes, which a stream capture forbids; pass mode="drop", '
            "or capture with cuops.jit.to_static(..., cuda_graph=True)"
        )
    return allocate_zeros((), uint64 if index_dtype == uint64 else int64)


def check_status(word: Array, extent: int) -> None:
    """Raise if the kernel reported an index. This synchronizes, unless checks are deferred."""
    check = IndexCheck(word, extent)
    pending = _deferred.get()
    if pending is None:
        check.raise_if_failed()
    else:
        pending.append(check)


@contextlib.contextmanager
def defer_index_checks() -> Iterator[list[IndexCheck]]:
    """Collect the checks of a capture, to be read after each replay."""
    pending: list[IndexCheck] = []
    with override_context(_deferred, pending):
        yield pending
