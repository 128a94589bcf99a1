"""Reductions along axes. A batch is the loads that one thread has in flight at once."""

# Per multiprocessor: about three times what hides an H100's latency, and still one wave of blocks.
TARGET_BYTES_IN_FLIGHT = 1 << 16
# With enough rows, a thread reads this many batches of a row, to amortize the group reduction.
TARGET_ROW_BATCHES = 16
# Consecutive lanes on a long row: 8 of them read one cache line.
TARGET_ROW_LANES = 8
# Lanes on a row of one batch. Two use whole sectors in each load, but double the instructions;
# a single lane's next load finds the other half of its sector in L1.
MIN_ROW_LANES = 1
# Consecutive lanes on adjacent columns: a warp then reads 512 contiguous bytes.
TARGET_COLUMN_LANES = 32
# A second launch costs about as much as this many sequential batches.
MIN_BATCHES_TO_SPLIT = 16
# Batches per thread in a split, to amortize the group reduction.
MIN_THREAD_BATCHES = 4
# This bounds the rounding error of a float32 sum. Above 256, narrow integer sums could overflow.
MAX_THREAD_BATCHES = 128
# The input bytes of a split per byte of its states, which are stored and loaded: 10% more traffic.
MIN_INPUT_TO_STATE_RATIO = 20
# Shorter runs fill less than a sector, and waste most of a batch.
MIN_RUN_BYTES = 32
# Misaligned rows up to this size are reduced in shared memory, where 32 of them fill a tile.
MAX_TILED_ROW_BYTES = 512
# The limit for a (reduced, inner) matrix with a short or misaligned inner axis. A tile has 16 KB.
MAX_TILED_MATRIX_BYTES = 8192
# `reduce_strided_outputs` needs this many adjacent outputs, so that a warp's loads coalesce.
MIN_STRIDED_OUTPUT_EXTENT = 32
# Its items per output: as many as MAX_THREAD_BATCHES allows a thread of `reduce_columns`.
MAX_STRIDED_OUTPUT_ITEMS = 512
# From this input size, deferring an axis gains more in vector loads than its second launch costs.
MIN_DEFERRED_AXIS_BYTES = 1 << 17
# One block merges an output's states along a deferred axis, in about 10 us at this extent.
MAX_DEFERRED_AXIS_EXTENT = 1 << 14
# The items of a split in `cupy.ReductionKernel`: 16 per thread of its block.
MAX_HIGH_RANK_SPLIT_ITEMS = 8192

SWEEP = {
    "TARGET_BYTES_IN_FLIGHT": (1 << 15, 1 << 16, 3 << 15, 1 << 17, 1 << 19),
    "TARGET_ROW_BATCHES": (4, 8, 16, 32),
    "TARGET_ROW_LANES": (4, 8, 32),
    "MIN_ROW_LANES": (1, 2, 4),
    "TARGET_COLUMN_LANES": (8, 16, 32, 64),
    "MIN_BATCHES_TO_SPLIT": (8, 16, 32),
    "MIN_THREAD_BATCHES": (2, 4, 8),
    "MAX_THREAD_BATCHES": (32, 128),
    "MAX_TILED_ROW_BYTES": (128, 256, 512, 1024),
}
