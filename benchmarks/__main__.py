"""Check and time cuops beside other libraries. With no command, `gpu` runs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import host_overhead, results, startup, survey, tuning
from benchmarks.baselines import CPU_LIBRARIES, GPU_LIBRARIES
from benchmarks.cases import CASES, select_cases
from benchmarks.compare import Comparison
from benchmarks.counts import print_counts
from benchmarks.random_shapes import draw_cases
from benchmarks.tables import format_case_summary, format_case_table
from benchmarks.timing import Gpu, Machine, count_usable_cores
from cuops.core.devices import diagnose_gpu

CPU_ELEMENTS = 2**22
REPORT_STAGES = ("tests", "cases", "survey", "tuning", "sanitizer")


def main(argv: Sequence[str]) -> int:
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help")):
        argv = ["gpu", *argv]
    options = _make_parser().parse_args(argv)
    return int(options.run(options) or 0)


def _run_report(options: argparse.Namespace) -> bool:
    gpu = Gpu()
    from benchmarks.gpu_report.runner import run_report  # it needs CuPy
    from benchmarks.gpu_report.stages import Options

    select_cases(options.select)
    is_full = not gpu.is_simulated and not options.select and {*options.stages} == {*REPORT_STAGES}
    default = results.RESULTS_DIRECTORY if is_full else results.ROOT / "build" / "gpu-report"
    directory = (options.output or default).resolve()
    stages = [*options.stages, *([] if gpu.is_simulated else ["compile"])]
    commit = options.commit or results.get_current_commit()
    return not run_report(
        Options(gpu.name, gpu.is_simulated, directory, stages, options.select, options.seed, commit)
    )


def _compare_cases(options: argparse.Namespace) -> bool:
    machine = Machine() if options.command == "cpu" else Gpu()
    cases = select_cases(options.select)
    if options.command == "cpu":
        cases = [case.scale_size(CPU_ELEMENTS / case.element_count) for case in cases]
    cases = [case.scale_size(options.scale) for case in cases]
    if machine.is_simulated and options.scale == 1:
        raise SystemExit("The simulator needs small cases: try --scale 0.0001")
    commit = options.commit or results.get_current_commit()
    is_full = len(cases) == len(CASES) and options.scale == 1 and not options.without
    if is_full and not commit:
        raise SystemExit("This is not a git checkout, so name the commit with --commit")

    libraries = [name for name in options.libraries if name not in options.without]
    comparison = Comparison(machine, libraries, options.budget)
    rows = list(comparison.run_cases(cases, with_growth=options.scaling))
    if machine.is_simulated:
        print("Simulated: the results are checked, and no timing is recorded.")
    else:
        print(format_case_table(rows), "", *format_case_summary(rows), sep="\n")
    has_failed = any("error" in row for row in rows)
    is_complete = is_full and not has_failed and all("speedup" in row for row in rows)
    if is_complete or options.output:
        directory = options.output or results.RESULTS_DIRECTORY
        path = directory / f"{results.get_file_stem(machine.name)}.json"
        metadata = {"commit": commit, "complete": is_complete, "bandwidth": comparison.bandwidth}
        results.save_results(path, machine, rows, **metadata)
        print(f"Wrote {path}")
    else:
        print("Nothing is written, as this was not a full run. --output DIR saves any run.")
    return has_failed


def _run_survey(options: argparse.Namespace) -> bool:
    machine = Machine()
    rows = list(survey.run_survey(machine, draw_cases(options.seed, options.count, CPU_ELEMENTS)))
    failures = [f"FAILED: {row['name']}: {row['error']}" for row in rows if "error" in row]
    losses = survey.format_survey_losses(rows, 10, CPU_ELEMENTS // 16)
    print(survey.format_survey_table(rows), losses, *failures, sep="\n\n")
    if options.output:
        results.save_results(options.output / "cpu/survey.json", machine, rows, seed=options.seed)
    return bool(failures)


def _print_counts(options: argparse.Namespace) -> None:
    print_counts(select_cases(options.select), options.scale)


def _time_host(options: argparse.Namespace) -> None:
    machine = Machine() if diagnose_gpu() else Gpu()
    host_overhead.print_call_times(machine, options.calls)
    startup.print_import_time()
    if isinstance(machine, Gpu) and not options.no_compile:
        scale = 2**-8 if machine.is_simulated else 1
        startup.print_first_calls([case.scale_size(scale) for case in select_cases(options.select)])


def _run_sweep(options: argparse.Namespace) -> None:
    cases = select_cases(options.select, select_cases(options.family))
    cases = [case.scale_size(options.scale) for case in cases]
    experiments = tuning.list_sweep_experiments(cases, options.constants)
    if not experiments:
        raise SystemExit(f"The SWEEP of {options.family} has none of {options.constants}")
    rows = list(tuning.run_experiments(Gpu(), experiments))
    problems = [f"case {r['number']}, {k}: {v}" for r in rows for k, v in r["problems"].items()]
    print(tuning.format_sweep_table(rows), *problems, sep="\n")


def _time_dask(options: argparse.Namespace) -> None:
    from benchmarks.cluster import print_cluster_times

    print_cluster_times(options.gigabytes, options.workers)


def _time_groupby(options: argparse.Namespace) -> None:
    from benchmarks.groupby import print_groupby_times

    print_groupby_times(Machine(), options.seed)


def _update_docs(options: argparse.Namespace) -> None:
    from benchmarks.documentation import update_docs

    update_docs(options.results, options.output or results.ROOT / "docs")


def _parse_fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("must be above 0 and at most 1")
    return float(text)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {}
    for name, run, text in (
        ("report", _run_report, "test, time and sanitize every kernel on a GPU, in 9 minutes"),
        ("gpu", _compare_cases, "every case against PyTorch, JAX, CuPy, CUB and cuSPARSE"),
        ("cpu", _compare_cases, "every case at 4M elements, against NumPy and PyTorch"),
        ("survey", _run_survey, "random cases on the CPU, against NumPy and PyTorch"),
        ("groupby", _time_groupby, "group-by jobs on the CPU, against pandas, flox and PyTorch"),
        ("counts", _print_counts, "the GPU simulator's counters for every case; set GPUSIM_SMS=2"),
        ("calls", _time_host, "host time of small calls, of the import and of first calls"),
        ("sweep", _run_sweep, "time the tuning constants of one kernel family"),
        ("dask", _time_dask, "arrays larger than the memory of a local cluster's workers"),
        ("chart", _update_docs, "regenerate the charts and tables of docs/performance.md"),
    ):
        parsers[name] = commands.add_parser(name, help=text, description=text)
        parsers[name].set_defaults(run=run)

    def add_option(names: str, flag: str, text: str, **settings: Any) -> None:
        for name in names.split():
            parsers[name].add_argument(flag, help=text, **settings)

    add_option("report gpu cpu counts calls sweep", "--select", "cases, as in 3,11-18,topk,int8")
    add_option(
        "report", "--stages", "(all)", nargs="+", choices=REPORT_STAGES, default=REPORT_STAGES
    )
    add_option("gpu cpu sweep", "--scale", "fraction of each size", type=_parse_fraction, default=1)
    add_option("counts", "--scale", "fraction of each size (GPUSIM_SMS/128)", type=_parse_fraction)
    for name, libraries, seconds in (("gpu", GPU_LIBRARIES, 450), ("cpu", CPU_LIBRARIES, 300)):
        add_option(name, "--budget", f"timeout in seconds ({seconds})", type=float, default=seconds)
        add_option(name, "--without", "baselines to skip", nargs="+", choices=libraries, default=[])
        parsers[name].set_defaults(libraries=libraries)
    add_option("gpu cpu", "--scaling", "also time a tenth of each size", action="store_true")
    add_option("report gpu cpu", "--commit", "the commit to record, where git cannot tell")
    add_option("report gpu cpu survey chart", "--output", "output directory", type=Path)
    add_option("report survey groupby", "--seed", "of the random cases (0)", type=int, default=0)
    add_option("survey", "--count", "number of cases (126)", type=int, default=126)
    add_option("calls", "--calls", "calls in each timed batch (20)", type=int, default=20)
    add_option("calls", "--no-compile", "skip the first calls", action="store_true")
    add_option("sweep", "family", "a module of cuops.cuda.tuning")
    add_option("sweep", "--constants", "only these names in its SWEEP", nargs="+", default=[])
    add_option("dask", "--gigabytes", "of values (8)", type=float, default=8)
    workers = min(count_usable_cores(), 4)
    add_option("dask", "--workers", "processes (up to 4)", type=int, default=workers)
    add_option(
        "chart", "--results", "input directory", type=Path, default=results.RESULTS_DIRECTORY
    )
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
