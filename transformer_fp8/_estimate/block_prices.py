"""The price of attention by blocks, whose loop in csrc/attention runs out of a trace's sight."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from transformer_fp8._core.specs import Engine
from transformer_fp8._estimate.aten_prices import ATEN_SHARE, Arguments
from transformer_fp8._estimate.attention_prices import (
    MASKED_SHARE,
    Lookup,
    flops_of_a_pair,
    seconds_for,
    values_of,
)
from transformer_fp8._estimate.cards import Rates
from transformer_fp8._estimate.costs import (
    ATTENTION,
    FP32_BYTES,
    OTHER,
    CannotEstimate,
    Cost,
    Label,
    Priced,
)

OPERATORS = ("attend_blocks", "attend_blocks_backward")
_SIDES = ("query", "key")
_BLOCK_QUERIES = 512
# Roughly, for each block: its mask, and the copies of its operands and results.
_SMALL_LAUNCHES = 15


class _Plan(NamedTuple):
    """`BlockPlan` in csrc/attention/tiles.h."""

    before: int
    after: int
    bottom_right: int
    matched: int
    by_sequence: int
    tokens_first: int
    engine: int


class _Block(NamedTuple):
    rows: int
    queries: int
    keys: int
    masked: bool


def price(name: str, arguments: Arguments, rates: Rates, known: Lookup) -> Priced:
    plan, query = _Plan(*arguments["plan"]), arguments["query"]
    if plan.engine != Engine.EFFICIENT or arguments.get("of_scores"):
        raise CannotEstimate("attention by blocks has no price with dropout or a learned bias")
    backward = name.endswith("backward")
    heads, width = query.shape[2:]
    rate = rates.attention_flops if query.itemsize == 2 else rates.fp32_flops
    by_head = arguments["slopes"] is not None or arguments["bias"] is not None
    by_row = not plan.by_sequence and arguments["key_spans"] is not None
    label = Label(ATTENTION, "attention by blocks" + (" backward" if backward else ""))

    for rows, queries, keys, masked in _blocks(plan, arguments, known):
        flops = rows * heads * queries * keys * flops_of_a_pair(query, query, backward)
        flops //= 1 if masked or plan.after < 0 else 2
        seconds = seconds_for(flops, keys, rate * (MASKED_SHARE if masked else 1))
        # Keys and values are repeated for each head, and results are copied to their places.
        operands = 2 * rows * heads * (queries + keys) * width * query.itemsize
        operands *= 2 if backward else 1
        yield label, Cost(3 if backward else 1, operands, seconds, flops)
        # A mask is made in FP32, and then copied to the query's dtype.
        entries = (rows if by_row else 1) * (heads if by_head else 1) * queries * keys
        moved = operands + (entries * (2 * FP32_BYTES + query.itemsize) if masked else 0)
        cost = Cost(_SMALL_LAUNCHES, moved, moved / (ATEN_SHARE * rates.copy_bytes))
        yield Label(OTHER, "masks and copies for attention"), cost


def _blocks(plan: _Plan, arguments: Arguments, known: Lookup) -> Iterator[_Block]:
    query, key = arguments["query"], arguments["key"]
    given = [arguments[name] for name in ("mask", "bias", "slopes")]
    sizes = [(len(query), query.shape[1], key.shape[1])]
    if plan.by_sequence:
        sides = [_lengths(arguments[name], arguments[f"{name}_spans"], known) for name in _SIDES]
        sizes = [(1, queries, keys) for queries, keys in zip(*sides, strict=True)]
    else:
        given += [arguments["query_spans"], arguments["key_spans"]]

    for rows, queries, keys in sizes:
        if not queries or not keys:
            continue
        offset = keys - queries if plan.bottom_right else 0
        sees_the_first = plan.before < 0 or plan.before >= queries - 1 + offset
        causal_or_dense = sees_the_first and (plan.after < 0 or plan.after == offset == 0)
        if causal_or_dense and all(tensor is None for tensor in given):
            yield _Block(rows, queries, keys, masked=False)
            continue
        for first in range(0, queries, _BLOCK_QUERIES):
            end = min(first + _BLOCK_QUERIES, queries)
            low = 0 if plan.before < 0 else max(0, first + offset - plan.before)
            high = keys if plan.after < 0 else min(keys, end + offset + plan.after)
            if low < high:
                yield _Block(rows, end - first, high - low, masked=True)


def _lengths(tokens: Tensor, spans: Tensor | None, known: Lookup) -> list[int]:
    if spans is None:
        return [tokens.shape[1]] * len(tokens)
    return [int(length) for _, _, length in values_of(spans, known).tolist()]
