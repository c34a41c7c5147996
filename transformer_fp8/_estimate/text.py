"""An estimate as tables."""

from __future__ import annotations

import textwrap
from typing import Any

from transformer_fp8._core.table import printable, table
from transformer_fp8._estimate.costs import GROUPS, OTHER
from transformer_fp8._estimate.report import Report

_WIDTH = 100


def text(report: Report, operators: bool) -> str:
    results = report["results"]
    parts = [_heading(report), _times(results), _memory(results), _small_layers(report["layers"])]
    if operators:
        parts += map(_operators, results)
    lines = [*report["notes"], rates_line(report["rates"]), *report["assumptions"]]
    bullet: dict[str, Any] = {"initial_indent": "- ", "subsequent_indent": "  "}
    parts.append("\n".join(textwrap.fill(printable(line), _WIDTH, **bullet) for line in lines))
    return "\n\n".join(parts)


def _heading(report: Report) -> str:
    facts = [f"{report['batch']:,} x {report['tokens']:,} tokens"]
    if report["ranks"] > 1:
        facts = [f"{facts[0]} on each of {report['ranks']:,} ranks"]
    if report["lora_rank"]:
        targets = ", ".join(report["lora_targets"]) or "all linear layers"
        facts.append(f"LoRA of rank {report['lora_rank']} on {targets}")
    if report["documents"]:
        source = " from te.pack" if report["pack"] else ""
        facts.append(f"{len(report['documents']):,} packed documents{source}")
    if report["window"]:
        facts.append(f"a window of {report['window']:,}")
    if report["checkpointing"]:
        facts.append("checkpointing")
    if not report["fuse"]:
        facts.append("fuse=False")
    if report["optimizer"]:
        facts.append(f"{report['optimizer']} state")
    options = ("remainders", "step_in_backward", "fused_loss")
    facts += [f"{option}=True" for option in options if report[option]]
    return (
        f"{report['model']}, {report['parameters'] / 1e6:,.0f}M parameters: {', '.join(facts)}\n"
        f"Every time is an ESTIMATE for one {report['card']}, from the rates below. Nothing ran."
    )


def _ms(figures: dict[str, Any]) -> str:
    ms = figures["estimated_ms"]
    return f"{ms:,.0f}" if ms >= 1000 else f"{ms:.1f}" if ms >= 100 else f"{ms:.2f}"


def _gb(figures: dict[str, Any]) -> str:
    return f"{figures['bytes'] / 1e9:,.2f}"


def _times(results: list[dict[str, Any]]) -> str:
    rows = [
        (
            result["name"],
            _ms(result),
            f"{result['estimated_speed']:.2f}x",
            *(_ms(result["groups"][group]) for group in GROUPS),
            _gb(result),
            _gb(result["groups"][OTHER]),
            f"{result['launches']:,}",
            f"{result['fp8_flops'] / max(result['product_flops'], 1):.0%}",
        )
        for result in results
    ]
    header = ("", "est. ms", "speed", *GROUPS, "GB moved", "by other", "launches", "FLOPs in FP8")
    return table(header, rows)


def _memory(results: list[dict[str, Any]]) -> str:
    rows = [
        (
            result["name"],
            *(f"{n / 2**30:,.2f}" for n in (result["peak_bytes"], *result["memory"].values())),
            "yes" if result["fits"] else "no",
        )
        for result in results
    ]
    return table(("", "peak GiB", *results[0]["memory"], "fits"), rows)


def _small_layers(layers: list[dict[str, Any]]) -> str:
    if not layers:
        return "No layer that convert would take runs in this step."
    rows = [
        (
            name,
            f"{layer['tokens']} x {layer['inputs']} x {layer['outputs']}",
            f"{max(layer['estimated_speed'].values()):.2f}x",
        )
        for layer in layers
        for name in layer["names"]
        if layer["too_small"]
    ]
    if not rows:
        return "No layer is too small to gain."
    heading = "Too small to gain on their own (in a fused block, layers share casts and do better):"
    return f"{heading}\n{table(('layer', 'tokens x in x out', 'best est. speed'), rows)}"


def _operators(result: dict[str, Any]) -> str:
    rows = [(row["name"], _ms(row), _gb(row), row["launches"]) for row in result["operators"]]
    return table((result["name"], "est. ms", "GB moved", "launches"), rows)


def rates_line(rates: dict[str, float]) -> str:
    tera = {name: rate / 1e12 for name, rate in rates.items()}
    return (
        f"Rates: products at {tera['fp8_flops']:.0f} TFLOP/s in FP8, {tera['bf16_flops']:.0f} in "
        f"BF16 and {tera['fp32_flops']:.0f} in FP32, and attention at up to "
        f"{tera['attention_flops']:.0f}. A copy moves {tera['copy_bytes']:.2f} TB/s. PyTorch's "
        f"kernels reach {rates['aten_share_of_copy']:.0%} of that, or "
        f"{rates['strided_elements'] / 1e9:.0f} G elements/s when strided. Ours reach "
        f"{rates['our_share_of_copy']:.0%}, or {tera['instructions']:.0f} T instructions/s. A "
        f"launch takes {1e6 * rates['launch_seconds']:.0f} us."
    )
