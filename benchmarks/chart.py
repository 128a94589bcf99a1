"""A chart of each results file's speedups."""

import json
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables import format_mean

FASTER_COLOR, SLOWER_COLOR = "#0072b2", "#d55e00"


def draw_charts(results: Path, docs: Path) -> None:
    paths = sorted(results.glob("*.json"))
    if not paths:
        raise SystemExit(f"{results} holds no results")
    docs.mkdir(parents=True, exist_ok=True)
    for path in paths:
        target = docs / f"speedups-{path.stem}.svg"
        # The same results give the same small file.
        with matplotlib.rc_context({"svg.hashsalt": "cuops", "svg.fonttype": "none"}):
            _draw_figure(json.loads(path.read_text())).savefig(target, metadata={"Date": None})
        print(f"Wrote {target}")


def _draw_figure(document: dict[str, Any]) -> Any:
    """Bars grow from 1x on a log scale, so that half the speed looks as large as twice."""
    rows = [row for row in document["cases"] if "speedup" in row]
    doublings = [math.log2(row["speedup"]) for row in rows]
    figure = Figure(figsize=(11, 1.3 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        range(len(rows)),
        doublings,
        color=[SLOWER_COLOR if d < 0 else FASTER_COLOR for d in doublings],
    )
    axes.bar_label(bars, [f"{row['speedup']:.2f}x" for row in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{r['number']}. {r['name']}" for r in rows], fontsize=8)
    ticks = range(math.floor(min(*doublings, 0) - 0.7), math.ceil(max(*doublings, 0) + 0.7) + 1)
    axes.set_xticks(ticks, [f"{2**t}x" if t >= 0 else f"1/{2**-t}" for t in ticks])
    axes.set(xlim=(ticks[0], ticks[-1]), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("Speedup over the fastest baseline; left of 1x, cuops is slower")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    device = document["cpu"] if document["device"] == "cpu" else document["device"]
    mean = format_mean(row["speedup"] for row in rows)
    figure.suptitle(f"{device}: geometric mean {mean} over {len(rows)} cases")
    return figure
