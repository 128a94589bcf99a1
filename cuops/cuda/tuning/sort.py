"""Tuning constants of the sorts."""

# Threads of the smallest tile, at 32 slots each. Five such blocks fit on an H100's multiprocessor,
# so loads overlap with comparisons.
MIN_TILE_THREADS = 128
# The longest row that is sorted in shared memory, which is the most that one block can hold.
MAX_SHARED_SORT_LENGTH = 16384
# That limit for 8- and 16-bit types, whose radix sort takes only one or two passes.
MAX_NARROW_SHARED_SORT_LENGTH = 8192
# Longer rows try the bucket sort first. Up to here, the network is warp-local and has no barrier.
MAX_BITONIC_SORT_LENGTH = 1024
# Along a leading axis, tiles grow to this size to use more of each sector.
MAX_LEADING_AXIS_SLOTS = 8192
# Slots at the end of a tile for segments that begin before them, to avoid a second batch.
TARGET_SEGMENT_OVERLAP_SLOTS = 256
# Bytes of values and indices in a radix pass: enough for long coalesced runs, and few enough for
# three blocks per multiprocessor.
MAX_PASS_BYTES_PER_THREAD = 208
# Each item of a radix pass takes two registers.
MAX_PASS_ITEMS_PER_THREAD = 24
# Blocks of a radix pass that a multiprocessor must have registers for.
MIN_RESIDENT_PASS_BLOCKS = 3
# Histogram blocks per multiprocessor: enough loads in flight, and few global atomics.
TARGET_RESIDENT_COUNT_BLOCKS = 4

# The fan-out of one level of the sample sort. A bucket id is one byte, so 256 is the upper bound.
MAX_BUCKETS = 256
# A tile holds this many of the last level's buckets, or up to twice as many, and is 90% full.
TARGET_BUCKETS_PER_TILE = 4
# With fewer, too many buckets would exceed the tile, so a larger tile or another level is used.
MIN_BUCKETS_PER_TILE = 2.66
# Bucket sizes then vary by 25%, and one bucket in 10^7 exceeds 3 times the mean.
TARGET_SAMPLES_PER_BUCKET = 16
# Adjacent buckets are sorted together up to this size. A larger tile can save a level.
MAX_BUCKET_TILE_ITEMS = 16384
# The cost of one level and of sorting the buckets, in radix passes, by instruction and byte counts.
LEVEL_COST_PASSES = 1.5
BUCKET_SORT_COST_PASSES = 1.25

SWEEP = {
    "LEVEL_COST_PASSES": (1.0, 1.5, 3.0, 8.0),
    "MAX_BITONIC_SORT_LENGTH": (256, 512, 1024, 2048, 16384),
    "MIN_TILE_THREADS": (64, 128, 256),
    "MAX_PASS_BYTES_PER_THREAD": (112, 160, 208),
    "MIN_RESIDENT_PASS_BLOCKS": (2, 3, 4),
    "MAX_PASS_ITEMS_PER_THREAD": (12, 16, 20, 24),
    "MAX_BUCKET_TILE_ITEMS": (4096, 8192, 16384),
    "TARGET_BUCKETS_PER_TILE": (3, 4, 8),
    "MAX_SHARED_SORT_LENGTH": (4096, 8192, 16384),
    "TARGET_SAMPLES_PER_BUCKET": (8, 16),
    "TARGET_SEGMENT_OVERLAP_SLOTS": (128, 256, 512, 1024),
    "TARGET_RESIDENT_COUNT_BLOCKS": (2, 4, 8),
    "MAX_NARROW_SHARED_SORT_LENGTH": (4096, 8192, 16384),
    "MAX_LEADING_AXIS_SLOTS": (4096, 8192, 16384),
}
