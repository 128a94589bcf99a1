"""Package layering, import-time dependencies, and the coverage of the op table."""

import ast
import configparser
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import cuops
from benchmarks.cases import FAMILIES
from cuops.core.primitive import PRIMITIVES, clear_plans
from cuops.testing import check_gradients
from tests.op_table import AUXILIARY_OPS, OPS

ROOT = Path(__file__).parents[1]
ALLOWED_IMPORTS = {
    "core": set(),
    "cpu": {"core", "ops"},
    "cuda": {"core", "ops"},
    "ops": {"core"},
    "autograd": {"core", "ops"},
    "graph": {"core", "cuda", "ops", "autograd"},
    "interop": {"core", "cuda", "ops", "creation"},
}


def list_imports(path, *, at_import_time=False):
    """The cuops modules that a file imports, without those that only mypy sees."""
    names, stack = [], [ast.parse(path.read_text())]
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        is_skipped = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        if not is_skipped and not (at_import_time and isinstance(node, ast.FunctionDef)):
            stack += ast.iter_child_nodes(node)
    return [name for name in names if name.startswith("cuops.")]


def test_packages_import_only_allowed_layers():
    for package, allowed in ALLOWED_IMPORTS.items():
        for path in (ROOT / "cuops" / package).rglob("*.py"):
            assert {name.split(".")[1] for name in list_imports(path)} <= allowed | {package}, path


def test_no_modules_form_a_cycle_at_import_time():
    graph = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): list_imports(
            path, at_import_time=True
        )
        for path in (ROOT / "cuops").rglob("*.py")
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)


def test_each_family_has_one_name_in_every_layer():
    for layer in ("cuops/ops", "cuops/cpu", "cuops/cuda", "cuda_src", "tests"):
        assert {path.stem for path in (ROOT / layer).iterdir()} >= FAMILIES.keys(), layer


def test_mypy_infers_the_array_type_of_results(tmp_path):
    api = pytest.importorskip("mypy.api")
    script = tmp_path / "example.py"
    script.write_text(
        "import numpy, cuops\n"
        "reveal_type(cuops.topk(numpy.zeros(3), 1).indices)\n"
        "reveal_type(cuops.sum(cuops.zeros([3])))\n"
    )
    report = api.run(["--config-file", str(ROOT / "pyproject.toml"), str(script)])[0]
    assert "numpy.ndarray[" in report.splitlines()[0] and "Tensor" in report.splitlines()[1], report


def test_setup_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    packages = {
        ".".join(p.parent.relative_to(ROOT).parts) for p in ROOT.glob("cuops/**/__init__.py")
    }
    assert set(config["options"]["packages"].split()) == packages | {"cuops.cuda_src"}


def test_importing_loads_no_optional_dependency():
    script = """
import sys, numpy, cuops
cuops.sort(numpy.ones(3, "float32"))
print(*{"cupy", "torch", "dask", "ml_dtypes", "pytest"}.intersection(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).split() == []


def test_the_op_table_covers_every_differentiable_primitive():
    clear_plans()
    for op in OPS + AUXILIARY_OPS:
        if op.differentiable:
            check_gradients(op.call, op.inputs("float64", specials=False), 2, directions=1)
    uncovered = {
        name for name, primitive in PRIMITIVES.items() if primitive.vjp and not primitive.plans
    }
    # These need a second device, a program with unknown extents, or complex numbers.
    assert uncovered == {"to_device", "check_rows", "conjugate"}


def test_every_public_name_is_documented():
    modules = [cuops, cuops.compat, cuops.static, cuops.jit]
    assert [n for m in modules for n in m.__all__ if not getattr(m, n).__doc__] == []
