"""The NumPy path's thresholds, read when a plan is made or run.

The times are for one thread and 4M float32 elements, unless they say otherwise, with NumPy 2.4 on
an AMD EPYC (AVX2, 512 KiB of L2, 32 MiB of L3).
"""

# Tiling, for every family.
# Up to this many elements always go directly to NumPy: tiling adds 6 to 30 us to a call.
MAX_DIRECT_ELEMENTS = 1024
# Up to this many elements of a half type are cast by NumPy, at 0.5 ns (bfloat16) or 2 ns (float16).
MAX_DIRECT_CAST_ELEMENTS = 4096
# Elements in a tile: few enough for the cache, and enough that each NumPy call amortizes a switch
# of the GIL. On two threads, the benchmark's mean is 3% lower at half this, 11% at a quarter.
TILE_ELEMENTS = 1 << 18
# The tile of a kernel with no large temporary. Each tile costs about 25 us of Python, against
# 300 us for the maximum of the whole array.
STREAMING_TILE_BYTES = 1 << 23
# Such a kernel is not tiled up to this size. Two tiles add 40 us to the 200 us that 9 MB take, and
# waking a thread saves no more than that.
MAX_UNTILED_BYTES = 12 << 20
# The minimum length of a split, so that partial results are a small fraction of the input.
MIN_SPLIT_LENGTH = 64
# Each thread gets at least this many tiles, which bounds the threads' combined workspace.
MIN_TILES_PER_THREAD = 4

# Reduce.
# Shorter rows are transposed. NumPy spends 25 to 50 ns on a row, and a transposition about 1 ns
# on an element.
MIN_UNTRANSPOSED_LENGTH = 48
# The same for sums, where `einsum` spends 6 ns on a row: 2.8 ms on rows of 8, 3.4 ms transposed.
MIN_UNTRANSPOSED_SUM_LENGTH = 8
# The same for `argmax`, whose vector loop needs 128 bytes: 3 ms on rows of 32, 14 ms on 8.
MIN_UNTRANSPOSED_ARG_BYTES = 128
# Narrow tiles are reshaped to this width. A maximum takes 17 ms at width 8, 2.5 ms at 64 and
# 0.56 ms at 1024.
TARGET_ROW_WIDTH = 2048
# Columns are searched in about this many chunks: 2.2 ms on axis 0 of 4096 x 1024, 3.5 ms in one.
TARGET_COLUMN_CHUNKS = 64
# The most sequential float32 additions. Their error is under MAX_SUM_DEPTH * 2**-24, or 8e-6.
MAX_SUM_DEPTH = 128
# The row length at that depth for `einsum`, with its 16 lanes: 0.5 ms, against 0.9 ms pairwise.
MAX_EINSUM_LENGTH = 2048

# The cost model of `reduce/direct.py`, which chooses between NumPy's reductions and tiling.
# Per call:
TILING_OVERHEAD_NS = 12000
EINSUM_CALL_NS = 1280
EXTREMUM_CALL_NS = 640.0
# Per start of NumPy's inner loop:
LOOP_NS = 20
EINSUM_LOOP_NS = 5
EXTREMUM_LOOP_NS = 40
# Per element, in addition to a vectorized loop:
SCALAR_NS = 0.17  # a cast, or a scalar addition
TILE_COPY_NS = 0.34
REDUCEAT_SUM_NS = 0.34
STRIDED_EINSUM_NS = 0.68
STRIDED_ROW_NS = 0.34  # an extremum whose strided inner loop is the reduced axis
STRIDED_COLUMN_NS = 1.02  # an extremum whose strided inner loop is any other axis
STRIDED_REDUCEAT_NS = 0.51  # an extremum by `reduceat`

# Sort and top-k.
# NumPy merges this many elements, times the bits of a row's length, in the 35 us that packing takes
# to start. Packing float64 takes twice that.
MAX_MERGE_SORT_WORK = 12 << 10
# Up to this many elements of at most 32 bits are packed with no tiling and no search for their
# range: 17 us for 1236 float32 values, against 38 us.
MAX_UNTILED_SORT_ELEMENTS = 1 << 14
# Rows of bytes from this length are left to NumPy, which counts them at 4 ns an element.
MIN_COUNTING_SORT_LENGTH = 128
# Rows of segments that are sorted together. Twice this still leaves room for a segment, a 32-bit
# key and an index in one word.
SORT_BATCH_ROWS = 1 << 15
# Rows from this length are tested for presortedness. A sorted row takes 11 ms merged, 90 ms packed.
MIN_PRESORTED_CHECK_LENGTH = 4096
# Shorter rows are fully sorted for their top k, at 5 ns an element. From here on it takes 8 ns.
MIN_FILTER_LENGTH = 65
# Groups for each of the k: with 4, about 1.15 k elements of a random row reach the threshold.
FILTER_GROUPS_PER_RESULT = 4

# Segmented scan. The speeds are geometric means over 1-D and wide inputs of up to 1M elements.
# The states in a tile, which costs about 300 NumPy calls. Half this is 15% slower, and twice this
# under 5% faster.
SCAN_TILE_BYTES = 1 << 21
# The rows in a block. Half this is 10% slower.
SCAN_BLOCK_ROWS = 16
# The bytes of blocks that are transposed at once: 0.8 ns for a float64, and 2 ns in 1 MB chunks.
SCAN_CHUNK_BYTES = 1 << 16
# Up to this many elements are scanned by doubling. A quarter of this, or twice, is 10% slower.
MAX_DOUBLING_SCAN_ELEMENTS = 2048

# Segment.
# Rows from this width are batched by segment length. A sum at width 64 takes 3 ms, and 14 ms by
# `reduceat`; at width 4, 10 to 14 ms against 9 ms. A scatter at width 4 takes 43 ms against 26 ms.
MIN_BATCHED_WIDTH = 8
# Fewer elements do not amortize the 30 us that each batch costs. In that count, each result adds
# its cost in `reduceat`, and each row subtracts its cost in a batch.
MIN_BATCHED_ELEMENTS = 1 << 18
RESULT_COST = 16
ROW_COST = 24
# Gathering this many elements costs as much as a batch. So a batch has no more padding, and a
# segment of this size is reduced in place.
MAX_PADDING_ELEMENTS = 1 << 16
# Elements in a batch. On two threads, a scatter at width 64 takes 3.1 ms, and 4 ms with half this.
BATCH_ELEMENTS = 1 << 19
# Elements in a chunk of a statistic by `ufunc.at`, whose ids and values then stay in the L2 cache.
BY_ID_CHUNK_ELEMENTS = 1 << 14

# Scatter.
# A scatter of fewer elements does not amortize sorting its rows.
MIN_SORTED_SCATTER_ELEMENTS = 1 << 16
# From this many narrow rows, a scatter takes one column at a time, at 8 us each.
MIN_COLUMNWISE_ROWS = 1 << 12
# With more targets than this for each item, a scatter sorts the items (40 ns each) and does not
# widen the targets (5 ns each).
MIN_SPARSE_TARGET_RATIO = 8
