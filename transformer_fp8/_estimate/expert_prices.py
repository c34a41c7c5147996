"""The prices of the experts' operators. Tokens are taken to be spread evenly among the experts."""

from __future__ import annotations

from typing import Any

import torch

from transformer_fp8._core.specs import Grain
from transformer_fp8._estimate import aten_prices
from transformer_fp8._estimate.aten_prices import ATEN_SHARE, Arguments
from transformer_fp8._estimate.cards import Card, Route
from transformer_fp8._estimate.costs import OTHER, PRODUCTS, Cost, Label, Priced, bytes_in, one_pass

# A multiple of BF16's rate. PyTorch's row-scaled grouped product is reported at 776 TFLOPS on an
# H100, beside 524 for its BF16 one (torchao, pull request 2490).
_BORROWED_SPEED = 1.48


def grouped_product(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    flops = 2 * arguments["rows"] * arguments["cols"] * arguments["left"].shape[1]
    moved, rates = bytes_in(*arguments.values(), result), card.rates
    route, experts = card.routes[Grain.ROW], len(arguments["ends"])
    if route == Route.MISSING:
        yield aten_prices.product("grouped product", flops, 2 * moved, torch.bfloat16, rates)
        return
    # Only sm_90 takes row scales directly, and only it has the grouped product.
    is_borrowed = route == Route.DIRECT
    rate = _BORROWED_SPEED * rates.bf16_flops if is_borrowed else rates.fp8_flops
    seconds = max(flops / rate, moved / (ATEN_SHARE * rates.copy_bytes))
    cost = Cost(2 if is_borrowed else experts, moved, seconds, flops, fp8_flops=flops)
    yield Label(PRODUCTS, "grouped product, FP8"), cost
    if route == Route.SCALED_AFTER:
        yield Label(OTHER, "row scaling"), one_pass(2 * result.nbytes, card, launches=experts)
    elif route == Route.AS_MX:
        yield Label(OTHER, "restating scales as MX"), Cost(launches=experts)
    elif arguments["bias"] is not None:
        yield Label(OTHER, "experts' bias"), one_pass(4 * result.nbytes, card, launches=4)


def grouped_matmul(name: str, arguments: Arguments, result: Any, card: Card) -> Priced:
    left, right = arguments["left"], arguments["right"]
    flops = 2 * left.numel() * right.shape[-2]
    yield aten_prices.product(name, flops, bytes_in(left, right, result), left.dtype, card.rates)
