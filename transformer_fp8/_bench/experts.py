"""Cases for a Qwen3-MoE layer's experts, beside transformers' own implementations."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import transformer_fp8 as te
from transformer_fp8._bench.harness import Case, Machine, Rival, Work
from transformer_fp8._bench.saved import saved_bytes


class _Sizes(NamedTuple):
    experts: int
    choices: int
    hidden: int
    width: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.experts} experts, top {self.choices}, {self.hidden} x {self.width}"


def _sizes(machine: Machine) -> _Sizes:
    """A GPU has those of Qwen3-30B-A3B."""
    experts, *sizes = (64, 1024, 512, 2048) if machine.is_cpu else (128, 2048, 768, 16384)
    return _Sizes(experts, 8, *(size // machine.shrink for size in sizes))


def _stock(sizes: _Sizes, dtype: torch.dtype, implementation: str) -> Any:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(
        num_experts=sizes.experts, hidden_size=sizes.hidden, moe_intermediate_size=sizes.width
    )
    config._experts_implementation = implementation
    module = qwen.Qwen3MoeExperts(config).to(dtype)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    return module


def _batch(sizes: _Sizes, tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    weights, ids = torch.randn(tokens, sizes.experts).softmax(1).topk(sizes.choices)
    input = torch.randn(tokens, sizes.hidden, dtype=dtype)
    return input.requires_grad_(), ids, weights.to(dtype).requires_grad_()


def _training(sizes: _Sizes, dtype: torch.dtype, implementation: str, in_fp8: bool = False) -> Work:
    module, batch = _stock(sizes, dtype, implementation), _batch(sizes, sizes.tokens, dtype)
    module = te.convert(module) if in_fp8 else module
    leaves, grad = [batch[0], batch[2], *module.parameters()], torch.randn_like(batch[0])

    def step() -> object:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "transformer_fp8: an expert gets fewer")
            return torch.autograd.grad(module(*batch), leaves, grad)

    return step


def _decoding(sizes: _Sizes, implementation: str, recipe: te.Recipe | None = None) -> Work:
    """Each token goes to other experts, so that their weights come from memory."""
    module = _stock(sizes, torch.bfloat16, implementation)
    module = module if recipe is None else te.freeze(module, recipe)
    batches = [_batch(sizes, 1, torch.bfloat16) for _ in range(16)]

    @torch.no_grad()
    def step() -> None:
        batches.append(batches.pop(0))
        module(*batches[0])

    return step


def experts(machine: Machine) -> Iterator[Case]:
    sizes, dtype = _sizes(machine), machine.dtype
    field = {
        name: Rival(partial(_training, sizes, dtype, name)) for name in ("grouped_mm", "eager")
    }
    field["convert"] = Rival(partial(_training, sizes, dtype, "eager", in_fp8=True))
    weights_each = 3 * sizes.hidden * sizes.width
    flops = 6 * sizes.tokens * sizes.choices * weights_each
    yield Case(f"training, {sizes.tokens} tokens, {sizes}", field, flops)

    read = sizes.choices * weights_each
    field = {
        f"BF16 {name}": Rival(partial(_decoding, sizes, name), 2 * read)
        for name in ("grouped_mm", "eager", "batched_mm")
    }
    for name, recipe in (("rows", te.Float8RowwiseScaling()), ("tiles", te.Float8BlockScaling())):
        field[f"frozen, {name}"] = Rival(partial(_decoding, sizes, "eager", recipe), read)
    yield Case(f"one token, {sizes}", field)


def saved(machine: Machine) -> Iterator[tuple[str, dict[str, int]]]:
    """A title, and the bytes for each token that BF16 experts keep for backward."""
    sizes = _sizes(machine)
    batch, stock = (
        _batch(sizes, sizes.tokens, torch.bfloat16),
        _stock(sizes, torch.bfloat16, "eager"),
    )
    grouped = copy.deepcopy(stock)
    grouped.config._experts_implementation = "grouped_mm"
    ways = {"grouped_mm": grouped, "eager": stock, "convert": te.convert(copy.deepcopy(stock))}
    yield (
        f"saved for backward, {sizes}",
        {
            name: saved_bytes(partial(module, *batch), module.parameters()) // sizes.tokens
            for name, module in ways.items()
        },
    )
