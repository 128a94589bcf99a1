"""Results files."""

import datetime
import json
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.timing import Machine

ROOT = Path(__file__).resolve().parent.parent
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
VERSIONED_MODULES = ("cuops", "numpy", "ml_dtypes", "cupy", "torch", "triton", "jax")
# A simulator's clock says nothing about a GPU, so these are not recorded for one.
TIMING_KEYS = re.compile(r".*seconds|.*bandwidth|speedup|growth|peers")

type Row = dict[str, Any]


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def get_current_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return process.stdout.strip()


def get_file_stem(device_name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", device_name).strip("-")


def write_json(path: Path, document: object) -> None:
    """Replace the file atomically, since a timeout can end the process at any moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(".partial")
    partial_path.write_text(json.dumps(document, indent=1) + "\n")
    partial_path.replace(path)


def save_results(path: Path, machine: Machine, rows: Sequence[Row], **metadata: Any) -> None:
    if machine.is_simulated:
        rows = [_remove_timings(row) for row in rows]
        metadata = _remove_timings(metadata)
    modules = [sys.modules[name] for name in VERSIONED_MODULES if name in sys.modules]
    versions = {module.__name__: module.__version__ for module in modules}
    document = {
        "device": machine.name,
        "timestamp": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        **metadata,
        **machine.describe_hardware(),
        "versions": {"python": platform.python_version(), **versions},
        "cases": [row for row in rows if not row.get("extra")],
        "extras": [row for row in rows if row.get("extra")],
    }
    write_json(path, document)


def _remove_timings(row: Row) -> Row:
    return {key: value for key, value in row.items() if not TIMING_KEYS.fullmatch(key)}
