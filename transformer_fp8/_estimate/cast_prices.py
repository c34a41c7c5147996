"""The price of a cast: the slower of its bytes and its instructions, for each pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from transformer_fp8._core.specs import ACTIVATIONS, ALIGNMENT, Grain, Producer, ScaleSource
from transformer_fp8._estimate import kernel_figures as figures
from transformer_fp8._estimate.aten_prices import Arguments
from transformer_fp8._estimate.cards import Card
from transformer_fp8._estimate.costs import (
    OTHER,
    Cost,
    Label,
    Priced,
    bytes_in,
    one_pass,
    partial_sums,
)

_BOTH_HALVES, _GATE_HALF, _VALUE_HALF = range(3)


class _Rule(NamedTuple):
    """A cast's `rule`, in the order of csrc/ops/codec.cpp."""

    format: int
    source: int
    margin: int
    power_of_two: int


class _ProducerFields(NamedTuple):
    """Likewise its `producer`."""

    kind: int = Producer.IDENTITY
    activation: int = 0
    gated: int = 0
    zero_centered: int = 0
    side_by_side: int = 0
    half: int = _BOTH_HALVES


class _Source(NamedTuple):
    """What a cast reads, and the matrix that it makes of that."""

    name: str
    bytes: int
    rows: int
    cols: int
    instructions: figures.Instructions


def reads_in_place(arguments: Arguments) -> bool:
    """Whether a source of several parts needs no concatenation."""
    parts, side_by_side = arguments["input"], _ProducerFields(*arguments["producer"]).side_by_side
    ragged = side_by_side and any(part.shape[1] % ALIGNMENT for part in parts)
    return len(parts) <= figures.MOST_PARTS and not ragged


def _source(arguments: Arguments, half: int | None = None) -> _Source:
    fields, parts = _ProducerFields(*arguments["producer"]), arguments["input"]
    kind, half = Producer(fields.kind), fields.half if half is None else half
    if fields.side_by_side:
        rows, cols = len(parts[0]), sum(part.shape[1] for part in parts)
    else:
        rows, cols = sum(len(part) for part in parts), parts[0].shape[1]
    if kind == Producer.GATHER:  # a token's later rows are taken to come from L2
        rows = len(arguments["aux"])
    gated = bool(fields.gated) and kind in (Producer.ACTIVATION, Producer.ACTIVATION_GRAD)
    read = bytes_in(parts, *(arguments.get(key) for key in ("aux", "gain", "shift", "keep")))
    if gated and (kind == Producer.ACTIVATION or half != _BOTH_HALVES):
        cols //= 2
    if half == _VALUE_HALF:  # its gradient does not depend on the value
        read -= bytes_in(parts) // 2
    words = "plain" if kind == Producer.IDENTITY else kind.name.lower().replace("_", " ")
    return _Source(words, read, rows, cols, figures.GENERAL_INSTRUCTIONS[kind, gated])


def _aligned_instructions(arguments: Arguments) -> figures.Instructions | None:
    """None unless cast_aligned.cu has a kernel for this source."""
    fields, parts = _ProducerFields(*arguments["producer"]), arguments["input"]
    kind = Producer(fields.kind)
    activates = kind in (Producer.ACTIVATION, Producer.ACTIVATION_GRAD)
    gated = activates and bool(fields.gated)
    dtypes = (torch.bfloat16, torch.float16) if kind == Producer.IDENTITY else (torch.bfloat16,)
    width = sum(part.shape[1] for part in (parts if fields.side_by_side else parts[:1]))
    if parts[0].dtype not in dtypes or width % (ALIGNMENT * (2 if gated else 1)):
        return None
    activation = ACTIVATIONS[fields.activation] if activates else None
    return figures.ALIGNED_INSTRUCTIONS.get((kind, activation, gated))


def _cast_passes(
    source: _Source, arguments: Arguments, result: Any, card: Card, measures_first: bool
) -> Cost:
    elements, counts = source.rows * source.cols, source.instructions
    summing = 0 if arguments["sums"] is None else counts.summing
    measuring = one_pass(source.bytes, card, elements * (counts.measuring + summing), launches=0)
    if not (arguments["data"] or arguments["transposed"]):
        return measuring
    moved = source.bytes + bytes_in(result)
    if arguments["sums"] is not None:
        moved += partial_sums(math.ceil(source.rows / figures.CAST_STRIP_ROWS), source.cols)
    # A block's scales come from the tile in hand, which is gone over twice but read once.
    in_blocks = arguments.get("grain", Grain.TENSOR) not in (Grain.TENSOR, Grain.ROW)
    each = (
        counts.writing + (counts.measuring if in_blocks else 0) + (0 if measures_first else summing)
    )
    writing = one_pass(moved, card, elements * each, launches=0)
    return writing.plus(measuring) if measures_first else writing


def _with_one_scale(source: _Source, arguments: Arguments, result: Any, card: Card) -> Priced:
    """A stored or hinted scale is taken to hold, so the closing launch finds nothing to do."""
    measures_first = _Rule(*arguments["rule"]).source == ScaleSource.MEASURED
    closes = arguments.get("measure", True) or arguments["sums"] is not None
    cost = _cast_passes(source, arguments, result, card, measures_first)
    yield Label(OTHER, f"cast, {source.name}"), cost.plus(Cost(launches=2 if closes else 1))


def cast(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    source, aligned = _source(arguments), _aligned_instructions(arguments)
    if aligned and _ProducerFields(*arguments["producer"]).half == _BOTH_HALVES:
        source = source._replace(instructions=aligned)
    return _with_one_scale(source, arguments, result, card)


def cast_halves(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    if aligned := _aligned_instructions(arguments):  # one thread makes both
        source = _source(arguments, _BOTH_HALVES)._replace(instructions=aligned)
        yield from _with_one_scale(source, arguments, result, card)
        return
    middle = len(result) // 2
    for half, outputs in ((_GATE_HALF, result[:middle]), (_VALUE_HALF, result[middle:])):
        yield from _with_one_scale(_source(arguments, half), arguments, outputs, card)


def cast_blocks(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    source = _source(arguments)
    by_rows = arguments["grain"] == Grain.ROW
    launches = 3 if by_rows else 1  # rows: zero the maxima, measure, write
    if arguments["sums"] is not None:
        launches += 2  # add them up, and round
    cost = _cast_passes(source, arguments, result, card, measures_first=by_rows)
    yield Label(OTHER, f"cast, {source.name}"), cost.plus(Cost(launches))


def produce(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    source = _source(arguments)
    instructions = source.rows * source.cols * source.instructions.measuring
    cost = one_pass(source.bytes + bytes_in(result), card, instructions)
    yield Label(OTHER, f"produce, {source.name}"), cost
