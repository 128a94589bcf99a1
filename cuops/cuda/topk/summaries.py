"""The launches that write the extremum of each chunk and tile of long rows."""

from cuops.core.dtypes import DType
from cuops.core.integer_math import ceil_div, compute_log2, round_up_to_power_of_two
from cuops.cuda.axes import VECTOR_BYTES
from cuops.cuda.compiler import load_kernel
from cuops.cuda.memory import Workspace
from cuops.cuda.params import mirror_constant
from cuops.cuda.topk.kernels import LARGE_BLOCK_THREADS, BlockSelect
from cuops.cuda.topk.params import Launch, TopkParams, make_launch
from cuops.cuda.tuning import topk as tuning

_FILE = "topk/summaries.cu"
_THREADS = mirror_constant(_FILE, "SUMMARY_THREADS", 128)
_MAX_CHUNKS_PER_TILE = mirror_constant(_FILE, "MAX_CHUNKS_PER_TILE", 1024)


def set_summary_sizes(params: TopkParams, block: BlockSelect, item_count: int) -> None:
    """Set the chunk size, tile size and shortest summarized row, for `item_count` items in all."""
    itemsize = block.dtype.itemsize
    chunk_size = max(tuning.MIN_CHUNK_ITEMS, 128 // itemsize)  # at least a cache line
    total = round_up_to_power_of_two(item_count)
    tile_size = max(
        tuning.MIN_TILE_BYTES // itemsize,
        min(total // tuning.TARGET_TILE_COUNT, tuning.TARGET_TILE_BYTES // itemsize),
        total // (16 * LARGE_BLOCK_THREADS),  # so that a large block ranks all tiles in one step
        chunk_size,
    )
    tile_size = min(tile_size, chunk_size * _MAX_CHUNKS_PER_TILE)
    # Dense rows that are long for their k can use longer chunks, which are cheaper to reduce.
    by_length = params.length // (params.k * tuning.TARGET_CHUNKS_PER_RESULT)
    chunk_size = max(chunk_size, min(round_up_to_power_of_two(by_length), tile_size // 64))
    params.log2_chunk_size = compute_log2(chunk_size)
    params.log2_tile_size = compute_log2(tile_size)
    params.min_summarized_length = max(
        tuning.MAX_UNSUMMARIZED_BYTES_PER_THREAD * block.threads // itemsize + 1,
        tuning.MIN_CHUNKS_PER_RESULT * params.k * chunk_size,
    )


def plan_row_summary(
    dtype: DType, params: TopkParams, tile_count: int, workspace: Workspace, *, is_listed: bool
) -> Launch:
    """Summarize at most `tile_count` tiles, and set the offsets of both levels in `params`."""
    _reserve_chunks(dtype, params, tile_count, workspace)
    params.tile_extrema_offset = workspace.reserve(tile_count * dtype.itemsize)
    kernel = load_kernel(_FILE, "summarize_rows", dtype)
    return make_launch(kernel, tile_count, _THREADS, params.pack(), is_listed=is_listed)


def plan_column_summary(
    dtype: DType, params: TopkParams, chunk_size: int, workspace: Workspace
) -> Launch:
    """Summarize dense rows that are interleaved in memory, and describe the summary in `params`."""
    tile_size = chunk_size * VECTOR_BYTES // dtype.itemsize  # only pads summaries to whole vectors
    params.log2_chunk_size = compute_log2(chunk_size)
    params.log2_tile_size = compute_log2(tile_size)
    params.tiles_per_row = ceil_div(params.length, tile_size)
    params.min_summarized_length = 0
    _reserve_chunks(dtype, params, params.row_count * params.tiles_per_row, workspace)
    block_count = ceil_div(params.row_count * ceil_div(params.length, chunk_size), _THREADS)
    kernel = load_kernel(_FILE, "summarize_columns", dtype)
    return make_launch(kernel, block_count, _THREADS, params.pack())


def _reserve_chunks(
    dtype: DType, params: TopkParams, tile_count: int, workspace: Workspace
) -> None:
    chunk_count = tile_count << (params.log2_tile_size - params.log2_chunk_size)
    params.chunk_extrema_offset = workspace.reserve(chunk_count * dtype.itemsize)
