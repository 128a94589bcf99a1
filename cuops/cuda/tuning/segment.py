"""Tuning constants of the segment reductions, softmax and their gradients."""

# The merge-path length of a segment end, in rows: it moves an 8-byte offset and a result, against
# 4 bytes for a float32 row.
SEGMENT_COST_ROWS = 3
# The bytes that a lane prefetches per tile. 16 warps then keep 64 KB per multiprocessor in flight,
# and flagging and scanning a tile costs less than reducing its rows.
MAX_REDUCE_BYTES_PER_LANE = 128
# The limit for a map, which keeps a tile in registers for longer.
MAX_MAP_BYTES_PER_LANE = 64
# The shared memory for a lane's states. Blocks of 34 KB leave room for the L1 cache.
MAX_STATE_BYTES_PER_LANE = 256
# 6 blocks allow 80 registers per thread, which is enough for two small tiles.
TARGET_BLOCKS_PER_MULTIPROCESSOR = 6
# Partitions per resident warp. A second wave balances the load, and each wave costs a search.
TARGET_WAVES = 2
# A partition's search and its two boundaries cost about as much as two tiles.
MIN_PARTITION_TILES = 2
# A reduction with up to this many rows and segments is one partition, and so needs no fix-up
# launch, which takes 3 us of host time against 11 us for the rest of the call.
MAX_UNPARTITIONED_ROWS = 64
# A partition reads at least this multiple of its state's size, which keeps the carries near a
# tenth of the traffic.
MIN_READ_BYTES_PER_CARRY_BYTE = 32
# This bounds the longest chain of float additions.
MAX_PARTITION_TILES = 256
# A transposed operand is read column by column if a column fills a quarter of a tile.
MIN_COLUMNWISE_ROWS = 128
# The vectors that a lane adds for one weight's gradient, to amortize its indexing and shuffles.
EDGE_DOT_VECTORS_PER_LANE = 4

SWEEP = {
    "MAX_REDUCE_BYTES_PER_LANE": (32, 64, 128),
    "TARGET_BLOCKS_PER_MULTIPROCESSOR": (4, 5, 6, 8),
    "TARGET_WAVES": (1, 2, 4, 8),
    "MAX_STATE_BYTES_PER_LANE": (128, 256),
    "SEGMENT_COST_ROWS": (1, 2, 3, 4, 6),
    "MIN_PARTITION_TILES": (1, 2, 4, 8),
    "MAX_MAP_BYTES_PER_LANE": (32, 64),
}
