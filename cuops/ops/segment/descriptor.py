"""`Segments`: a validated grouping of rows, and the operands that ops derive from it."""

import sys
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from cuops.core.arrays import CPU, format_device, get_device_id, is_cupy
from cuops.core.devices import move_to_device
from cuops.core.dim import is_provably_different, is_provably_equal, is_static
from cuops.core.dispatch import (
    HANDLERS,
    Handler,
    apply,
    find_handler,
    get_concrete_array,
    get_operand_device,
    is_concrete,
    is_lazy,
    is_torch_tensor,
    unwrap_operand,
    use_operand_stream,
    validate_operand,
)
from cuops.core.dtypes import as_dtype, get_dtype, int64
from cuops.core.ownership import freeze_arrays
from cuops.core.planning import require_addressable
from cuops.core.primitive import Primitive
from cuops.core.reduction import Reduction
from cuops.core.spec import Array, Spec
from cuops.core.types import Indices
from cuops.ops.arguments import (
    as_extent,
    as_indices,
    is_symbolic,
    parse_index_mode,
    require_integer,
    require_real,
)
from cuops.ops.cast import SNAPSHOT, astype
from cuops.ops.elementwise.arithmetic import compare, subtract, where
from cuops.ops.fill import broadcast_scalar, make_extent_array
from cuops.ops.reduce.values import amax
from cuops.ops.scatter import scatter_reduce
from cuops.ops.segment.cache import StreamSafeCache
from cuops.ops.segment.factorization import factorize_keys
from cuops.ops.segment.validation import (
    CHECK_IDS,
    CHECK_LENGTHS,
    CHECK_OFFSETS,
    CHECK_ROWS,
    CLAMP_IDS,
    CLAMP_OFFSETS,
    OFFSETS_TO_IDS,
    PARTIAL_LAYOUT,
    SORTED_IDS_TO_OFFSETS,
    require_valid_ids,
    summarize_ids,
)
from cuops.ops.shape import concat, move_axis, slice_axis
from cuops.ops.sort.axis import sort_axis


class Segments:
    """A grouping of the rows of an array, made by one of the `from_*` methods.

    Building one validates and copies its description, which synchronizes with the GPU unless
    `mode="drop"` is given with the number of segments. It then serves any number of calls without
    synchronizing, and caches what they derive from it. One from host data serves every device.

    `num_segments` and `num_rows` give its size. `offsets`, `lengths`, `ids` and `keys` describe it,
    in the array type that it was built from: NumPy arrays are read-only, and others are copies.

    Example:
        >>> cuops.Segments.from_lengths([2, 0, 1])
        Segments(num_segments=3, num_rows=3)
    """

    def __init__(
        self,
        num_segments: int,
        num_rows: Any,
        offsets: Array = None,
        ids: Array = None,
        kept_row_count: Any = None,
        is_partial: bool = False,
    ) -> None:
        self.num_segments = num_segments
        self.num_rows = num_rows  # None if only a running program, or `x`, can tell
        self._offsets = offsets
        self._ids = ids  # a dropped row has the id `num_segments`
        self._kept_row_count = kept_row_count  # None until it is read
        # Whether the offsets may start above 0, and end below or above `num_rows`.
        self._is_partial = is_partial
        description = offsets if ids is None else ids
        find_handler(description)
        self._device = get_operand_device(description)
        # The same memory in the array type that it was built from, for that library's tracers.
        self._foreign_description = description
        self._source_handler = HANDLERS.get(type(description))
        self._keys: tuple[tuple[Array, Handler | None], ...] | None = None
        self._last_binding: Segments | None = None  # see `_bind_row_count`
        self._cache = StreamSafeCache()
        if type(description) not in HANDLERS:
            freeze_arrays(description)

    # Static, because TorchDynamo cannot substitute a class method; see interop/dynamo_hooks.py.
    @staticmethod
    def from_offsets(
        offsets: Indices, *, mode: str = "raise", num_rows: SupportsIndex | None = None
    ) -> "Segments":
        """Segments of adjacent rows.

        Args:
            offsets: Integers. Segment `s` is the rows from `offsets[s]` up to `offsets[s + 1]`.
            mode: With "raise", the offsets must start at 0, never decrease and end at the row
                count. With "drop" nothing synchronizes: each offset is clamped between the largest
                earlier one (or 0) and the row count, and rows outside the first and last offset
                belong to no segment.
            num_rows: The row count. With "drop", the default is that of `x` in each call, and then
                `segment_expand`, `offsets`, `lengths` and `ids` raise.

        Raises:
            ValueError: The offsets are invalid; the message names the first bad index. Or
                `num_rows` is negative, or too large to address.

        Example:
            >>> len(cuops.Segments.from_offsets([0, 2, 2, 3]))
            3
            >>> cuops.Segments.from_offsets([1, 3, 9], mode="drop", num_rows=4).ids
            array([-1,  0,  0,  1])
        """
        source = as_indices(offsets, "offsets")
        rows = None if num_rows is None else _as_count(num_rows, "num_rows")
        if parse_index_mode(mode):
            return _build_adjacent(CHECK_OFFSETS, source, rows)
        _reject_lazy_offsets(source)
        with use_operand_stream(source):
            (clamped,) = apply(CLAMP_OFFSETS, (_unwrap_description(source),))
            segments = Segments(clamped.shape[0] - 1, rows, clamped, is_partial=True)
            return _attach_source(segments, source, is_pending=True)

    @staticmethod
    def from_lengths(lengths: Indices) -> "Segments":
        """Segments of adjacent rows.

        Args:
            lengths: Integers. Segment `s` is the next `lengths[s]` rows.

        Raises:
            ValueError: A length is negative, or their sum overflows.

        Example:
            >>> cuops.Segments.from_lengths([2, 0, 1]).num_rows
            3
        """
        return _build_adjacent(CHECK_LENGTHS, as_indices(lengths, "lengths"))

    @staticmethod
    def from_ids(
        ids: Indices, num_segments: SupportsIndex | None = None, *, mode: str = "raise"
    ) -> "Segments":
        """Segments of rows in any order.

        Args:
            ids: Integers. Row `r` belongs to segment `ids[r]`.
            num_segments: By default the largest id plus 1.
            mode: With "raise", an id outside `0..num_segments-1` raises. With "drop", its row
                belongs to no segment, and with `num_segments` too nothing synchronizes.

        Raises:
            IndexOutOfRange: An id is out of range.
            ValueError: `num_segments` is negative, or too large to address.

        Example:
            >>> cuops.Segments.from_ids([1, -1, 1], 4, mode="drop")
            Segments(num_segments=4, num_rows=3)
        """
        source = as_indices(ids, "ids")
        check = parse_index_mode(mode)
        require_integer(get_dtype(source), "ids")
        count = None if num_segments is None else _as_count(num_segments, "num_segments")
        with use_operand_stream(source):
            given = _unwrap_description(source)
            # Host ids are always read, because sorted ones then need no order.
            is_read = check or count is None or not is_cupy(given)
            if is_read and is_concrete(given) and not is_symbolic(count):
                return _build_from_id_summary(source, given, count, check=check)
            count = _count_lazy_segments(given) if count is None else count
            if check or is_lazy(given):
                (valid_ids,) = apply(CHECK_IDS, (given,), (count, check, 0))
            else:
                (valid_ids,) = apply(CLAMP_IDS, (given,), (count,))
            rows = valid_ids.shape[0]
            segments = Segments(count, rows, None, valid_ids, rows if check else None)
            return _attach_source(segments, source, is_pending=True)

    @staticmethod
    def from_keys(*keys: Any) -> "Segments":
        """One segment for each distinct key, in ascending lexicographic order.

        It runs eagerly only, and synchronizes with the GPU to read the number of segments.

        Args:
            *keys: The columns of the key: 1-D arrays with one value per row, of any real dtype, or
                on the host of any dtype that `np.unique` sorts. A row with a NaN or NaT in its key
                belongs to no segment.

        Raises:
            TypeError: There is no column, or one is traced or lazy.
            ValueError: A column is not 1-D, or the columns differ in length or device.

        Example:
            >>> segments = cuops.Segments.from_keys([7, 2, 7], ["b", "a", "b"])
            >>> segments.ids, segments.keys
            (array([1, 0, 1]), (array([2, 7]), array(['a', 'b'], dtype='<U1')))
        """
        sources = _validate_key_columns(keys)
        with use_operand_stream(sources[0]):
            result, values = factorize_keys([_unwrap_description(key) for key in sources])
            ids = result.ids
            segments = Segments(result.segment_count, len(ids), None, ids, result.kept_row_count)
            handlers = [HANDLERS.get(type(source)) for source in sources]
            segments._keys = tuple(zip(freeze_arrays(*values), handlers, strict=True))
            if result.layout:
                layout = freeze_arrays(*result.layout)
                segments._cache.store_arrays("layout", segments._device, layout)
            return _attach_source(segments, sources[0], is_pending=True)

    @property
    def offsets(self) -> Any:
        """The int64 bounds of each segment, from 0, among the rows in segment order.

        Example:
            >>> cuops.Segments.from_ids([2, 0, 2]).offsets
            array([0, 1, 1, 3])
        """
        return _describe_segments(self, "offsets", _compute_offsets)

    @property
    def lengths(self) -> Any:
        """The int64 row count of each segment.

        Example:
            >>> cuops.Segments.from_ids([2, 0, 2]).lengths
            array([1, 0, 2])
        """
        return _describe_segments(self, "lengths", _compute_lengths)

    @property
    def ids(self) -> Any:
        """The int64 segment of each row, or -1 for a dropped row.

        Example:
            >>> cuops.Segments.from_lengths([2, 0, 1]).ids
            array([0, 0, 2])
        """
        return _describe_segments(self, "ids", _compute_ids)

    @property
    def keys(self) -> tuple[Any, ...]:
        """For each column given to `from_keys`, its value for each segment.

        Raises:
            AttributeError: Another method built the segments.

        Example:
            >>> cuops.Segments.from_keys([0.5, np.nan, -1.0]).keys
            (array([-1. ,  0.5]),)
        """
        if self._keys is None:
            raise AttributeError("only the result of Segments.from_keys has keys")
        with use_operand_stream(self._foreign_description):
            wait_for_description(self, self._foreign_description)
            return tuple(_export_array(values, handler) for values, handler in self._keys)

    def __len__(self) -> int:
        return self.num_segments

    def __repr__(self) -> str:
        return f"Segments(num_segments={self.num_segments}, num_rows={self.num_rows})"

    def __reduce__(self) -> tuple[Any, ...]:
        wait_for_description(self, None)
        fields = (self.num_segments, self.num_rows, self._offsets, self._ids, self._kept_row_count)
        keys = self._keys and tuple((values, None) for values, _ in self._keys)
        return Segments, (*fields, self._is_partial), {"_keys": keys}


# A `Segments`, or its offsets. Ops rebind it to the former, which `Any` lets mypy follow.
type SegmentsLike = Segments | Any


def needs_sort(segments: Segments) -> bool:
    """Whether `get_segment_layout` would have to sort the ids."""
    return segments._ids is not None and not segments._cache.has_entry("layout")


def is_chunked(segments: Segments, x: Array) -> bool:
    """Whether the rows are in Dask chunks, so that only their ids can group them."""
    return is_lazy(x) or is_lazy(segments._ids)


def wait_for_description(segments: Segments, like: Array) -> None:
    """Order the stream that `like` runs on after the kernels that write the offsets or ids."""
    if segments._device != CPU:
        segments._cache.wait_for_write("description", segments._device, like)


def get_row_ids(segments: Segments, x: Array) -> Array:
    """Each row's segment, on the device of `x`. A dropped row has the id `num_segments`."""
    if segments._ids is not None:
        return _derive_operands(segments, x, "ids", segments._ids)[0]
    offsets = segments._offsets
    if is_lazy(x):
        wait_for_description(segments, x)
        x = offsets  # concrete ids tell each chunk which segments it touches
    else:
        (offsets,) = _derive_operands(segments, x, "offsets", offsets)
    return apply(OFFSETS_TO_IDS, (x, offsets), (segments.num_rows,))[0]


def get_segment_layout(segments: Segments, x: Array) -> tuple[Array, ...]:
    """The `offsets` and `order` operands of the segment primitives, on the device of `x`."""
    is_adjacent = segments._ids is None and not segments._is_partial
    if is_adjacent and segments._device != CPU and not segments._cache.pending_events:
        return segments._offsets, None  # the same result as below, in less host time
    if segments._is_partial:
        params = (segments.num_rows,)
        return _derive_operands(
            segments, x, "layout", segments._offsets, lambda o: apply(PARTIAL_LAYOUT, (o,), params)
        )
    if is_adjacent:
        return _derive_operands(segments, x, "offsets", segments._offsets)[0], None
    if is_lazy(segments._ids):
        raise TypeError("this op needs all the rows of a segment together, so ids cannot be lazy")
    count = segments.num_segments
    return _derive_operands(segments, x, "layout", segments._ids, lambda ids: sort_ids(ids, count))


def count_kept_rows(segments: Segments) -> Any:
    """The rows that belong to a segment. If some may be dropped, the first call synchronizes."""
    if segments._kept_row_count is not None:
        return segments._kept_row_count
    if segments._ids is None and not segments._is_partial:
        return segments.num_rows
    like = segments._foreign_description
    if is_torch_tensor(like) and not is_concrete(like):
        count = get_segment_layout(segments, like)[0][-1].item()  # a data-dependent size
        sys.modules["torch"]._check(count >= 0)
        sys.modules["torch"]._check(count <= segments.num_rows)
        return count
    if not is_concrete(like) or is_symbolic(segments.num_rows):
        raise TypeError(
            'the number of rows that mode="drop" keeps is unknown for symbolic ids, offsets or '
            "row counts; build Segments outside the traced function, with num_rows for offsets"
        )
    with use_operand_stream(like):
        count = int(get_segment_layout(segments, like)[0][-1])
    if segments._cache.is_enabled:
        segments._kept_row_count = count
    return count


def sort_ids(ids: Array, num_segments: int) -> tuple[Array, Array]:
    """The offsets and order of validated ids."""
    sorted_ids, order = sort_axis(ids, 0)
    return apply(SORTED_IDS_TO_OFFSETS, (sorted_ids,), (num_segments,))[0], order


def as_segments(segments: Any) -> Segments:
    result = segments if isinstance(segments, Segments) else Segments.from_offsets(segments)
    if result.num_rows is None:
        if result._is_partial:
            raise ValueError(
                'offsets with mode="drop" do not give the number of rows; pass num_rows to '
                "Segments.from_offsets"
            )
        raise TypeError("symbolic offsets do not give the number of rows; build Segments outside")
    return result


def validate_segmented_operand(x: Array, segments: Any, axis: int = 0) -> tuple[Array, Segments]:
    """A view of `x` with `axis` first, and the `Segments` of its rows, validated together."""
    x = validate_operand(x, "x")
    if not x.ndim:
        raise ValueError("x must have rows, but is 0-d")
    x = move_axis(x, axis, 0)
    rows = x.shape[0]
    if not isinstance(segments, Segments):
        offsets = as_indices(segments, "segments")
        segments = _build_adjacent(CHECK_OFFSETS, offsets, None if is_symbolic(rows) else rows)
    if segments.num_rows is None:
        segments = _bind_row_count(segments, rows)
    if not is_provably_equal(segments.num_rows, rows):
        ends_at_row_count = segments._ids is None and not segments._is_partial
        if ends_at_row_count and is_provably_different(segments.num_rows, rows):
            raise ValueError(
                f"offsets[{segments.num_segments}] is {segments.num_rows}, "
                f"but offsets must end at len(x) = {rows}"
            )
        (x,) = apply(CHECK_ROWS, (x,), (segments.num_rows,))
    return x, segments


def _bind_row_count(segments: Segments, rows: Any) -> Segments:
    """`segments` for `rows` rows. The last binding of partial offsets is kept, with its cache."""
    if not segments._is_partial:
        return _build_adjacent(CHECK_OFFSETS, segments._offsets, rows)
    is_reusable = not is_symbolic(rows) and is_concrete(segments._offsets)
    binding = segments._last_binding
    if is_reusable and binding is not None and binding.num_rows == rows:
        return binding
    binding = Segments(segments.num_segments, rows, segments._offsets, is_partial=True)
    binding._foreign_description = segments._foreign_description
    binding._cache = segments._cache.copy_pending_writes()
    if is_reusable:
        segments._last_binding = binding
    return binding


def _reject_lazy_offsets(source: Array) -> None:
    if is_lazy(source):
        raise TypeError("offsets and lengths cannot be lazy; use Segments.from_ids")


def _build_adjacent(check: Primitive, source: Array, *params: Any) -> Segments:
    _reject_lazy_offsets(source)
    with use_operand_stream(source):
        (offsets,) = apply(check, (_unwrap_description(source),), params)
        rows = int(offsets[-1]) if is_concrete(offsets) else params[0] if params else None
        return _attach_source(Segments(offsets.shape[0] - 1, rows, offsets), source)


def _build_from_id_summary(source: Array, ids: Array, count: Any, *, check: bool) -> Segments:
    """Segments of the concrete `ids` behind `source`, with one synchronization."""
    summary, valid_ids = summarize_ids(ids, count)
    rows = len(ids)
    kept_rows = rows - summary.invalid_count
    if count is None:
        count = _as_count(summary.max_id + 1 if kept_rows else 0, "num_segments")
    if check:
        require_valid_ids(ids, summary, count)
    if kept_rows == rows and not summary.is_unsorted:
        (offsets,) = apply(SORTED_IDS_TO_OFFSETS, (ids,), (count,))
        return _attach_source(Segments(count, rows, offsets), source, is_pending=True)
    if is_pending := valid_ids is None:
        (valid_ids,) = apply(CLAMP_IDS, (ids,), (count,))
    segments = Segments(count, rows, None, valid_ids, kept_rows)
    return _attach_source(segments, source, is_pending=is_pending)


def _validate_key_columns(keys: tuple[Any, ...]) -> list[Array]:
    if not keys:
        raise TypeError("Segments.from_keys needs at least one key column")
    columns = [as_indices(key, f"keys[{index}]") for index, key in enumerate(keys)]
    for index, column in enumerate(columns):
        if not is_concrete(column):
            raise TypeError(
                f"cuops.Segments.from_keys runs eagerly only, because the number of segments "
                f"depends on the values, but keys[{index}] is traced or lazy; call it outside the "
                "traced function, or on computed arrays"
            )
        if column.ndim != 1:
            raise ValueError(f"keys[{index}] must be 1-D, not of shape {tuple(column.shape)}")
        if len(column) != len(columns[0]):
            raise ValueError(
                f"keys[{index}] has {len(column)} rows, but keys[0] has {len(columns[0])}"
            )
        device, first_device = get_operand_device(column), get_operand_device(columns[0])
        if device != first_device:
            raise ValueError(
                f"keys[{index}] is on {format_device(device)}, but keys[0] is on "
                f"{format_device(first_device)}"
            )
        if device != CPU:
            require_real(Spec((), as_dtype(column.dtype)), "Segments.from_keys")
    return columns


def _attach_source(segments: Segments, source: Array, *, is_pending: bool = False) -> Segments:
    """Record the array type of `source` and, if `is_pending`, the unsynchronized write."""
    description = segments._foreign_description
    segments._source_handler = handler = HANDLERS.get(type(source))
    if is_pending and is_cupy(description):
        segments._cache.record_write("description", get_device_id(description))
    if handler and type(description) not in HANDLERS:
        segments._foreign_description = handler.share_array(description)
    return segments


def _derive_operands(
    segments: Segments,
    x: Array,
    name: str,
    source: Array,
    derive: Callable[[Array], tuple[Array, ...]] | None = None,
) -> tuple[Array, ...]:
    """`source`, or what `derive` makes of it, computed once. Host data follows `x` to its GPU."""
    if is_torch_tensor(source):  # a tracer's, so nothing can be cached
        return derive(source) if derive else (source,)
    device = segments._device
    if device != CPU:
        segments._cache.wait_for_write("description", device, x)
    elif type(source) not in HANDLERS:
        device = get_operand_device(x)
    if derive is None and device == segments._device:
        return (source,)
    if derive and segments._is_partial and is_symbolic(segments.num_rows):
        return derive(source)

    def compute_operands() -> tuple[Array, ...]:
        device_source = source if type(source) in HANDLERS else move_to_device(source, device)
        return freeze_arrays(*(derive(device_source) if derive else (device_source,)))

    return segments._cache.get_arrays(name, device, x, compute_operands)


def _describe_segments(
    segments: Segments, name: str, compute: Callable[[Segments, Array], Array]
) -> Array:
    """The property `name`, which `compute(segments, like)` derives with primitives."""
    as_segments(segments)
    description = segments._offsets if segments._ids is None else segments._ids
    like = segments._foreign_description
    with use_operand_stream(like):
        if type(description) in HANDLERS or is_symbolic(segments.num_rows):
            result = compute(segments, description)
        else:
            (result,) = segments._cache.get_arrays(
                f"public {name}",
                segments._device,
                like,
                lambda: freeze_arrays(compute(segments, description)),
            )
        return _export_array(result, segments._source_handler)


def _export_array(array: Array, handler: Handler | None) -> Array:
    """A private array, in the type of `handler`, through which it cannot be written."""
    if handler is None:
        if type(array) is not np.ndarray:
            return apply(SNAPSHOT, (array,))[0]
        view = array.view()
        view.flags.writeable = False
        return view
    if is_lazy(array):
        return array
    shared = array if type(array) in HANDLERS else handler.share_array(array)
    return handler.apply_primitive(SNAPSHOT, (shared,), ())[0]


def _compute_offsets(segments: Segments, like: Array) -> Array:
    if needs_sort(segments) and (is_lazy(like) or type(like) is np.ndarray):
        zero = broadcast_scalar(np.int64(0), (1,), like)
        lengths = concat([zero, _compute_lengths(segments, like)])
        # Dask's query planning has no cumsum.
        return lengths.rechunk(-1).map_blocks(np.cumsum) if is_lazy(like) else lengths.cumsum()
    return get_segment_layout(segments, like)[0]


def _compute_lengths(segments: Segments, like: Array) -> Array:
    if not needs_sort(segments):
        offsets = get_segment_layout(segments, like)[0]
        return subtract(slice_axis(offsets, 0, 1, None), slice_axis(offsets, 0, None, -1))
    ids = get_row_ids(segments, like)
    zeros = broadcast_scalar(np.int64(0), (segments.num_segments,), ids)
    ones = broadcast_scalar(np.int64(1), ids.shape, ids)
    return scatter_reduce(zeros, 0, ids, ones, Reduction.SUM, mode="drop")


def _compute_ids(segments: Segments, like: Array) -> Array:
    ids = astype(get_row_ids(segments, like), int64)
    count = segments.num_segments
    if is_symbolic(count):
        count = make_extent_array(count, int64, ids)
    return where(compare("less", ids, count), ids, -1)


def _unwrap_description(source: Array) -> Array:
    return get_concrete_array(source, "segments") if is_concrete(source) else unwrap_operand(source)


def _count_lazy_segments(ids: Array) -> int:
    if not is_lazy(ids):
        raise TypeError("cuops needs num_segments for ids that are being traced")
    max_id = -1 if 0 in ids.shape else int(amax(ids).compute())
    return _as_count(max(max_id + 1, 0), "num_segments")


def _as_count(value: Any, name: str) -> Any:
    count = as_extent(value, name)
    if is_static(count) and count < 0:
        raise ValueError(f"{name} is {count}, but must not be negative")
    if type(count) is int:
        require_addressable(Spec((count + 1,), int64), f"{name} = {count}")
    return count
