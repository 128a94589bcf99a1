"""A scatter's workspace: its item counts, and the tables of `scatter/hash_table.cuh`."""

import itertools
import math
from typing import NamedTuple

import cupy
import numpy as np

from cuops.core.dtypes import DType, float64
from cuops.core.reduction import Reduction
from cuops.core.spec import Layout, get_reduced_shape
from cuops.cuda.memory import Workspace, fill_zeros
from cuops.cuda.params import Struct, mirror_constant
from cuops.cuda.scatter.accumulators import AccumulatorConfig
from cuops.cuda.slice_tiling import get_flat_strides

MAX_HASH_SLOTS = 2**31 - 1  # a prime
_MIN_HASH_SLOTS = 11
_SPARE_SAMPLES = 32  # the number of samples varies by a few times its square root

_FILE = "scatter/hash_table.cuh"
_TAG_BYTES = mirror_constant(_FILE, "sizeof(HashTag)", 8)
_HASH_TABLE = Struct(
    _FILE,
    "HashTable",
    tags_offset=np.uint64,
    accumulators_offset=np.uint64,
    broadcast_count=np.uint64,
    slot_count=np.uint32,
)
_WIDE_SUM_TABLE = Struct(
    _FILE,
    "WideSumTable",
    table=_HASH_TABLE,
    used_flag_offset=np.uint64,
    flush_interval=np.uint32,
    sample_threshold=np.uint32,
)
_WORKSPACE_PARAMS = Struct(_FILE, "WorkspaceParams", sparse=_HASH_TABLE, wide_sums=_WIDE_SUM_TABLE)


class TargetKeys:
    """Identifies each target by a key and a broadcast index.

    The broadcast index is the flat index over `broadcast_axes`, along which all slices of x get the
    same indices. The key is the flat index over the other axes.
    """

    def __init__(self, x: Layout, index: Layout, axis: int) -> None:
        self.broadcast_axes = tuple(
            k
            for k in range(x.ndim)
            if k != axis and x.shape[k] == index.shape[k] and not index.strides[k]
        )
        self.shape = get_reduced_shape(x.shape, self.broadcast_axes, True)
        self.strides = get_flat_strides(self.shape)
        self.key_count = math.prod(self.shape)
        self.broadcast_shape = tuple(x.shape[k] // self.shape[k] for k in range(x.ndim))
        self.broadcast_strides = get_flat_strides(self.broadcast_shape)
        self.broadcast_count = x.size // self.key_count


class HashTable(NamedTuple):
    tags_offset: int = 0
    accumulators_offset: int = 0
    broadcast_count: int = 0
    slot_count: int = 0


_NO_TABLE = HashTable()


class ScatterWorkspace(Workspace):
    """The zero-initialized parts that `config` needs: item counts and up to two hash tables."""

    def __init__(
        self, keys: TargetKeys, item_count: int, config: AccumulatorConfig, *, is_sparse: bool
    ) -> None:
        """If `is_sparse`, the accumulators are in `sparse_table`."""
        super().__init__()
        self.keys = keys
        self.sparse_table = _NO_TABLE
        self.wide_sum_table = _NO_TABLE
        item_count //= keys.broadcast_count
        entry_count = self._choose_slot_count(item_count) if is_sparse else keys.key_count
        if config.count_dtype is not None:
            self.reserve(entry_count * config.count_dtype.itemsize)
        if is_sparse:
            self.sparse_table = self._reserve_table(entry_count, config.global_dtype)
        used_flag_offset = 0
        if interval := config.flush_interval:
            # A mean flushes no target with under `interval` items, so at most a third of its
            # samples claim a slot.
            items_per_claim = 3 * interval if config.reduction is Reduction.MEAN else interval
            slot_count = self._choose_slot_count(item_count // items_per_claim + _SPARE_SAMPLES)
            self.wide_sum_table = self._reserve_table(slot_count, float64)
            used_flag_offset = self.reserve(1)
        self.params = pack_workspace_params(
            self.sparse_table, self.wide_sum_table, used_flag_offset, interval
        )

    def allocate_zeroed(self) -> cupy.cuda.MemoryPointer:
        memory = self.allocate()
        fill_zeros(memory, self.nbytes)
        return memory

    def _choose_slot_count(self, claim_count: int) -> int:
        """A load factor of at most 2/3, and a prime, so that any probe stride visits every slot."""
        min_count = max(min(claim_count, self.keys.key_count) * 3 // 2, _MIN_HASH_SLOTS)
        return next(filter(_is_prime, itertools.count(min(min_count, MAX_HASH_SLOTS))))

    def _reserve_table(self, slot_count: int, dtype: DType) -> HashTable:
        broadcast_count = self.keys.broadcast_count
        tags_offset = self.reserve(slot_count * _TAG_BYTES)
        accumulators_offset = self.reserve(slot_count * broadcast_count * dtype.itemsize)
        return HashTable(tags_offset, accumulators_offset, broadcast_count, slot_count)


def pack_workspace_params(
    sparse_table: HashTable = _NO_TABLE,
    wide_sum_table: HashTable = _NO_TABLE,
    used_flag_offset: int = 0,
    flush_interval: int = 0,
) -> np.void:
    wide_sums = _WIDE_SUM_TABLE.pack(
        table=_HASH_TABLE.pack(**wide_sum_table._asdict()),
        used_flag_offset=used_flag_offset,
        flush_interval=flush_interval,
        sample_threshold=(2**32 - 1) // flush_interval if flush_interval else 0,
    )
    return _WORKSPACE_PARAMS.pack(
        sparse=_HASH_TABLE.pack(**sparse_table._asdict()), wide_sums=wide_sums
    )


def _is_prime(n: int) -> bool:
    return all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
