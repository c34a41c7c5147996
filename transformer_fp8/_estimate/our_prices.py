"""The price of one call of a primitive operator of csrc/ops, read by its arguments' names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from transformer_fp8._estimate import aten_prices, cast_prices, expert_prices, product_prices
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
    tensors_in,
)


def price(operator: Any, arguments: Arguments, result: Any, card: Card) -> Priced:
    name = operator.overloadpacket.__name__
    if name not in _TAKE_ANY_STRIDES:
        yield from _copies(name, arguments, card)
    # The rest, such as `dequantize`, are in no usual step. They cost at least one pass.
    yield from PRICES.get(name, _streaming)(name, arguments, result, card)


def _copies(name: str, arguments: Arguments, card: Card) -> Priced:
    """What csrc/backends/adaptor.cpp copies, out of the dispatcher's sight, for a kernel."""
    label = Label(OTHER, f"copy for {name}")
    for key, value in arguments.items():
        parts = tensors_in(value)
        if len(parts) > 1 and not cast_prices.reads_in_place(arguments):
            yield label, aten_prices.strided(2 * bytes_in(parts), 0, card.rates)
            continue
        is_source = isinstance(value, list | tuple)
        takes_row_stride = len(parts) == 1 and (is_source or name in _TAKE_ROW_STRIDES)
        for part in parts:
            if part.is_contiguous() or key == "out" or (takes_row_stride and part.stride(-1) == 1):
                continue
            moved = bytes_in(part) + part.nbytes
            if part.dtype == torch.uint8 and part.stride(-1) != 1:
                yield label, Cost(1, moved, part.numel() / card.rates.transposed_bytes)
            else:
                yield label, aten_prices.strided(moved, part.numel(), card.rates)


def _norm_backward(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    rows, cols = arguments["input"].shape
    moved = bytes_in(*arguments.values(), result)
    if cols <= figures.NORM_BLOCK_COLS and cols % 8 == 0:
        least_rows = figures.NORM_LEAST_TURNS * (figures.NORM_BLOCK_COLS // max(cols, 1))
        strips = min(math.ceil(rows / least_rows), card.multiprocessors)
    else:
        strips = math.ceil(rows / figures.TWO_PASS_NORM_STRIP_ROWS)
        moved += bytes_in(arguments["grad"], arguments["input"])
    moved += partial_sums(strips, 2 * cols)  # for the gain and the shift
    yield Label(OTHER, name), one_pass(moved, card, launches=2)


def _rotate(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    moved = bytes_in(*arguments.values(), result)
    yield Label(OTHER, name), Cost(1, moved, moved / (figures.ROTATE_SHARE * card.rates.copy_bytes))


def _cross_entropy(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    logits, count = arguments["logits"], figures.CROSS_ENTROPY_INSTRUCTIONS
    passes, instructions = 1, count.measuring
    if arguments["factors"] is not None:  # it reads the logits again, and writes over them
        passes, instructions = 3, count.measuring + count.writing
    moved = passes * bytes_in(logits)
    yield Label(OTHER, name), one_pass(moved, card, instructions * logits.numel())


def _streaming(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    yield Label(OTHER, name), one_pass(bytes_in(*arguments.values(), result), card)


# A cast takes one too, if its input has a single part.
_TAKE_ROW_STRIDES = ("rotate", "transpose_bytes", "cross_entropy_rows")
_TAKE_ANY_STRIDES = ("grouped_product", "grouped_matmul")
PRICES: dict[str, Callable[[str, Arguments, Any, Card], Priced]] = {
    "cast": cast_prices.cast,
    "cast_recording": cast_prices.cast,
    "cast_halves": cast_prices.cast_halves,
    "cast_blocks": cast_prices.cast_blocks,
    "produce": cast_prices.produce,
    "product": product_prices.product,
    "product_into": product_prices.product,
    "grouped_product": expert_prices.grouped_product,
    "grouped_matmul": expert_prices.grouped_matmul,
    "combine": _streaming,
    "dot_rows": _streaming,
    "norm_stats": _streaming,
    "norm_backward": _norm_backward,
    "rotate": _rotate,
    "cross_entropy_rows": _cross_entropy,
    "add_residual": _streaming,
    "transpose_bytes": _streaming,
    "raise_amax": _streaming,
    "update_scales": _streaming,
}
