"""Markdown tables of results."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.results import Row


def format_microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.1f}"


def format_mean(ratios: Iterable[float]) -> str:
    ratios = list(ratios)
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "-"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def format_case_table(rows: Sequence[Row]) -> str:
    header = ["#", "Case", "cuops, us", "Of copy bandwidth", "Fastest baseline", "Its us"]
    has_growth = any("growth" in row for row in rows)

    def format_cells(row: Row) -> list[object]:
        baselines = row.get("peers", {})
        fastest = min(baselines, key=baselines.get, default="-")
        cells = [
            row["number"],
            row["name"] + (" (in no mean)" if row["extra"] else ""),
            format_microseconds(row.get("seconds")),
            f"{row['share_of_bandwidth']:.0%}" if "share_of_bandwidth" in row else "-",
            fastest,
            format_microseconds(baselines.get(fastest)),
            f"{row['speedup']:.2f}x" if "speedup" in row else "-",
        ]
        growth = f"{row['growth']:.1f}x" if "growth" in row else "-"
        return [*cells, growth] if has_growth else cells

    header += ["Speedup", "Time for 10x the size"] if has_growth else ["Speedup"]
    return format_table(header, map(format_cells, rows))


def format_case_summary(rows: Sequence[Row]) -> list[str]:
    """One line for each failure, each missing baseline and each mean."""
    lines = [f"FAILED: case {row['number']}: {row['error']}" for row in rows if "error" in row]
    for baseline in sorted({name for row in rows for name in row["problems"]}):
        affected = [row for row in rows if baseline in row["problems"]]
        numbers = ", ".join(str(row["number"]) for row in affected)
        reason = affected[0]["problems"][baseline][:100]
        lines.append(f"{baseline} is skipped in cases {numbers}: {reason}")
    timed = [row for row in rows if "speedup" in row and not row["extra"]]
    segmented = [row for row in timed if row["kind"].startswith(("segment", "topk"))]
    for label, group in (("cases", timed), ("segment and top-k cases", segmented)):
        if group:
            mean = format_mean(row["speedup"] for row in group)
            lines.append(f"Geometric mean of {len(group)} {label}: {mean}")
    return lines
