"""Results as tables and as a plot."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from transformer_fp8._core.table import table

Result = dict[str, Any]  # a suite, a title and rows


def _growth(short: int, long: int) -> tuple[str, str]:
    return f"{short / 2**20:.1f} to {long / 2**20:.1f}", f"{long / short:.2f}x"


def text(result: Result) -> str:
    rows, heading = result["rows"], f"{result['suite']}: {result['title']}"
    if "saved_bytes" in rows[0]:
        first = rows[0]["saved_bytes"]
        cells = [
            (r["name"], f"{r['saved_bytes']:,}", f"{r['saved_bytes'] / first:.2f}x") for r in rows
        ]
        return f"{heading}\n{table(('', 'bytes a token', 'ratio'), cells)}"
    if "peaks" in rows[0]:
        grown = [(row["name"], *_growth(*row["peaks"]), *_growth(*row["saved"])) for row in rows]
        return f"{heading}\n{table(('', 'peak MiB', 'growth', 'saved MiB', 'growth'), grown)}"
    estimated = any("estimated_ms" in row for row in rows)
    timed = [
        (
            row["name"],
            f"{row['median_ms']:.4g}",
            *(
                [f"{row['estimated_ms']:.4g}" if "estimated_ms" in row else "-"]
                if estimated
                else []
            ),
            f"{row['min_ms']:.4g} to {row['max_ms']:.4g}",
            f"{row['speed']:#.3g}x",
            "-" if row["roofline_share"] is None else f"{row['roofline_share']:.0%}",
            "-" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:.1f}",
        )
        for row in rows
        if "failed" not in row
    ]
    times = ("median ms", "estimated ms") if estimated else ("median ms",)
    header = ("", *times, "range", "speed", "roofline", "peak MiB")
    failed = [f"{row['name']} does not run: {row['failed']}" for row in rows if "failed" in row]
    if "no_estimate" in result:
        failed.append(f"There is no estimate: {result['no_estimate']}")
    return "\n".join([heading, table(header, timed), *failed])


def break_even(results: list[Result]) -> str | None:
    """The first shape of the sweep from which the faster recipe never loses to the baseline."""
    found = None
    for result in results:
        wins = max(row["speed"] for row in result["rows"][1:]) >= 1
        found = (found or result["title"]) if wins else None
    return found


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    timed = [(r, [row for row in r["rows"] if "speed" in row]) for r in results]
    timed = [(result, rows) for result, rows in timed if rows]
    across = max(1, min(3, len(timed)))
    down = max(1, math.ceil(len(timed) / across))
    figure = Figure(figsize=(4.6 * across, 0.4 + 1.9 * down), layout="constrained")
    for place, (result, rows) in enumerate(timed, 1):
        axes = figure.add_subplot(down, across, place)
        spread = [
            [row["speed"] - row["min_speed"] for row in rows],
            [row["max_speed"] - row["speed"] for row in rows],
        ]
        foreign = [row["name"].startswith(("torchao", "Transformer E")) for row in rows[1:]]
        colours = ["grey", *("C1" if theirs else "C0" for theirs in foreign)]
        axes.barh([r["name"] for r in rows], [r["speed"] for r in rows], xerr=spread, color=colours)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.set_title(f"{result['suite']}: {result['title']}", fontsize=8, loc="right")
    figure.suptitle("Speed over the baseline's: median and range", fontsize=10)
    figure.savefig(path, dpi=90)
