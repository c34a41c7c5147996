"""Calls the chosen attention kernel. The operators are in csrc/attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._attention import choice
from transformer_fp8._attention.cache import on_device
from transformer_fp8._attention.operands import Operands
from transformer_fp8._attention.scores import Reach, Scores
from transformer_fp8._attention.tokens import Pairing, Side
from transformer_fp8._core.extension import ops
from transformer_fp8._core.torch_internals import assert_on_device


def attend(operands: Operands, scores: Scores) -> tuple[Tensor, choice.AttentionKernel]:
    """The output has the queries' own format, with the heads apart."""
    restore: Callable[[Tensor], Tensor] = operands.queries.from_rows
    if operands.packed and scores.bias is not None:
        restore, operands = operands.queries.from_grid, operands.on_grid()
    if operands.filled is not None and operands.trains(scores.sinks):
        # Flash's backward is never told how full a row is, and the next step writes to the rows.
        operands = operands._replace(filled=None)
    if (reach := _effective(scores.reach, operands)) != scores.reach:
        scores = scores._replace(reach=reach)
    kernel = choice.choose(operands, scores)
    run = {choice.SDPA: _sdpa, choice.FLASH: _flash, choice.BLOCKS: _blocks}[kernel.name]
    return restore(run(operands, scores)), kernel


def _surely(condition: bool) -> bool:
    """A traced length stays free: no guard is made."""
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return condition


def _effective(reach: Reach, operands: Operands) -> Reach:
    """Without the limits that hide nothing."""
    before, after, bottom_right = reach
    queries, keys = operands.query.shape[1], operands.key.shape[1]
    if before >= 0 and _surely(before >= queries) and _surely(before >= keys):
        before = -1
    if bottom_right and queries == 1:
        after = -1
    return Reach(before, after, bottom_right)


def _sdpa(operands: Operands, scores: Scores) -> Any:
    return ops.attention.default(
        operands.query,
        operands.key,
        operands.value,
        operands.queries.grid_keep,
        operands.keys.grid_keep,
        operands.pairing is Pairing.SAME_TAIL,
        scores.mask,
        *scores.reach,
        scores.bias,
        scores.scale_bias,
        scores.scale,
        scores.dropout,
    )


def _for_flash(side: Side, gaps: bool) -> tuple[Tensor | None, Tensor | None, int]:
    """Which tokens are real and, if they are packed, their bounds and the longest sequence."""
    segments = side.segments
    if segments is None:
        return side.grid_keep, None, 0
    keep = None if segments.fill_the_tokens else segments.keep[None]
    bounds = segments.cu_seqlens
    # The operator closes gaps, and with them any room before the first sequence.
    return keep, bounds - bounds[0] if gaps else bounds, segments.length_limit


def _assert_matched(queries: Side, keys: Side) -> None:
    query_lengths, key_lengths = queries.lengths(), keys.lengths()
    if query_lengths.shape == key_lengths.shape:  # or else the operator says what is wrong
        assert_on_device(
            (query_lengths == key_lengths).all(),
            "in self-attention each sequence must have as many queries as keys. If they differ, "
            "pass attention_type='cross'.",
        )


def _flash(operands: Operands, scores: Scores) -> Any:
    query, key, value = operands.query, operands.key, operands.value
    reach, filled = scores.reach, operands.filled
    if operands.pairing is Pairing.PRESUMED and reach.limited and not reach.bottom_right:
        _assert_matched(operands.queries, operands.keys)
    sides = (operands.queries, operands.keys)
    gaps = any(side.segments is not None and side.segments.has_gaps for side in sides)
    query_keep, query_bounds, longest_query = _for_flash(operands.queries, gaps)
    key_keep, key_bounds, longest_key = _for_flash(operands.keys, gaps)
    keys_used = None
    if filled is not None and (operands.packed or operands.padded):
        key, value, key_keep, longest_key = filled.key, filled.value, None, max(filled.counts)
        keys_used = on_device(filled.counts, query.device)
    return ops.flash_attention.default(
        query,
        key,
        value,
        query_keep,
        key_keep,
        query_bounds,
        key_bounds,
        longest_query,
        longest_key,
        gaps,
        keys_used,
        operands.queries.format == "sbhd",
        reach.before,
        reach.after,
        scores.sinks,
        scores.scale,
        scores.dropout,
    )


def _blocks(operands: Operands, scores: Scores) -> Any:
    query, queries, keys, filled = operands.query, operands.queries, operands.keys, operands.filled
    query_spans = None if queries.segments is None else queries.segments.spans()
    key_spans = query_spans
    if keys.segments is not queries.segments:
        key_spans = None if keys.segments is None else keys.segments.spans()
    key_keep = keys.grid_keep
    if filled is not None and key_keep is not None:
        spans = [[row, 0, count] for row, count in enumerate(filled.counts)]
        place = torch.device("cpu") if operands.packed else query.device
        key_spans, key_keep = on_device(spans, place), None
    return ops.blockwise_attention.default(
        query,
        operands.key,
        operands.value,
        queries.grid_keep,
        key_keep,
        query_spans,
        key_spans,
        bool(operands.matched),
        choice.goes_by_sequence(operands),
        queries.format == "sbhd",
        scores.mask,
        *scores.reach,
        scores.bias,
        scores.scale_bias,
        scores.slopes,
        scores.sinks,
        scores.scale,
        scores.dropout,
        int(choice.engine_for(query, scores.dropout)),
    )
