"""The price of one call of a primitive operator of csrc/ops, read by its arguments' names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core.specs import Grain, Producer, ScaleSource
from transformer_fp8._estimate import aten_prices
from transformer_fp8._estimate import kernel_figures as figures
from transformer_fp8._estimate.aten_prices import ATEN_SHARE, Arguments
from transformer_fp8._estimate.cards import Card
from transformer_fp8._estimate.costs import OTHER, PRODUCTS, Cost, Label, Priced, bytes_in

WIDENING = Label(OTHER, "widening to BF16")
_FLOAT_BYTES = 4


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
    half: int = 0  # both


class _Source(NamedTuple):
    """What a cast reads, and the matrix that it makes of that."""

    name: str
    bytes: int
    rows: int
    cols: int
    instructions: figures.Instructions


def price(operator: Any, arguments: Arguments, result: Any, card: Card) -> Priced:
    name = operator.overloadpacket.__name__
    yield from _copies(name, arguments, card)
    yield from _PRICES.get(name, _streaming)(name, arguments, result, card)


def _copies(name: str, arguments: Arguments, card: Card) -> Priced:
    """What csrc/backends/adaptor.cpp copies, out of the dispatcher's sight, for a kernel."""
    for key, value in arguments.items():
        parts = value if isinstance(value, list | tuple) else [value]
        takes_row_stride = len(parts) == 1 and (value is parts or name in _TAKE_ROW_STRIDES)
        for part in parts:
            if not isinstance(part, Tensor) or part.is_contiguous() or key == "out":
                continue
            if takes_row_stride and part.stride(-1) == 1:
                continue
            moved = bytes_in(part) + part.nbytes
            cost = aten_prices.strided(moved, part.numel(), card.rates)
            if part.dtype == torch.uint8 and part.stride(-1) != 1:
                cost = Cost(1, moved, part.numel() / card.rates.transposed_bytes)
            yield Label(OTHER, f"copy for {name}"), cost


def _pass(moved: int, card: Card, instructions: float = 0, launches: int = 1) -> Cost:
    rates = card.rates
    streaming = moved / (figures.STREAMING_SHARE * rates.copy_bytes)
    return Cost(launches, moved, max(streaming, instructions / rates.instructions))


def _partial_sums(rows: int, cols: int, strip_rows: int) -> int:
    return 2 * _FLOAT_BYTES * math.ceil(rows / strip_rows) * cols


def _source(name: str, arguments: Arguments) -> _Source:
    fields, parts = _ProducerFields(*arguments["producer"]), arguments["input"]
    kind = Producer(fields.kind)
    if fields.side_by_side:
        rows, cols = len(parts[0]), sum(part.shape[1] for part in parts)
    else:
        rows, cols = sum(len(part) for part in parts), parts[0].shape[1]
    gated = bool(fields.gated) and kind in (Producer.ACTIVATION, Producer.ACTIVATION_GRAD)
    if gated and (kind == Producer.ACTIVATION or (fields.half and name != "cast_halves")):
        cols //= 2
    read = bytes_in(parts, *(arguments.get(key) for key in ("aux", "gain", "shift", "keep")))
    words = "plain" if kind == Producer.IDENTITY else kind.name.lower().replace("_", " ")
    return _Source(words, read, rows, cols, figures.CAST_INSTRUCTIONS[kind, gated])


def _cast_passes(
    source: _Source, arguments: Arguments, result: Any, card: Card, measures_first: bool
) -> Cost:
    elements, counts = source.rows * source.cols, source.instructions
    measuring = _pass(source.bytes, card, elements * counts.measuring, launches=0)
    if not (arguments["data"] or arguments["transposed"]):
        return measuring
    moved = source.bytes + bytes_in(result)
    if arguments["sums"] is not None:
        moved += _partial_sums(source.rows, source.cols, figures.CAST_STRIP_ROWS)
    # A block's scales come from the tile in hand, which is gone over twice but read once.
    in_blocks = arguments.get("grain", Grain.TENSOR) not in (Grain.TENSOR, Grain.ROW)
    each = counts.writing + (counts.measuring if in_blocks else 0)
    writing = _pass(moved, card, elements * each, launches=0)
    return writing.plus(measuring) if measures_first else writing


def _cast(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    """A stored or hinted scale is taken to hold, so the closing launch finds nothing to do."""
    source = _source(name, arguments)
    measures_first = _Rule(*arguments["rule"]).source == ScaleSource.MEASURED
    closes = arguments.get("measure", True) or arguments["sums"] is not None
    cost = _cast_passes(source, arguments, result, card, measures_first)
    yield Label(OTHER, f"cast, {source.name}"), cost.plus(Cost(launches=2 if closes else 1))


def _cast_blocks(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    source = _source(name, arguments)
    by_rows = arguments["grain"] == Grain.ROW
    launches = 3 if by_rows else 1  # rows: zero the maxima, measure, write
    if arguments["sums"] is not None:
        launches += 2  # add them up, and round
    cost = _cast_passes(source, arguments, result, card, measures_first=by_rows)
    yield Label(OTHER, f"cast, {source.name}"), cost.plus(Cost(launches))


def _produce(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    source = _source(name, arguments)
    instructions = source.rows * source.cols * source.instructions.measuring
    cost = _pass(source.bytes + bytes_in(result), card, instructions)
    yield Label(OTHER, f"produce, {source.name}"), cost


def _product(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    left, right, out = arguments["left"], arguments["right"], arguments.get("out", result)
    flops = 2 * out.numel() * left.shape[1]
    scales = arguments["left_record"], arguments["right_record"]
    moved = bytes_in(left, right, scales, arguments.get("bias"), out)
    if arguments.get("accumulate"):
        moved += bytes_in(out)

    rates, share = card.rates, card.fp8_shares.get(arguments["left_grain"])
    if share is None:
        # The least that the fallback can do: one pass over each operand.
        for operand in (left, right):
            yield WIDENING, aten_prices.strided(3 * operand.numel(), operand.numel(), rates)
        moved += bytes_in(left, right)
        yield aten_prices.product("product", flops, moved, torch.bfloat16, rates)
        return
    seconds = max(flops / (share * rates.fp8_flops), moved / (ATEN_SHARE * rates.copy_bytes))
    yield Label(PRODUCTS, "product, FP8"), Cost(1, moved, seconds, flops, fp8_flops=flops)


def _norm_backward(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    rows, cols = arguments["input"].shape
    sums = _partial_sums(rows, 2 * cols, figures.NORM_STRIP_ROWS)  # for the gain and the shift
    yield Label(OTHER, name), _pass(bytes_in(*arguments.values(), result) + sums, card, launches=2)


def _rotate(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    moved = bytes_in(*arguments.values(), result)
    yield Label(OTHER, name), Cost(1, moved, moved / (figures.ROTATE_SHARE * card.rates.copy_bytes))


def _streaming(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    yield Label(OTHER, name), _pass(bytes_in(*arguments.values(), result), card)


# A cast takes one too, if its input has a single part.
_TAKE_ROW_STRIDES = ("rotate", "transpose_bytes")
# Any other operator reads its arguments and writes its results, once.
_PRICES: dict[str, Callable[[str, Arguments, Any, Card], Priced]] = {
    "cast": _cast,
    "cast_recording": _cast,
    "cast_halves": _cast,
    "cast_blocks": _cast_blocks,
    "produce": _produce,
    "product": _product,
    "product_into": _product,
    "norm_backward": _norm_backward,
    "rotate": _rotate,
}
