"""What can be estimated: a module on the meta device, how it is made FP8, and its step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import transformer_fp8 as te
from transformer_fp8._estimate.costs import CannotEstimate
from transformer_fp8.recipe import Recipe

_MOST_TOKENS = 2**22


class Job(NamedTuple):
    """What the user asked for. None leaves the choice to the subject."""

    tokens: int | None = None  # in each sequence
    batch: int | None = None  # sequences on each rank
    ranks: int = 1
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    checkpointing: bool = False
    fuse: bool = True


@dataclass
class Subject:
    name: str
    stock: nn.Module
    tokens: int
    batch: int
    in_fp8: Callable[[nn.Module, Recipe], nn.Module]  # may change the module
    step: Callable[[nn.Module], object]  # forward and backward
    adapted: Callable[[nn.Module], nn.Module] = lambda module: module
    has_optimizer: bool = True
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.tokens * self.batch > _MOST_TOKENS:
            raise CannotEstimate(
                f"{self.batch} x {self.tokens} tokens is over the limit of {_MOST_TOKENS:,} a rank"
            )


class CausalLayer(nn.Module):
    """`TransformerLayer` in stock PyTorch, whose own has a QKV weight that torchao cannot reach."""

    def __init__(self, hidden: int, ffn: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.proj = nn.Linear(hidden, hidden)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, ffn), nn.GELU("tanh"), nn.Linear(ffn, hidden)
        )

    def forward(self, input: Tensor) -> Any:
        query, key, value = (
            self.qkv(input).unflatten(-1, (3, self.heads, -1)).permute(2, 1, 3, 0, 4)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = input + self.proj(mixed.permute(2, 0, 1, 3).flatten(2))
        return hidden + self.mlp(hidden)


def transformer_layer(hidden: int, ffn: int, heads: int, job: Job) -> Subject:
    """Forward and backward with no dropout and no optimizer, as `bench layer` times it."""
    given = {"--lora": job.lora_rank, "--ranks": job.ranks > 1, "--no-fuse": not job.fuse}
    for option, value in given.items():
        if value:
            raise CannotEstimate(f"{option} needs a whole model, not a lone layer")
    if hidden % heads:
        raise CannotEstimate(f"the hidden size ({hidden}) is not a multiple of the heads ({heads})")
    tokens, batch = job.tokens or 2048, job.batch or 8

    def in_fp8(_: nn.Module, recipe: Recipe) -> nn.Module:
        options: dict[str, Any] = {"hidden_dropout": 0, "attention_dropout": 0, "recipe": recipe}
        with torch.device("meta"):
            return te.TransformerLayer(hidden, ffn, heads, params_dtype=torch.bfloat16, **options)

    def step(layer: nn.Module) -> None:
        input = _values(tokens, batch, hidden).requires_grad_()
        output = (
            checkpoint(layer, input, use_reentrant=False) if job.checkpointing else layer(input)
        )
        output.backward(_values(tokens, batch, hidden))

    with torch.device("meta"):
        stock = CausalLayer(hidden, ffn, heads).bfloat16()
    name = f"TransformerLayer({hidden}, {ffn}, {heads})"
    return Subject(name, stock, tokens, batch, in_fp8, step, has_optimizer=False)


def lone_linear(tokens: int, inputs: int, outputs: int, trains: bool) -> Subject:
    def step(layer: nn.Module) -> None:
        layer(_values(tokens, inputs).requires_grad_()).backward(_values(tokens, outputs))

    stock = nn.Linear(inputs, outputs, bias=False, device="meta", dtype=torch.bfloat16)
    stock.requires_grad_(trains)
    return Subject("Linear", stock, tokens, 1, te.convert, step, has_optimizer=False)


def _values(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")
