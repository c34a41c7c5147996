"""What `compare` returns."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformer_fp8._core.table import printable, table
from transformer_fp8._diagnose import page, plots

_FINDINGS_SHOWN = 10


@dataclass(frozen=True)
class Finding:
    """One problem.

    Attributes:
        cause: Its kind, such as "stale scale". docs/accuracy.md lists them all.
        layer: The layer's name, or None if the problem has no one place.
        message: What was seen, and what to do about it.
    """

    cause: str
    layer: str | None
    message: str

    def __str__(self) -> str:
        place = "" if self.layer is None else f" {self.layer or 'the model'}:"
        return printable(f"[{self.cause}]{place} {self.message}")


@dataclass(frozen=True)
class LayerReport:
    """One layer's errors, which are relative and in the Frobenius norm.

    Attributes:
        name: The layer's name in the model.
        recipe: The recipe that it ran under, as text.
        forward_error: The error of its output.
        forward_expected: What an emulation of the recipe gives for that.
        input_grad_error: The error of its input's gradient, or None if nobody needs that.
        input_grad_expected: What the emulation gives for that.
        weight_grad_error: The error of its weights' gradients, or None if they do not train.
        weight_grad_expected: What the emulation gives for that.
        clipped: The share of values that were too large, in the worst of its three tensors.
        underflowed: The share of values that became zero, likewise.
        outlier_ratio: The input's largest magnitude over its median one.
    """

    name: str
    recipe: str
    forward_error: float
    forward_expected: float
    input_grad_error: float | None
    input_grad_expected: float | None
    weight_grad_error: float | None
    weight_grad_expected: float | None
    clipped: float
    underflowed: float
    outlier_ratio: float

    def _cells(self) -> list[str]:
        pairs = (
            (self.forward_error, self.forward_expected),
            (self.input_grad_error, self.input_grad_expected),
            (self.weight_grad_error, self.weight_grad_expected),
        )
        errors = ["-" if ours is None else f"{ours:.2%} ({due:.2%})" for ours, due in pairs]
        shares = [f"{self.clipped:.2%}", f"{self.underflowed:.2%}", f"{self.outlier_ratio:,.0f}"]
        return [self.name or "(the model)", *errors, *shares]


COLUMNS = (
    *("layer", "forward (expected)", "input grad (expected)", "weight grad (expected)"),
    *("clipped", "underflowed", "outlier ratio"),
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `compare` found. Printing it gives a table of the layers, and the verdict.

    Attributes:
        layers: Each FP8 layer's errors, beside those that its recipe should give.
        findings: The problems, each with a `cause`, a `layer` and a `message`.
        notes: Remarks that are not problems.
        remedy: Keywords for `convert`. It is empty if there is nothing that they could change.
        output_error: The relative error of the model's output.
        reference_loss: The reference's loss, if it returns one.
        candidate_loss: The candidate's loss, if it returns one.
        fused_modules: How many fused paths were judged beside their unfused ones.
    """

    layers: list[LayerReport]
    findings: list[Finding]
    notes: list[str]
    remedy: dict[str, Any]
    output_error: float | None
    reference_loss: float | None
    candidate_loss: float | None
    fused_modules: int = 0

    @property
    def ok(self) -> bool:
        """Whether there is no finding, so that the difference is rounding."""
        return not self.findings

    @property
    def verdict(self) -> str:
        """The conclusion, in a sentence or two."""
        if self.findings:
            others = len(self.findings) - 1
            more = f" There are {others} more findings." if others else ""
            return f"This is not just rounding. {self.findings[0]}{more}"
        if not self.layers:
            return "No layer ran in FP8, and the models agree."
        errors = sorted(layer.forward_error for layer in self.layers)
        total = ""
        if self.output_error is not None:
            total = f", and the model's output by {self.output_error:.1%}"
        return (
            "The difference is FP8 rounding, not a bug. Each layer errs as much as its recipe "
            f"should: the median one by {errors[len(errors) // 2]:.1%}{total}."
        )

    def _closing_lines(self) -> list[str]:
        lines = [f"Note: {note}" for note in self.notes]
        if self.reference_loss is not None and self.candidate_loss is not None:
            lines.append(f"Loss: {self.reference_loss:.5g}, and in FP8 {self.candidate_loss:.5g}.")
        if self.fused_modules and self.ok:
            lines.append(
                f"Fused: {self.fused_modules} modules, as accurate as their unfused paths."
            )
        lines.append(f"Verdict: {self.verdict}")
        if self.remedy:
            keywords = ", ".join(f"{name}={value!r}" for name, value in self.remedy.items())
            lines.append(f"Remedy: convert(model, {keywords})")
        return [printable(line) for line in lines]

    def _summary(self) -> str:
        lines = [f"- {finding}" for finding in self.findings[1:_FINDINGS_SHOWN]]
        lines += self._closing_lines()
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)

    def __str__(self) -> str:
        if not self.layers:
            return self._summary()
        return f"{table(COLUMNS, (layer._cells() for layer in self.layers))}\n\n{self._summary()}"

    __repr__ = __str__

    def to_json(self) -> str:
        """The report as JSON. A value that is not finite becomes null, and a recipe its repr."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return json.dumps(_plain({"ok": self.ok, "verdict": self.verdict} | fields), indent=1)

    def to_html(self) -> str:
        """One self-contained page, with plots."""
        return html_page({"": self})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report to a file.

        Args:
            path: Its suffix, `.json` or `.html`, chooses the form.
        """
        writers = {".json": self.to_json, ".html": self.to_html}
        if (suffix := Path(path).suffix.lower()) not in writers:
            raise ValueError(f"path must end in .json or .html, not {str(path)!r}")
        Path(path).write_text(writers[suffix](), encoding="utf-8")


def html_page(reports: dict[str, Report], opening: str = "") -> str:
    """One page, with a section under each report's title."""
    return page.render((_section(title, report) for title, report in reports.items()), opening)


def _section(title: str, report: Report) -> page.Section:
    def series(field: str) -> list[float | None]:
        return [getattr(layer, field) for layer in report.layers]

    def errors(caption: str, product: str) -> plots.Plot:
        measured, expected = series(f"{product}_error"), series(f"{product}_expected")
        return plots.Plot(caption, measured, expected, in_percent=True)

    blamed = {finding.layer for finding in report.findings}
    closing = [line for line in report._closing_lines() if not line.startswith("Verdict")]
    return page.Section(
        title=title,
        verdict=report.verdict,
        ok=report.ok,
        remarks=[*map(str, report.findings[1:]), *closing],
        columns=COLUMNS,
        rows=[
            plots.Row(layer.name, layer._cells(), layer.name in blamed) for layer in report.layers
        ],
        plots=[
            errors("Forward error", "forward"),
            errors("Input gradient error", "input_grad"),
            errors("Weight gradient error", "weight_grad"),
            plots.Plot("Outlier ratio of the input", series("outlier_ratio")),
        ],
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Finding | LayerReport):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else repr(value)
