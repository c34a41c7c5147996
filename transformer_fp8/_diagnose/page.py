"""Verdicts, plots and tables as one HTML page: inline SVG, no script, and nothing fetched."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transformer_fp8._diagnose import plots, ranking
from transformer_fp8._diagnose.plots import Plot, Row, text
from transformer_fp8._diagnose.ranking import Sensitivity

_STYLE = """
:root { color-scheme: light dark; --bad: #d6452c; --good: #2e8b57; --dot: #2f7ed8 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
p, li { overflow-wrap: anywhere }
.verdict { border-left: 5px solid var(--good); padding: .6em 1em; background: #8881 }
.verdict.bad { border-color: var(--bad) }
.plots { display: grid; gap: 1em;
  grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 }
svg text { font-size: 11px; fill: currentColor } svg line { stroke: #8884 }
svg path { fill: none; stroke: #888; stroke-width: 1.5 }
svg path.curve { stroke: var(--dot); stroke-width: 2 }
figure ol { margin: 0; font-size: 13px } code { font-size: 13px; overflow-wrap: anywhere }
circle { fill: var(--dot) } circle.bad { fill: var(--bad) } tr.bad { color: var(--bad) }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { padding: .2em .6em; text-align: right;
  border-bottom: 1px solid #8883; white-space: nowrap }
th:first-child, td:first-child { text-align: left }
"""


class Section(NamedTuple):
    title: str
    verdict: str
    ok: bool
    remarks: Sequence[str]
    columns: Sequence[str]
    rows: Sequence[Row]
    plots: Sequence[Plot]


def render(sections: Iterable[Section], opening: str = "") -> str:
    """`opening` is HTML from this module, which comes before the sections."""
    body = "".join(map(_section, sections))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>FP8 comparison</title><style>{_STYLE}</style>"
        f"<h1>FP8 comparison</h1>{opening}{body}</html>\n"
    )


def paragraph(words: str) -> str:
    return f"<p>{text(words)}</p>"


def table(columns: Sequence[str], rows: Iterable[Row]) -> str:
    header = "".join(f"<th>{text(name)}</th>" for name in columns)
    body = "".join(
        f'<tr class="{"bad" if row.blamed else ""}">'
        + "".join(f"<td>{text(cell)}</td>" for cell in row.cells)
        + "</tr>"
        for row in rows
    )
    return f'<div class="scroll"><table><tr>{header}</tr>{body}</table></div>'


def skipping(found: Sensitivity, introduction: str, share: float) -> str:
    """The curve, the layers that cost most, and the names to skip within `share`."""
    points = [(each.work, each.cost) for each in ranking.best_choices(tuple(found.groups))]
    curve = plots.curve("Cost removed. Grey is a choice at random.", "work skipped", points)
    rows = [Row("", cells, blamed=False) for cells in found._costliest()]
    return (
        f"<h2>Which layers to skip</h2>{paragraph(introduction)}"
        f'<div class="plots">{curve}{table(ranking.GROUP_COLUMNS, rows)}</div>'
        f"<details><summary>The names to skip within {share:.0%} of the work</summary>"
        f"<code>skip={text(found.skip(share))}</code></details>"
    )


def _section(section: Section) -> str:
    parts = [f"<h2>{text(section.title)}</h2>"] if section.title else []
    style = "verdict" if section.ok else "verdict bad"
    parts.append(f'<p class="{style}">{text(section.verdict)}</p>')
    if section.remarks:
        parts.append(f"<ul>{''.join(f'<li>{text(item)}</li>' for item in section.remarks)}</ul>")
    if not section.rows:
        return "".join(parts)

    parts.append(
        paragraph(
            "Each dot is a layer, in the order that they ran, and is red if blamed. Grey is what "
            "the recipe should give."
        )
    )
    figures = "".join(plots.by_layer(plot, section.rows) for plot in section.plots)
    parts.append(f'<div class="plots">{figures}</div>')
    # Only a page of several sections gives them titles, and there the tables start folded.
    details = "<details>" if section.title else "<details open>"
    every_layer = table(section.columns, section.rows)
    parts.append(f"{details}<summary>Every layer</summary>{every_layer}</details>")
    return "".join(parts)
