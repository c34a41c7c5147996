"""What can be estimated: a module on the meta device, how it is made FP8, and its step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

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
    window: int | None = None  # the keys that a query sees, its own among them
    documents: tuple[int, ...] = ()  # the lengths of packed sequences
    pack: bool = False  # they come from `te.pack`, so the host knows them too
    # These four leave the stock row as it is.
    optimizer: str | None = None  # the `state` of our AdamW
    remainders: bool = False
    step_in_backward: bool = False
    fused_loss: bool = False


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


def lone_linear(tokens: int, inputs: int, outputs: int, trains: bool) -> Subject:
    def step(layer: nn.Module) -> None:
        layer(meta_values(tokens, inputs).requires_grad_()).backward(meta_values(tokens, outputs))

    stock = nn.Linear(inputs, outputs, bias=False, device="meta", dtype=torch.bfloat16)
    stock.requires_grad_(trains)
    return Subject("Linear", stock, tokens, 1, te.convert, step, has_optimizer=False)


def meta_values(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")
