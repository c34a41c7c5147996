"""Cases for attention alone: windows, padding, ALiBi and packed documents. None of it is in FP8."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import transformer_fp8 as te
from transformer_fp8._bench.harness import Case, Machine, Rival, Work
from transformer_fp8._bench.saved import saved_bytes

_TOKENS, _WINDOW = 8192, 512
# 31 documents in 8,192 tokens. Padded to the longest, they would take 15 times as many.
_DOCUMENTS = (4096, *[512] * 3, 1024, *[128] * 8, *[32] * 14, *[16] * 4)
_GROWTH_TOKENS = (4096, 16384)


@dataclass
class Pass:
    forward: Callable[[], Tensor]
    leaves: list[Tensor]
    grad: Tensor

    def __call__(self) -> object:
        return torch.autograd.grad(self.forward(), self.leaves, self.grad)


def _heads(machine: Machine) -> tuple[int, int, int]:
    """Query heads, key heads and their width. A GPU has those of Llama-3-8B."""
    return (4, 2, 64) if machine.is_cpu else (32, 8, 128)


def _pass(machine: Machine, attend: Callable[..., Tensor], *axes: int) -> Pass:
    heads, key_heads, width = _heads(machine)
    leaves = [
        torch.randn(*axes, count, width, dtype=machine.dtype, requires_grad=True)
        for count in (heads, key_heads, key_heads)
    ]
    grad = torch.randn(*axes, heads * width, dtype=machine.dtype)
    return Pass(partial(attend, *leaves), leaves, grad)


def _stock(machine: Machine, tokens: int) -> Pass:
    def attend(*operands: Tensor) -> Tensor:
        query, key, value = (operand.transpose(1, 2) for operand in operands)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)

    return _pass(machine, attend, 1, tokens)


def _ours(
    machine: Machine, *axes: int, tables: Callable[[], dict[str, Tensor]] = dict, **options: Any
) -> Pass:
    heads, key_heads, width = _heads(machine)
    module = te.DotProductAttention(heads, width, key_heads, qkv_format="bshd")
    # Made in the first call, where an estimate's trace can follow their values.
    made = cache(tables)
    return _pass(machine, lambda *operands: module(*operands, **made(), **options), *axes)


def _padded(machine: Machine, tokens: int, left: bool) -> Pass:
    def tables() -> dict[str, Tensor]:
        places = torch.arange(tokens, device=machine.device).view(1, 1, 1, tokens)
        return {"attention_mask": places < tokens // 4 if left else places >= tokens - tokens // 4}

    return _ours(machine, 1, tokens, tables=tables, attn_mask_type="padding_causal")


def _packed(machine: Machine, lengths: Sequence[int]) -> Pass:
    def tables() -> dict[str, Tensor]:
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
        return dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), offsets.to(machine.device))

    return _ours(
        *(machine, sum(lengths)),
        tables=tables,
        qkv_format="thd",
        attn_mask_type="padding_causal",
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
    )


def _one_by_one(build: Callable[[int], Pass], lengths: Sequence[int]) -> Work:
    passes = [build(length) for length in lengths]
    return lambda: [each() for each in passes]


def _documents(tokens: int) -> list[int]:
    return [max(1, length * tokens // _TOKENS) for length in _DOCUMENTS]


def _masks(machine: Machine, tokens: int) -> dict[str, Callable[[], Pass]]:
    """All are causal."""
    window, ours = _WINDOW // machine.shrink, partial(_ours, machine, 1, tokens)
    return {
        "full causal": ours,
        f"window of {window}": partial(ours, window_size=(window - 1, 0)),
        "a quarter padding, right": partial(_padded, machine, tokens, left=False),
        "a quarter padding, left": partial(_padded, machine, tokens, left=True),
        "ALiBi": partial(ours, core_attention_bias_type="alibi"),
    }


def attention(machine: Machine) -> Iterator[Case]:
    tokens = _TOKENS // machine.shrink
    heads = "{} heads on {} key heads of width {}".format(*_heads(machine))
    field = {name: Rival(build) for name, build in _masks(machine, tokens).items()}
    field["stock, full causal"] = Rival(partial(_stock, machine, tokens))
    yield Case(f"{tokens} tokens, {heads}", field)

    lengths = _documents(tokens)
    field = {
        "each alone": Rival(partial(_one_by_one, partial(_ours, machine, 1), lengths)),
        "packed": Rival(partial(_packed, machine, lengths)),
        "stock, each alone": Rival(partial(_one_by_one, partial(_stock, machine), lengths)),
    }
    yield Case(f"{len(lengths)} documents of {min(lengths)} to {max(lengths)} tokens", field)


def memory(machine: Machine) -> tuple[str, list[dict[str, Any]]]:
    """A title and rows. Each figure is a pair: at some length, and at four times that."""
    short, long = (tokens // machine.shrink for tokens in _GROWTH_TOKENS)
    rows: dict[str, dict[str, Any]] = {}
    for tokens in (short, long):
        builders = _masks(machine, tokens) | {
            "packed": partial(_packed, machine, _documents(tokens))
        }
        for name, build in builders.items():
            with machine.device:
                step = build()
            row = rows.setdefault(name, {"name": name, "peaks": [], "saved": []})
            row["saved"].append(saved_bytes(step.forward))
            row["peaks"].append(machine.peak_bytes(step))
    return f"memory at {short} and at {long} tokens", list(rows.values())
