"""Rows of delayed state: a scale record, then a ring of past amaxes (docs/checkpoints.md)."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_fp8._core.specs import AMAX, MARK, RECORD_SIZE, SCALE, SCALE_INV


def blank_rows(count: int, length: int, device: torch.device) -> Tensor:
    rows = torch.zeros(count, RECORD_SIZE + length, dtype=torch.float32, device=device)
    rows[:, SCALE_INV : SCALE + 1].fill_(1)
    return rows


def _oldest_first(rows: Tensor) -> Tensor:
    ring = rows[:, RECORD_SIZE:]
    steps = torch.arange(ring.shape[1], device=rows.device)
    return ring.gather(1, (rows[:, MARK, None].long() + steps) % ring.shape[1])


def resized(rows: Tensor, length: int) -> Tensor:
    """The same state with another history length. The newest entries are kept."""
    if rows.shape[1] == RECORD_SIZE + length:
        return rows
    newest = _oldest_first(rows)[:, -length:]
    result = blank_rows(len(rows), length, rows.device)
    result[:, :MARK] = rows[:, :MARK]
    # A mark of 0 means that there is no history yet. Otherwise the newest entry is now the last.
    result[:, MARK] = torch.where(rows[:, MARK] == 0, 0, length)
    result[:, -newest.shape[1] :] = newest
    return result


def te_history(rows: Tensor) -> Tensor:
    """Transformer Engine's [length, tensors] layout: the running amax, then oldest to newest."""
    history = _oldest_first(rows)
    history[:, 0] = rows[:, AMAX]
    return history.t()


def fault_in(rows: object, count: int) -> str | None:
    """What is wrong with loaded rows, if anything."""
    if not isinstance(rows, Tensor):
        return f"it is a {type(rows).__name__}, not a tensor"
    if rows.dtype != torch.float32:
        return f"its dtype is {rows.dtype}, not torch.float32"
    if rows.dim() != 2 or len(rows) != count or rows.shape[1] <= RECORD_SIZE:
        return f"its shape is {tuple(rows.shape)}, not ({count}, {RECORD_SIZE} + history length)"
    if rows.is_meta:
        return None
    if not bool((rows.isfinite() & (rows >= 0)).all()):
        return "it holds a negative or non-finite value"
    if not bool(((rows[:, SCALE] * rows[:, SCALE_INV] - 1).abs() < 1e-6).all()):
        return f"its scales {rows[:, SCALE].tolist()} do not match their inverses"
    marks = rows[:, MARK]
    if not bool(((marks == marks.floor()) & (marks <= rows.shape[1] - RECORD_SIZE)).all()):
        return f"its history positions {marks.tolist()} lie outside the history"
    return None
