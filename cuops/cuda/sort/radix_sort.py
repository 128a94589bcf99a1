"""The radix sort of rows of any length, with one pass for each byte that varies."""

from cuops.core.spec import Array
from cuops.cuda.compiler import format_template, load_kernel
from cuops.cuda.params import mirror_constant
from cuops.cuda.sort.layout import SortProblem
from cuops.cuda.sort.multipass import BINS, PassConfig, SortWorkspace
from cuops.cuda.tuning import sort as tuning

_FILE = "sort/radix_sort.cu"


class RadixSort:
    """The launches of `sort/radix_sort.cu`."""

    def __init__(self, workspace: SortWorkspace, problem: SortProblem) -> None:
        dtype = problem.dtype
        config = PassConfig.from_problem(problem)
        summary_bytes = mirror_constant(
            _FILE,
            f"sizeof({format_template('DigitSummary', dtype, config.count_type)})",
            8 + dtype.itemsize * BINS * config.count_bytes,
        )
        rows = workspace.reserve_rows(problem, config, summary_bytes)
        self.params = rows.params
        self.buffers = workspace.reserve_buffers(problem, config, dtype.itemsize - 1)
        self._pass_constants = [
            (rows.params, self.buffers.pack(), digit_index) for digit_index in range(dtype.itemsize)
        ]
        self._shared_bytes = config.shared_bytes
        self._count_grid = rows.get_persistent_grid(tuning.TARGET_RESIDENT_COUNT_BLOCKS)
        self._pass_grid = rows.get_persistent_grid(tuning.MIN_RESIDENT_PASS_BLOCKS)
        self._count_digits = load_kernel(
            _FILE, "count_digits", dtype, config.count_type, config.items
        )
        self._sort_by_digit = load_kernel(
            _FILE,
            "sort_by_digit",
            dtype,
            config.index_type,
            config.count_type,
            config.items,
            tuning.MIN_RESIDENT_PASS_BLOCKS,
            shared_bytes=self._shared_bytes,
        )

    def launch_kernels(self, x: Array, values: Array, indices: Array, workspace: int) -> None:
        self._count_digits(self._count_grid, (BINS,), (x, workspace, self.params))
        arrays = (x, values, indices, workspace)
        for constants in self._pass_constants:
            self._sort_by_digit(self._pass_grid, (BINS,), arrays + constants, self._shared_bytes)
