"""The benchmarks' own code, at tiny sizes."""

import datetime
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from benchmarks import baselines, documentation, results, survey, timing, tuning
from benchmarks.__main__ import main
from benchmarks.cases import CASES, Case, select_cases
from benchmarks.checks import ExpectedResult, WrongResult, as_tuple
from benchmarks.compare import Comparison
from benchmarks.cuops_calls import make_cuops_call
from benchmarks.inputs import LAYOUTS, generate_inputs
from benchmarks.random_shapes import CATEGORIES, REALS, draw_cases

TINY_SCALE = "0.00001"


@pytest.fixture(autouse=True)
def results_directory(monkeypatch, tmp_path):
    """The results directory, moved out of the checkout. Each call is timed once."""
    monkeypatch.setattr(timing, "MIN_SINGLE_RUN_SECONDS", 0)
    monkeypatch.setattr(timing.Machine, "copy_bytes", 2**16)
    monkeypatch.setattr(timing.gc, "collect", lambda: 0)
    monkeypatch.setattr(results, "RESULTS_DIRECTORY", tmp_path.resolve() / "results")
    return results.RESULTS_DIRECTORY


@pytest.fixture
def tiny_cpu_run(monkeypatch):
    monkeypatch.setattr("benchmarks.__main__.CPU_ELEMENTS", 1)


def select_tiny_cases(terms):
    return [case.scale_size(0) for case in select_cases(terms)]


def compare_cases(terms, libraries, timeout=600):
    comparison = Comparison(timing.Machine(), libraries, timeout)
    return list(comparison.run_cases(select_tiny_cases(terms)))


def test_the_table_has_44_cases_and_one_extra():
    assert [case.number for case in CASES if not case.extra] == list(range(1, 45))
    assert len({case.name for case in CASES}) == 45
    assert [case.number for case in select_cases("3, 11-13,backward")] == [3, 11, 12, 13, 44]
    with pytest.raises(SystemExit, match="no case"):
        select_cases("45")


def test_segment_lengths_match_their_named_distribution():
    cases = select_tiny_cases("12,14,15")
    equal, power_law, giant = (np.diff(generate_inputs(case, np).offsets) for case in cases)
    assert equal.min() == equal.max()
    assert power_law.min() >= 1 and power_law.max() > 100 * np.median(power_law)
    assert giant.max() == pytest.approx(giant.sum() / 2, rel=0.01)


@pytest.mark.parametrize("case", select_tiny_cases("2,3,11,14,19,33,41,44"), ids=lambda c: c.name)
def test_one_wrong_element_is_detected(case):
    data = generate_inputs(case, np)
    expected, actual = ExpectedResult(case, data), as_tuple(make_cuops_call(case, data)())
    expected.check_results(actual)
    actual[-1].flat[1] += 1
    for is_baseline in (False, True):
        with pytest.raises(WrongResult):
            expected.check_results(actual, is_baseline=is_baseline)


def test_a_full_run_writes_every_case(results_directory, tiny_cpu_run, capsys):
    assert main(["cpu", "--commit", "abc"]) == 0
    document = json.loads((results_directory / "cpu.json").read_text())
    assert (document["device"], document["commit"], len(document["cases"])) == ("cpu", "abc", 44)
    assert datetime.datetime.fromisoformat(document["timestamp"]).tzinfo
    for row in document["cases"]:
        assert row["speedup"] == min(row["peers"].values()) / row["seconds"]
        assert all("No module named 'torch'" in text for text in row["problems"].values())
    assert "Geometric mean of 44 cases" in capsys.readouterr().out


@pytest.mark.parametrize("options", [["--select", "1"], ["--scale", "0.5"], ["--budget", "0"]])
def test_a_partial_run_needs_an_output(options, results_directory, tiny_cpu_run, monkeypatch):
    monkeypatch.setattr("benchmarks.__main__.CPU_LIBRARIES", ("numpy",))
    main(["cpu", "--commit", "abc", *options])
    assert not results_directory.exists()
    main(["cpu", "--commit", "abc", *options, "--output", str(results_directory.parent)])
    assert not json.loads((results_directory.parent / "cpu.json").read_text())["complete"]


def test_a_wrong_result_fails_only_its_case(monkeypatch):
    monkeypatch.setattr("cuops.sum", lambda x, axis: x[0])
    wrong, correct = compare_cases("1,3", ["numpy"])
    assert "WrongResult" in wrong["error"] and "speedup" not in wrong
    assert "error" not in correct


def test_a_missing_library_is_reported(monkeypatch):
    monkeypatch.setitem(baselines.LIBRARIES, "absent", "absent:iterate_baselines")
    (row,) = compare_cases("1", ["absent", "numpy"])
    assert list(row["problems"]) == ["absent"] and list(row["peers"]) == ["numpy sum"]


def test_compilers_are_skipped_near_the_timeout(monkeypatch):
    monkeypatch.setitem(baselines.LIBRARIES, "torch.compile", baselines.LIBRARIES["numpy"])
    monkeypatch.setattr("benchmarks.compare.RESERVED_SECONDS_PER_CASE", {"torch.compile": 60})
    (row,) = compare_cases("1", ["torch.compile", "numpy"], timeout=50)
    assert "timeout" in row["problems"]["torch.compile"] and list(row["peers"]) == ["numpy sum"]


def test_scaling_also_times_a_tenth():
    comparison = Comparison(timing.Machine(), [], 600)
    (row,) = comparison.run_cases([CASES[0].scale_size(2**-8)], with_growth=True)
    assert row["growth"] > 0


@pytest.mark.parametrize(
    "library, module, terms",
    [
        ("cupyx.sparse", "scipy", "11,13"),
        ("torch.sparse", "torch", "11,13,17"),
        ("jax.jit", "jax", "2,6,9,13,18,25,28,31,33,41,43,44"),
    ],
)
def test_gpu_baselines_are_correct_on_the_host(library, module, terms):
    pytest.importorskip(module)
    if module == "jax":  # its threads and settings would outlive the test
        code = f"from tests.test_benchmarks import *; check_library({library!r}, {terms!r})"
        env = os.environ | {"JAX_PLATFORMS": "cpu"}
        subprocess.run([sys.executable, "-c", code], cwd=results.ROOT, env=env, check=True)
    else:
        check_library(library, terms)


def check_library(library, terms):
    for row in compare_cases(terms, [library]):
        assert row["peers"] and not row["problems"], row


def test_random_cases_depend_only_on_their_seed():
    pairs = draw_cases(1, 120, 4_000_000)
    assert pairs == draw_cases(1, 120, 4_000_000) != draw_cases(2, 120, 4_000_000)
    assert {case.layout for _, case in pairs} == {"", *LAYOUTS}
    assert {case.dtype for _, case in pairs} == set(REALS)
    assert all(500 < case.element_count <= 4_000_000 for _, case in pairs)


def test_a_survey_prints_every_category(monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.__main__.CPU_ELEMENTS", 3000)
    assert main(["survey", "--seed", "1", "--count", "54"]) == 0
    output = capsys.readouterr().out
    assert all(f"| {category} | 6 | " in output for category in CATEGORIES)
    assert "| all | 54 | " in output and "| Case | Interface |" in output


@pytest.mark.parametrize("name", ["amax", "sum"])
def test_a_survey_reports_a_wrong_result(name, monkeypatch):
    monkeypatch.setattr(f"cuops.{name}", lambda x, axis: x[0])
    case = Case(0, "reduce", name, "float32", (9, 5), axis=0)
    (row,) = survey.run_survey(timing.Machine(), [("sums", case)])
    assert "WrongResult" in row["error"] and not row["seconds"]


def test_a_scaled_gpu_run_writes_nothing(cupy, results_directory, capsys):
    others = ["--without", "torch", "torch.sparse", "torch.compile", "jax.jit"]
    assert main(["--select", "10", "--scale", TINY_SCALE, *others]) == 0
    output = capsys.readouterr().out
    assert "cupy argmax, take" in output and "skipped" not in output
    assert not results_directory.exists()


def test_counts(gpusim, capsys):
    main(["counts", "--select", "10", "--scale", TINY_SCALE])
    output = capsys.readouterr().out
    assert "not timings" in output and "64 x 256 | 1.00 | 1 | 0 |" in output


def test_a_sweep_restores_its_constant(cupy, capsys):
    from cuops.cuda.tuning import reduce

    name, values = next(iter(reduce.SWEEP.items()))
    default = getattr(reduce, name)
    main(["sweep", "reduce", "--select", "10", "--constants", name])
    assert capsys.readouterr().out.count(f"| {name} = ") == len({*values} - {default})
    assert getattr(reduce, name) == default


def test_variants_override_existing_constants():
    for experiment in tuning.list_variant_experiments():
        module = __import__(f"cuops.cuda.tuning.{experiment.family}", fromlist=["SWEEP"])
        assert all(
            vars(module).keys() >= overrides.keys() for overrides in experiment.settings.values()
        )


def save_then_hang(options, timeout):
    results.write_json(options, {"saved": True})
    time.sleep(600)


def crash_process(options, timeout):
    os._exit(7)


def test_a_stage_keeps_partial_results_after_a_timeout_or_crash(tmp_path):
    pytest.importorskip("cupy")
    from benchmarks.gpu_report.runner import run_stage

    path, log_path = tmp_path / "partial.json", tmp_path / "log.txt"
    assert run_stage(crash_process, None, 60, log_path) == "failed with exit code 7"
    for timeout in (2, 8, 30):  # starting the process takes longer on a busy machine
        assert run_stage(save_then_hang, path, timeout, log_path) == "timed out"
        if path.exists():
            break
    assert json.loads(path.read_text()) == {"saved": True}


def test_calls(monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.__main__.diagnose_gpu", lambda: "use the CPU")
    monkeypatch.setattr("benchmarks.host_overhead.BATCHES", 1)
    main(["calls", "--calls", "1"])
    output = capsys.readouterr().out
    assert all(text in output for text in ("| to_static |", "Ten ops", "import cuops adds"))


def test_dask(capsys):
    pytest.importorskip("distributed")
    main(["dask", "--gigabytes", "0.0001", "--workers", "1"])
    assert "| segment sum" in capsys.readouterr().out


def test_a_chart_shows_speedups_and_slowdowns(results_directory, tmp_path):
    pytest.importorskip("matplotlib")
    rows = [{"number": 1, "name": "a", "speedup": 4}, {"number": 2, "name": "b", "speedup": 0.25}]
    results.write_json(results_directory / "card.json", {"device": "card", "cases": rows})
    main(["chart", "--output", str(tmp_path)])
    svg_text = (tmp_path / "speedups-card.svg").read_text()
    assert all(text in svg_text for text in ("4.00x", "0.25x", "geometric mean 1.00x"))


def test_the_performance_page_matches_the_results_files():
    text = (results.ROOT / "docs/performance.md").read_text()
    assert documentation.render_tables(text, results.ROOT / "benchmarks/results") == text
