"""The price of an FP8 product, with the kernels that its scales need on the card."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core.specs import BLOCK_SIDE, MICRO_WIDTH, Grain
from transformer_fp8._estimate import aten_prices
from transformer_fp8._estimate.aten_prices import ATEN_SHARE, Arguments
from transformer_fp8._estimate.cards import Card, Route
from transformer_fp8._estimate.costs import (
    FP32_BYTES,
    OTHER,
    PRODUCTS,
    Cost,
    Label,
    Priced,
    bytes_in,
    one_pass,
)

WIDENING = Label(OTHER, "widening to BF16")
# A share of the per-tensor rate. Transformer Engine's block scales reach 1.40x BF16 on Hopper,
# where its delayed ones reach 1.69x.
_DIRECT_BLOCK_SHARE = 0.8


def product(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    left, right, out = arguments["left"], arguments["right"], arguments.get("out", result)
    bias, accumulates = arguments.get("bias"), arguments.get("accumulate", False)
    scales = arguments["left_record"], arguments["right_record"]
    flops = 2 * out.numel() * left.shape[1]
    operand_bytes = bytes_in(left, right, scales, bias)
    output_bytes = bytes_in(out) * (2 if accumulates else 1)

    rates, grain = card.rates, Grain(arguments["left_grain"])
    route = card.routes[grain]
    if route == Route.MISSING:
        # The least that the fallback can do: one pass over each operand.
        for operand in (left, right):
            yield WIDENING, aten_prices.strided(3 * operand.numel(), operand.numel(), rates)
        moved = operand_bytes + bytes_in(left, right) + output_bytes
        yield aten_prices.product("product", flops, moved, torch.bfloat16, rates)
        return
    if route == Route.AS_MX:
        yield Label(OTHER, "restating scales as MX"), _as_mx(left, right, bytes_in(scales), card)
    if route == Route.SCALED_AFTER:
        in_output = out.dtype != torch.float16 and bias is None and not accumulates
        sums_bytes = bytes_in(out) if in_output else FP32_BYTES * out.numel()
        yield Label(OTHER, "row scaling"), one_pass(sums_bytes + output_bytes, card)
        output_bytes = sums_bytes

    direct_blocks = route == Route.DIRECT and grain in (Grain.BLOCK, Grain.TILE)
    rate = rates.fp8_flops * (_DIRECT_BLOCK_SHARE if direct_blocks else 1)
    moved = operand_bytes + output_bytes
    seconds = max(flops / rate, moved / (ATEN_SHARE * rates.copy_bytes))
    yield Label(PRODUCTS, "product, FP8"), Cost(1, moved, seconds, flops, fp8_flops=flops)

    # cuBLASLt writes whole padded rows, and under block scales a padded number of them.
    if len(right) != out.shape[1] or (direct_blocks and len(left) != len(out)):
        yield Label(OTHER, "unpadding"), aten_prices.strided(2 * out.nbytes, out.numel(), rates)


def _as_mx(left: Tensor, right: Tensor, scale_bytes: int, card: Card) -> Cost:
    depth = left.shape[1]
    tiles = sum(math.ceil(len(side) / BLOCK_SIDE) for side in (left, right))
    exponents = tiles * math.ceil(depth / BLOCK_SIDE) * BLOCK_SIDE**2 // MICRO_WIDTH
    cost = one_pass(scale_bytes + exponents, card)
    if depth % MICRO_WIDTH:  # both operands are copied to whole blocks
        cost = cost.plus(one_pass(2 * bytes_in(left, right), card))
    return cost
