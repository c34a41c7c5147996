"""The price of PyTorch's attention operators, by the pairs of a query and a key that they visit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._estimate.aten_prices import ATEN_SHARE, Arguments, strided
from transformer_fp8._estimate.cards import Rates
from transformer_fp8._estimate.costs import (
    ATTENTION,
    OTHER,
    CannotEstimate,
    Cost,
    Label,
    Priced,
    bytes_in,
)

# The values of a meta tensor, if the trace knows them.
Lookup = Callable[[Tensor], Tensor | None]

FLASH = Label(ATTENTION, "flash attention")
FLASH_BACKWARD = Label(ATTENTION, "flash attention backward")
_DENSE = Label(ATTENTION, "attention")
_DENSE_BACKWARD = Label(ATTENTION, "attention backward")

_HALF_RATE_KEYS = 600  # the sequence length at which attention reaches half of its rate
MASKED_SHARE = 0.7


def has_price(operator: Any) -> bool:
    name: str = operator.overloadpacket.__name__
    return name.startswith(("_scaled_dot_product", "_flash_attention"))


def price(operator: Any, arguments: Arguments, result: Any, rates: Rates, known: Lookup) -> Priced:
    name = operator.overloadpacket.__name__
    backward = name.endswith("backward")
    query, value = arguments["query"], arguments["value"]
    if name.startswith("_flash_attention"):
        label, heads = FLASH_BACKWARD if backward else FLASH, query.shape[-2]
        parts = list(zip(*(each.tolist() for each in _flash_pairs(arguments, known)), strict=True))
        rate = rates.attention_flops
        yield from _copies(arguments, rates)
    else:
        label, heads, keys = _DENSE_BACKWARD if backward else _DENSE, query.shape[1], value.shape[2]
        parts = [(len(query) * query.shape[2] * keys / (2 if arguments["is_causal"] else 1), keys)]
        rate = rates.attention_flops * (1 if arguments.get("attn_bias") is None else MASKED_SHARE)

    each = flops_of_a_pair(query, value, backward) * heads
    arithmetic = sum(seconds_for(each * pairs, keys, rate) for pairs, keys in parts if pairs)
    moved = bytes_in(*arguments.values(), result)
    seconds = max(arithmetic, moved / (ATEN_SHARE * rates.copy_bytes))
    flops = int(each * sum(pairs for pairs, _ in parts))
    yield label, Cost(3 if backward else 1, moved, seconds, flops)


def flops_of_a_pair(query: Tensor, value: Tensor, backward: bool) -> int:
    """Backward has five products for the forward pass's two."""
    return (query.shape[-1] + value.shape[-1]) * (5 if backward else 2)


def seconds_for(flops: float, keys: float, rate: float) -> float:
    """`keys` is the most that one query sees."""
    return flops / (rate * keys / (keys + _HALF_RATE_KEYS))


def _copies(arguments: Arguments, rates: Rates) -> Priced:
    """Flash's backward makes these two contiguous, out of the dispatcher's sight."""
    for tensor in (arguments.get("grad_out"), arguments.get("out")):
        if tensor is not None and not tensor.is_contiguous():
            cost = strided(bytes_in(tensor) + tensor.nbytes, tensor.numel(), rates)
            yield Label(OTHER, "copy for flash attention"), cost


def _flash_pairs(arguments: Arguments, known: Lookup) -> tuple[Tensor, Tensor]:
    """For each sequence: the pairs that its mask leaves, and the most keys that a query sees."""
    queries = _lengths(arguments["query"], arguments["cum_seq_q"], known)
    keys = _lengths(arguments["key"], arguments["cum_seq_k"], known)
    if (used := arguments.get("seqused_k")) is not None:
        keys = values_of(used, known)

    def side(size: int | None) -> Tensor:
        return queries + keys if size is None or size < 0 else torch.full_like(keys, size)

    before = side(arguments["window_size_left"])
    after = side(0 if arguments["is_causal"] else arguments["window_size_right"])

    def up_to(diagonal: Tensor) -> Tensor:
        """The pairs whose key is at most so far ahead, with the last query facing the last key."""

        def corner(length: Tensor) -> Tensor:
            return length.clamp_min(0) * (length + 1) / 2

        # A triangle, less what sticks out past the first query and past the last key.
        whole = keys + diagonal
        return (
            corner(whole) - corner(whole - queries) - corner(diagonal) + corner(diagonal - queries)
        )

    return up_to(after) - up_to(-before - 1), torch.minimum(keys, before + after + 1)


def _lengths(tokens: Tensor, offsets: Tensor | None, known: Lookup) -> Tensor:
    if offsets is None:
        return torch.full((len(tokens),), tokens.shape[1], dtype=torch.float64, device="cpu")
    return values_of(offsets, known).diff()


def values_of(tensor: Tensor, known: Lookup) -> Tensor:
    values = known(tensor)
    if values is None:
        raise CannotEstimate("the lengths of the sequences in attention depend on the data")
    return values.double()
