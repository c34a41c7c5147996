"""The comparison page's plots, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from transformer_fp8._core.table import printable

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 200, 56, 16, 18, 34
_LAYERS_NAMED = 3
_AXIS_CHARACTERS = 34  # of a layer's name, so that two fit side by side


class Row(NamedTuple):
    layer: str
    cells: Sequence[str]
    blamed: bool


class Plot(NamedTuple):
    """A value for each row. One that is None, zero or not finite is left out."""

    title: str
    measured: Sequence[float | None]
    expected: Sequence[float | None] = ()
    in_percent: bool = False


def text(value: object) -> str:
    return escape(printable(str(value)))


def _x(share: float) -> float:
    return _LEFT + share * (_WIDTH - _LEFT - _RIGHT)


def _y(share: float) -> float:
    return _HEIGHT - _BOTTOM - share * (_HEIGHT - _TOP - _BOTTOM)


def _words(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(words)}</text>'


def _grid_line(y: float, words: str) -> str:
    line = f'<line x1="{_x(0)}" x2="{_x(1)}" y1="{y:.1f}" y2="{y:.1f}"/>'
    return line + _words(_LEFT - 5, y + 4, words, "end")


def _figure(title: str, shapes: list[str], below: str = "") -> str:
    return (
        f"<figure><figcaption>{text(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(title)}">'
        f"{''.join(shapes)}</svg>{below}</figure>"
    )


def _tail(name: str) -> str:
    return name if len(name) <= _AXIS_CHARACTERS else "…" + name[1 - _AXIS_CHARACTERS :]


def by_layer(plot: Plot, rows: Sequence[Row]) -> str:
    """On a logarithmic axis, with the layers in the order that they ran.

    The blamed layers, and then the highest, get a number in the plot and their name below it.
    """

    def points(values: Sequence[float | None]) -> dict[int, float]:
        return {i: value for i, value in enumerate(values) if value and math.isfinite(value)}

    measured, expected = points(plot.measured), points(plot.expected)
    if not measured:
        return ""
    logs = [math.log10(value) for value in (*measured.values(), *expected.values())]
    low, high = math.floor(min(logs)), math.floor(max(logs)) + 1
    names = [row.layer or "(the model)" for row in rows]
    step = _x(1 / len(rows)) - _x(0)

    def x(index: int) -> float:
        return _x((index + 0.5) / len(rows))

    def y(value: float) -> float:
        return _y((math.log10(value) - low) / (high - low))

    def label(value: float) -> str:
        rounded = float(f"{100 * value if plot.in_percent else value:.3g}")
        return f"{rounded:g}%" if plot.in_percent else f"{rounded:,g}"

    ticks = (10.0**power for power in range(low, high + 1, 1 + (high - low) // 8))
    shapes = [_grid_line(y(tick), label(tick)) for tick in ticks]
    shapes.append(_words(_x(0), _y(0) + 16, _tail(names[0]), "start"))
    if len(rows) > 1:
        shapes.append(_words(_x(1), _y(0) + 16, _tail(names[-1]), "end"))
    dashes = (f"M{x(i) - step / 2:.1f} {y(value):.1f}h{step:.1f}" for i, value in expected.items())
    shapes.append(f'<path d="{"".join(dashes)}"/>')
    for i, value in measured.items():
        radius = 4 if rows[i].blamed or step > 8 else 2
        shapes.append(
            f'<circle class="{"bad" if rows[i].blamed else ""}" cx="{x(i):.1f}" '
            f'cy="{y(value):.1f}" r="{radius}">'
            f"<title>{text(names[i])}: {label(value)}</title></circle>"
        )
    named = sorted(measured, key=lambda i: (not rows[i].blamed, -measured[i]))[:_LAYERS_NAMED]
    shapes += [_words(x(i), y(measured[i]) - 6, str(n)) for n, i in enumerate(named, 1)]
    items = "".join(f"<li>{text(names[i])}: {label(measured[i])}</li>" for i in named)
    return _figure(plot.title, shapes, f"<ol>{items}</ol>")


def curve(title: str, x_title: str, points: Sequence[tuple[float, float]]) -> str:
    """Shares against shares, over the diagonal that a choice at random would give."""
    ticks = (0, 0.25, 0.5, 0.75, 1)
    shapes = [_grid_line(_y(tick), f"{tick:.0%}") for tick in ticks]
    shapes += [_words(_x(tick), _y(0) + 16, f"{tick:.0%}") for tick in ticks]
    shapes.append(_words(_x(0.5), _HEIGHT - 3, x_title))
    shapes.append(f'<path d="M{_x(0)} {_y(0)}L{_x(1)} {_y(1)}"/>')
    steps = "".join(f"H{_x(x):.1f}V{_y(y):.1f}" for x, y in points)
    shapes.append(f'<path class="curve" d="M{_x(0)} {_y(0)}{steps}H{_x(1)}"/>')
    return _figure(title, shapes)
