"""The simulator's counters for each case, as a Markdown table."""

import importlib
from collections.abc import Sequence

from benchmarks.cases import Case
from benchmarks.checks import ExpectedResult, as_tuple
from benchmarks.cuops_calls import make_cuops_call
from benchmarks.inputs import count_compulsory_bytes, generate_inputs
from benchmarks.tables import format_table
from benchmarks.timing import Gpu

FULL_MULTIPROCESSORS = 128  # an H100's 132, rounded so that sizes stay powers of two
WARP = 32
COLUMNS = (
    "#",
    "Case, at the size counted",
    "Bytes / compulsory",
    "Launches + memsets",
    "Synchronizations",
    "Lane instructions / element",
    "Bank conflicts / element",
    "Lowest occupancy",
    "Spilled bytes",
)


def print_counts(cases: Sequence[Case], scale: float | None) -> None:
    """By default each multiprocessor gets about the work that it would get on an H100."""
    gpu = Gpu()
    if not gpu.is_simulated:
        raise SystemExit("Only the GPU simulator has these counters.")
    multiprocessors = gpu.attributes["MultiProcessorCount"]
    if scale is None:
        if multiprocessors > 8:
            raise SystemExit("Set GPUSIM_SMS=2 (the cases shrink in proportion), or give --scale.")
        scale = multiprocessors / FULL_MULTIPROCESSORS
    print(
        f"Counts, not timings, from {gpu.name} with {multiprocessors} multiprocessors, "
        f"at about 1/{1 / scale:.0f} of each case's size. Occupancy is the most "
        "that a kernel's registers and shared memory allow.\n"
    )
    print(format_table(COLUMNS, (_count_case(case.scale_size(scale), gpu) for case in cases)))


def _count_case(case: Case, gpu: Gpu) -> list[object]:
    data = generate_inputs(case, gpu.xp)
    call = make_cuops_call(case, data)
    with importlib.import_module("gpusim").trace() as trace:
        results = as_tuple(call())
    ExpectedResult(case, data.map_arrays(gpu.xp.asnumpy)).check_results(
        [array.get() for array in results]
    )
    memsets = len(trace.of_kind("memset"))
    resident = min(kernel["blocks_per_sm"] * kernel["threads"] for kernel in trace.kernels)
    return [
        case.number,
        case.name,
        f"{trace.memory_bytes / count_compulsory_bytes(case, data, results):.2f}",
        f"{len(trace.kernels)} + {memsets}" if memsets else len(trace.kernels),
        trace.syncs,
        f"{WARP * trace.total('instructions') / case.element_count:.1f}",
        f"{trace.total('bank_conflicts') / case.element_count:.3f}",
        f"{resident / gpu.attributes['MaxThreadsPerMultiProcessor']:.0%}",
        trace.total("spilled_bytes"),
    ]
