"""Tuning constants of `topk` and `segment_topk`, derived from counters rather than timings."""

# Above this, a warp's hierarchical selection takes fewer instructions than the register networks.
MAX_SHORT_ROW_LENGTH = 512
# That selection's fixed cost is close to that of sorting this many items in registers.
MAX_REGISTER_SORT_LENGTH = 128
# With more lanes per column, a block's four warps do not share whole sectors through L1.
MAX_COLUMN_LANES = 16
# Merging two lanes' lists costs as much as reading K more items, so a lane should read several K.
TARGET_ITEMS_PER_LANE = 32
# With fewer items for each thread of a block, its steps cost more than reading the row.
MIN_ITEMS_PER_THREAD = 64
# A warp ranks only 256 ranges per step, so it would reread much of a longer row from memory.
MAX_WARP_ROW_LENGTH = 16384
# Blocks grow until each multiprocessor has this many threads, with 64 bytes in flight each.
TARGET_THREADS_PER_MULTIPROCESSOR = 1024
# With fewer rows, one block per row loads the GPU unevenly.
MIN_UNSUMMARIZED_ROWS_PER_MULTIPROCESSOR = 3
# A block reads this much in eight round trips to memory, which is about the cost of a launch.
MAX_UNSUMMARIZED_BYTES_PER_THREAD = 512
# With fewer chunks in a row, rereading the selected chunks costs too much.
MIN_CHUNKS_PER_RESULT = 8
# Chunks grow until a row has only this many per result, where rereading is still negligible.
TARGET_CHUNKS_PER_RESULT = 1024
# The minimum along a leading axis, where each item that is reread costs a whole sector.
MIN_COLUMN_CHUNKS_PER_RESULT = 40
# Writing and reading the summary then adds a sixteenth to the traffic.
MIN_CHUNK_ITEMS = 32
# A thread that reduces part of a column makes at least two batches of loads.
MIN_COLUMN_CHUNK_ITEMS = 16
# A tile gives each thread at least four 16-byte loads.
MIN_TILE_BYTES = 8192
# With sixteen loads per thread, locating a tile is a small part of its cost.
TARGET_TILE_BYTES = 32768
# Tiles grow towards that size while there are this many, about what a large GPU runs at once.
TARGET_TILE_COUNT = 1024
# A lane reads at most this many items of a segment, because the rest of its warp waits for it.
MAX_SEGMENT_ITEMS_PER_LANE = 64
# Lanes per medium segment. Eight 4-byte items fill a sector.
DEFAULT_MEDIUM_LANES = 8
# A launch whose work is counted on the device has at most this many times the resident blocks.
MAX_WORK_LIST_WAVES = 4
# If k elements sort in shared memory, the radix select runs on rows this many times longer.
MIN_LENGTH_PER_SELECTED = 3
# It also runs if a full sort needs more workspace than this many times the input and result bytes.
MAX_WORKSPACE_RATIO = 2
# Tiles of the radix select per resident block, so that few blocks idle at the end of a phase.
TARGET_SELECT_TILES_PER_BLOCK = 2
# Each such tile scans 2048 counts per pass, so it has several times as many items.
MIN_SELECT_TILE_ITEMS = 16384

SWEEP = {
    "TARGET_THREADS_PER_MULTIPROCESSOR": (512, 1024, 2048),
    "TARGET_ITEMS_PER_LANE": (16, 32, 64),
    "MAX_SHORT_ROW_LENGTH": (128, 256, 512, 1024),
    "MIN_UNSUMMARIZED_ROWS_PER_MULTIPROCESSOR": (1, 3, 8),
    "MIN_ITEMS_PER_THREAD": (16, 64, 256),
    "MAX_UNSUMMARIZED_BYTES_PER_THREAD": (128, 512, 2048),
    "MIN_CHUNK_ITEMS": (32, 64, 128),
    "TARGET_TILE_BYTES": (16384, 32768, 65536),
    "MIN_TILE_BYTES": (4096, 8192, 32768),
    "MAX_WARP_ROW_LENGTH": (4096, 16384, 65536),
    "MAX_REGISTER_SORT_LENGTH": (64, 128, 256),
    "MIN_LENGTH_PER_SELECTED": (2, 3, 8),
    "MAX_COLUMN_LANES": (4, 16, 32),
    "MIN_COLUMN_CHUNKS_PER_RESULT": (4, 16, 40),
    "MAX_SEGMENT_ITEMS_PER_LANE": (32, 64, 128),
}
