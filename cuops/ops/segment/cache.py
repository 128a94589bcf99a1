"""Arrays that a `Segments` holds or derives on first use, kept so that any stream may read them."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from cuops.core.arrays import CPU
from cuops.core.dispatch import is_concrete, use_operand_stream
from cuops.core.spec import Array

type _Key = tuple[str, int]  # a name and a device


class StreamSafeCache:
    def __init__(self) -> None:
        # False if a CUDA graph writes the description: each replay invalidates what is derived.
        self.is_enabled = True
        self._arrays: dict[_Key, tuple[Array, ...]] = {}
        self.pending_events: dict[_Key, Any] = {}  # CUDA events
        self._lock = threading.Lock()

    def get_arrays(
        self, name: str, device: int, like: Array, derive: Callable[[], tuple[Array, ...]]
    ) -> tuple[Array, ...]:
        """`derive()`, computed once for a device, and ready for the stream that `like` runs on."""
        key = (name, device)
        arrays = self._arrays.get(key)
        if arrays is not None:
            if self.pending_events:
                self.wait_for_write(name, device, like)
            return arrays
        if device == CPU:
            return self._arrays.setdefault(key, derive())
        with use_operand_stream(like), sys.modules["cupy"].cuda.Device(device):
            arrays = derive()
            # Captured work has not run, so its results cannot be kept.
            if self.is_enabled and _get_uncaptured_stream(device) is not None:
                self.store_arrays(name, device, arrays)
            return arrays

    def store_arrays(self, name: str, device: int, arrays: tuple[Array, ...]) -> None:
        """Keep arrays that the current stream writes. Of two threads, the first one's are kept."""
        with self._lock:
            if (name, device) not in self._arrays:
                self.record_write(name, device)
                self._arrays[name, device] = arrays

    def record_write(self, name: str, device: int) -> None:
        """Record that the work enqueued on the current stream writes the entry `name`."""
        if device == CPU:
            return
        if (stream := _get_uncaptured_stream(device)) is None:
            self.is_enabled = False
        else:
            event = sys.modules["cupy"].cuda.Event(disable_timing=True)
            self.pending_events[name, device] = stream.record(event)

    def wait_for_write(self, name: str, device: int, like: Array) -> None:
        """Order the stream that `like` runs on after the write of the entry `name`."""
        event = self.pending_events.get((name, device))
        if event is None:
            return
        with use_operand_stream(like):
            stream = _get_uncaptured_stream(device)
        # A capture may neither query nor wait for an outside event. Like any other input of the
        # graph, the arrays must then be ready before it is launched.
        if stream is None:
            return
        if event.done:
            self.pending_events.pop((name, device), None)
        elif is_concrete(like):
            stream.wait_event(event)
        else:  # a traced or lazy op runs later, on any stream
            event.synchronize()

    def copy_pending_writes(self) -> "StreamSafeCache":
        """An empty cache for another `Segments` with the same description."""
        cache = StreamSafeCache()
        cache.is_enabled = self.is_enabled
        cache.pending_events = dict(self.pending_events)
        return cache

    def has_entry(self, name: str) -> bool:
        return any(key[0] == name for key in tuple(self._arrays))


def _get_uncaptured_stream(device: int) -> Any:
    """The current stream, or None while it is capturing."""
    stream = sys.modules["cupy"].cuda.get_current_stream(device)
    return None if stream.ptr and stream.is_capturing() else stream
