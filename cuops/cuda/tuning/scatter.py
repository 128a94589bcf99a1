"""Tuning constants of scatter-reduce. The first three also apply to the gather family."""

# Small enough that several blocks, each with a table, share a multiprocessor.
MAX_BLOCK_THREADS = 256
# The shared memory of a block. Four such tables leave half of an H100's L1 cache for loads.
MAX_TABLE_BYTES = 36 * 1024
# Resident blocks with tables, which keep 48 KB of loads in flight per multiprocessor.
TARGET_BLOCKS_PER_SM = 4
# Threads that take four slices have twice the bytes in flight, but need up to 80 registers.
TARGET_VECTOR_BLOCKS_PER_SM = 3

# Whether slices that fit one block take the single-launch kernel without global atomics.
USE_BLOCK_EXCLUSIVE = True
# Whether a thread takes four adjacent slices that share their indices, with vector accesses.
USE_SLICE_VECTORS = True

# Batches of four items. Fewer would not amortize the thread's setup and the table.
MIN_BATCHES_PER_THREAD = 4
# More would let rounding error build up in a thread's float32 running sum.
MAX_BATCHES_PER_THREAD = 128
# A hot target gets one global atomic for each chunk of at least this many items.
MIN_CHUNK_ITEMS = 256
# Fewer do not amortize clearing and merging another replica of a privatized table.
MIN_ITEMS_PER_PRIVATIZED_SLOT = 4
# Claims of a cache slot by a target with no second item then cost a few percent.
TARGET_ITEMS_PER_CACHE_SLOT = 8
# With fewer entries, the first runs of a short chunk could keep a hot target out of the cache.
# 0 turns the cache off.
MIN_CACHE_ENTRIES = 4
# A cache is replicated only while each replica has entries for several hot targets.
MIN_ENTRIES_PER_CACHE_REPLICA = 32
# Lanes of a warp that share a cache replica. More give more entries, but more atomic retries.
TARGET_LANES_PER_CACHE_REPLICA = 4

# From this many items per target, wider accumulators add under 5% to the memory traffic.
MIN_WIDE_ITEMS_PER_TARGET = 64
# Below this many, compare-and-swap on 8- or 16-bit extrema and integer sums beats passes over
# 32-bit accumulators.
MAX_NARROW_ITEMS_PER_TARGET = 8
# The longest slice whose float32 sums are never flushed. Their rounding error is up to 1e-5.
MAX_UNFLUSHED_ITEMS = 512
# Additions to a float32 accumulator between samples. Long gaps give an error of about 1e-5.
TARGET_FLUSH_INTERVAL_ITEMS = 128
# A half type allows this multiple of both, and the error stays below its own rounding.
MAX_HALF_ERROR_RATIO = 16
# Work on only the indexed targets beats passes over all of them, if it is this many times smaller.
MIN_SPARSE_SAVING_RATIO = 2
# Items of broadcast operands that a deterministic scatter sorts at once, in about 500 MB.
MAX_MATERIALIZED_ITEMS = 2**24

SWEEP = {
    "TARGET_BLOCKS_PER_SM": (2, 4, 6, 8),
    "MAX_TABLE_BYTES": (18 * 1024, 36 * 1024, 48 * 1024),
    "MAX_BLOCK_THREADS": (128, 256, 512),
    "TARGET_VECTOR_BLOCKS_PER_SM": (2, 3, 4, 6),
    "TARGET_ITEMS_PER_CACHE_SLOT": (4, 8, 16, 64),
    "TARGET_LANES_PER_CACHE_REPLICA": (1, 2, 4, 8),
    "MIN_BATCHES_PER_THREAD": (2, 4, 8),
    "MIN_SPARSE_SAVING_RATIO": (0, 1, 2, 4, 16),
    "MAX_NARROW_ITEMS_PER_TARGET": (0, 2, 8, 64),
}
