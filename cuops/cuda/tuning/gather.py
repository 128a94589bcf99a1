"""Tuning constants of gather and scatter_unique. Their block and table sizes are in `scatter`."""

# With more result bytes than this per value, a memset and uncoalesced stores add under a tenth.
MAX_STAGED_BYTES_PER_VALUE = 512
# This many batches per thread make its address calculation negligible.
MAX_BATCHES_PER_THREAD = 4
# Chunks stay short until the grid has this many waves of blocks.
TARGET_WAVE_COUNT = 4
# Where a block has whole slices: from one batch of loads per thread, for small calls,
MIN_ITEMS_PER_THREAD = 4
# up to enough to amortize the thread's setup.
MAX_ITEMS_PER_THREAD = 32
# Threads on a contiguous slice. With 32-bit elements they then access at least half a sector.
MIN_LANES_PER_SLICE = 4

SWEEP = {
    "MAX_STAGED_BYTES_PER_VALUE": (128, 512, 2048),
    "MAX_BATCHES_PER_THREAD": (1, 2, 4, 8),
    "MAX_ITEMS_PER_THREAD": (8, 16, 32, 64),
    "MIN_LANES_PER_SLICE": (2, 4, 8),
}
