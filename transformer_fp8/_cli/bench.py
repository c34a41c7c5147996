"""Time our layers beside stock PyTorch, and torchao and Transformer Engine if installed."""

from __future__ import annotations

import argparse
import json
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from transformer_fp8._bench import (
    attention,
    experts,
    layers,
    memory,
    models,
    output,
    published,
    rivals,
    saved,
)
from transformer_fp8._bench.estimates import Suite, estimates
from transformer_fp8._bench.harness import Case, Machine
from transformer_fp8._cli.arguments import BadInput, card, output_file, positive
from transformer_fp8._cli.device import add_device_option, facts
from transformer_fp8._core.baseline import baseline_dtype
from transformer_fp8._estimate.cards import CARDS, Card, card_called
from transformer_fp8._estimate.costs import first_line
from transformer_fp8._estimate.report import rates_of
from transformer_fp8._estimate.text import rates_line

_TIMED = {
    "cast": layers.cast,
    "linear": layers.linear,
    "mlp": layers.mlp,
    "layer": layers.layer,
    "published": published.published,
    "blocks": models.blocks,
    "training": models.training,
    "decode": layers.decode,
    "generate": models.generate,
    "attention": attention.attention,
    "experts": experts.experts,
    "optimizer": memory.optimizer,
    "loss": memory.loss,
    "packed": layers.packed,
    "growth": layers.growth,
    "break-even": layers.break_even,
}
_SAVED = {"experts": experts.saved, "saved": saved.saved}
_SUITES = (*_TIMED, "saved")
_NEED_TRANSFORMERS = ("blocks", "training", "generate", "experts", "saved")
_WITH_LORA = ("blocks", "training", "saved")
# The suites that can be estimated on meta tensors. The rest read values: those of an optimizer,
# of frozen weights or of sequence lengths.
_ESTIMATED = (
    *("cast", "linear", "mlp", "layer", "published", "blocks"),
    *("attention", "growth", "break-even"),
)
# The most values in one matrix of a --shape. Every rival holds its own weight, so at these limits
# a run takes some 8 GiB of a CPU's memory, or most of an 80 GB card's.
_MOST_VALUES_ON_A_CPU = 2**27
_MOST_VALUES_ON_A_GPU = 2**31


def _shape(text: str) -> tuple[int, ...]:
    if len(sizes := text.split("x")) != 3:
        raise argparse.ArgumentTypeError(f"must look like 512x768x3072, not {text!r}")
    return tuple(map(positive, sizes))


def _check_size(shape: tuple[int, ...], device: torch.device) -> None:
    tokens, width, outputs = shape
    most = _MOST_VALUES_ON_A_CPU if device.type == "cpu" else _MOST_VALUES_ON_A_GPU
    matrices = {"input": tokens * width, "weight": width * outputs, "output": tokens * outputs}
    for name, values in matrices.items():
        if values > most:
            raise BadInput(
                f"--shape {tokens}x{width}x{outputs} is too large: "
                f"its {name} is over the limit of {most:,} values on {device.type}"
            )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(_SUITES)} (default: all)")
    add("--shape", type=_shape, action="append", metavar="TOKENSxINxOUT", help="of your own Linear")
    add("--rounds", type=positive, default=11, help="samples of each rival (default: 11)")
    add("--quick", action="store_true", help="a sixteenth of each size: a check, not a measurement")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", type=output_file, metavar="FILE", help="also write a .png, .svg or .pdf")
    add(
        "--card",
        type=card,
        help=f"whose estimate to print beside each time: {', '.join(CARDS)} (default: the card in "
        "use, if it is one of these)",
    )
    add_device_option(parser)


def _chosen(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The suites to run, and those that lack a package."""
    if unknown := [name for name in options.suites if name not in _SUITES]:
        raise BadInput(f"unknown suite {unknown[0]!r}: choose from {', '.join(_SUITES)}")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(f"--plot must end in .png, .svg or .pdf, not {str(options.plot)!r}")
    if options.plot and not rivals.installed("matplotlib"):
        raise BadInput("--plot needs matplotlib")
    suites = list(dict.fromkeys(options.suites or (() if options.shape else _SUITES)))
    lacking = [
        s for s in suites if s in _NEED_TRANSFORMERS and not rivals.installed("transformers")
    ]
    if lacking and options.suites:
        raise BadInput(f"the suite {lacking[0]!r} needs transformers")
    return [suite for suite in suites if suite not in lacking], lacking


def _timed(machine: Machine, name: str, suite: Suite, card: Card | None) -> Iterator[output.Result]:
    expected, trouble = {}, {}
    if card is not None and name in _ESTIMATED:
        try:
            expected = estimates(suite, machine, card)
        except Exception as error:  # the measurements are worth having without it
            trouble["no_estimate"] = f"{type(error).__name__}: {first_line(error)}"
    torch.manual_seed(0)
    for case in machine.on_device(suite(machine)):
        rows = machine.race(case)
        for row in rows:
            if ms := expected.get(case.title, {}).get(row["name"]):
                row["estimated_ms"] = ms
        yield {"suite": name, "title": case.title, "rows": rows, **trouble}


def _results(
    machine: Machine, suites: list[str], shapes: list[Any], card: Card | None
) -> Iterator[output.Result]:
    def own_shapes(machine: Machine) -> Iterator[Case]:
        return (layers.linear_case(machine, shape) for shape in shapes)

    yield from _timed(machine, "linear", own_shapes, card)
    for suite in suites:
        if suite in _TIMED:
            yield from _timed(machine, suite, _TIMED[suite], card)
        if suite == "attention":
            title, rows = attention.memory(machine)
            yield {"suite": suite, "title": title, "rows": rows}
        elif suite in _SAVED:
            for title, sizes in machine.on_device(_SAVED[suite](machine)):
                rows = [{"name": name, "saved_bytes": size} for name, size in sizes.items()]
                yield {"suite": suite, "title": title, "rows": rows}


def _left_out(suites: list[str], lacking: list[str]) -> str | None:
    if lacking:
        return f"{', '.join(lacking)}, which need transformers"
    if set(suites) & set(_WITH_LORA) and not rivals.installed("peft"):
        return "the LoRA cases, which need peft"
    return None


def run(options: argparse.Namespace) -> int:
    def say(text: str) -> None:
        if not options.json:
            print(text, flush=True)

    suites, lacking = _chosen(options)
    device: torch.device = options.device
    for shape in options.shape or ():
        _check_size(shape, device)
    card: Card | None = options.card
    if device.type == "cuda":
        torch.cuda.set_device(device)
        card = card or card_called(torch.cuda.get_device_name(device))
    machine = Machine(device, baseline_dtype(device), options.rounds, 16 if options.quick else 1)
    machine.measure_roofline()
    about = facts(device) | {
        "threads": torch.get_num_threads(),
        "baseline": str(machine.dtype),
        "roofline_gflops": round(machine.flops / 1e9, 1),
        "roofline_gb_per_s": round(machine.bandwidth / 1e9, 1),
    }
    if left_out := _left_out(suites, lacking):
        about["left_out"] = left_out
    if card is not None:
        about["estimates_for"] = card.name
    say("\n".join(f"{name + ':':<20}{value}" for name, value in about.items()))
    if card is not None:
        about["rates"] = rates = rates_of(card)
        say(f"\n{textwrap.fill(rates_line(rates), 100)}")
    elif device.type == "cuda":
        say("\nThere are no rates for this card. --card prints another card's estimates.")

    results = []
    for result in _results(machine, suites, options.shape or [], card):
        results.append(result)
        say(f"\n{output.text(result)}")
    if sweep := [result for result in results if result["suite"] == "break-even"]:
        about["break_even"] = shape = output.break_even(sweep)
        never = f"does not break even up to {sweep[-1]['title']}"
        say(f"\nFP8 {f'breaks even from {shape}' if shape else never}.")
    if options.json:
        print(json.dumps(about | {"results": results}))
    if options.plot:
        output.plot(results, options.plot)
    return 0
