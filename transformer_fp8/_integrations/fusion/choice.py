"""Llama 4's block of experts, which here sends a token only to those that the router chose.

Its own code runs every token through every expert, mostly times zero.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core import torch_internals
from transformer_fp8._integrations.fusion import probes
from transformer_fp8._integrations.fusion.base import CHANGED, Fused, Status, child, is_ordinary
from transformer_fp8._modules.grouped import GroupedModule

_PART = "choice of experts"
_CHILDREN = ("router", "experts", "shared_expert")


def _experts(block: Any) -> Any:
    """Inside PEFT's wrappers."""
    experts = block.experts
    return experts.get_base_layer() if hasattr(experts, "get_base_layer") else experts


def _by_choice(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    weights, ids = scores.topk(block.router.top_k, dim=1)
    routed = block.experts(tokens, ids, weights)
    shared = block.shared_expert(tokens)
    return shared + routed.to(shared.dtype), logits


def _agrees_with_ours(module: Any, stock: Any) -> bool:
    """Runs both around small experts. The router's own code chooses, from small weights."""
    width, experts = 8, module.num_experts
    matrices = probes.random(experts, width, width)

    def each_expert(rows: Tensor, ids: Tensor | None = None, weights: Any = None) -> Tensor:
        if ids is None:
            return (rows.view(experts, -1, width) @ matrices).tanh().view(-1, width)
        scaled = rows[:, None] * weights[..., None]
        return torch.einsum("tki,tkio->tko", scaled, matrices[ids]).tanh().sum(1)

    weight = probes.random(experts, width)
    router = probes.copy_with(module.router, type(module.router), {"weight": weight, "bias": None})
    routing = functools.partial(probes.unhooked(router))
    routing.top_k = router.top_k  # type: ignore[attr-defined]
    parts = {"router": routing, "experts": each_expert, "shared_expert": lambda x: 2 * x}
    block = probes.copy_with(module, stock, parts | {"hidden_dim": width})
    inputs = [probes.random(2, 3, width)]
    theirs = probes.behaviour(functools.partial(stock.forward, block), inputs)
    return probes.agree(probes.behaviour(functools.partial(_by_choice, block), inputs), theirs)


class FusedChoice(Fused):
    @staticmethod
    def _could_be(module: Any) -> bool:
        has_parts = all(child(module, name) is not None for name in (*_CHILDREN, "router.top_k"))
        return has_parts and getattr(_experts(module), "_replaces_forward", False)

    @classmethod
    def _recognise(cls, module: Any, stock: Any, family: str) -> Any:
        with probes.isolated():
            return stock.forward if _agrees_with_ours(module, stock) else None

    def _fp8_obstacle(self) -> str | None:
        if self._fp8_stock.forward is not self._fp8_fusion:
            return CHANGED
        if not isinstance(inner := _experts(self), GroupedModule):
            return "its experts are not in FP8"
        # A hook expects the rows of every expert.
        return "experts has hooks" if torch_internals.forward_hooks(inner) else None

    def _fp8_status(self) -> list[Status]:
        return [(_PART, self._fp8_obstacle())]

    def forward(self, hidden_states: Tensor) -> Any:
        is_fused = self._fp8_is_on() and self._fp8_switch.held(_PART, self._fp8_obstacle() is None)
        if is_fused and is_ordinary(hidden_states):
            return _by_choice(self, hidden_states)
        return self._fp8_stock.forward(self, hidden_states)
