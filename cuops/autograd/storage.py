"""Copy-on-exposure for the memory of tensors.

cuops never writes into a tensor's memory, but user code can once it holds the array. CuPy has no
read-only flag or version counter, so a backward pass never reads memory that user code can reach.
"""

import threading
import weakref
from typing import Protocol

from cuops.core.spec import Array
from cuops.ops.cast import take_snapshot

_MIN_PRUNED_LENGTH = 16
_prune_lock = threading.Lock()


class Reader(Protocol):
    """An object that will read arrays later."""

    values: list[Array]
    storages: dict[int, "Storage"]  # of those values that a tensor shares


class Storage:
    """What all tensors that view one allocation have in common."""

    __slots__ = ("_prune_length", "_readers", "is_exposed")

    def __init__(self, is_exposed: bool = False) -> None:
        self.is_exposed = is_exposed
        self._readers: list[tuple[weakref.ref[Reader], int]] = []
        self._prune_length = _MIN_PRUNED_LENGTH

    def protect_value(self, reader: Reader, index: int) -> None:
        """Keep `reader.values[index]`, a view of this memory, at its present values."""
        if self.is_exposed:
            reader.values[index] = take_snapshot(reader.values[index])
            return
        reader.storages[index] = self
        self._readers.append((weakref.ref(reader), index))
        if len(self._readers) > self._prune_length:
            with _prune_lock:
                count = len(self._readers)  # other threads may append meanwhile
                self._readers[:count] = [pair for pair in self._readers[:count] if pair[0]()]
                self._prune_length = max(2 * len(self._readers), _MIN_PRUNED_LENGTH)

    def expose_memory(self) -> None:
        """Give each pending reader a copy, before user code gets the memory."""
        snapshots: dict[int, tuple[Array, Array]] = {}
        for reference, index in self._readers:
            if (reader := reference()) is not None and index in reader.storages:
                array = reader.values[index]
                if id(array) not in snapshots:
                    snapshots[id(array)] = array, take_snapshot(array)
                reader.values[index] = snapshots[id(array)][1]
                del reader.storages[index]
        self.is_exposed = True
        self._readers = []
