"""Which layers `convert` leaves alone, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from transformer_fp8._convert.classes import has_foreign_forward
from transformer_fp8._convert.integration import ExpertStacks, integrations
from transformer_fp8._core.models import plain_name
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._modules.linear import Linear

HEAD, ROUTER = "output or classifier head", "MoE router"
_HEAD_NAMES = {"lm_head", "embed_out", "classifier", "score", "qa_outputs", "seq_relationship"}
_TOP_LEVEL_HEAD_NAMES = {"head", "output"}
_GATE_NAMES = {"gate", "router", "shared_expert_gate"}
# By the parent's class: the children whose weights its forward rescales or clamps in place.
_REWRITTEN = {
    "RwkvSelfAttention": "output",
    "RwkvFeedForward": "value",
    "Gemma3nTextAltUp": "prediction_coefs",
}
_CONVERTIBLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def stock_base(module: nn.Module) -> type[nn.Module] | None:
    """nn.Linear or Hugging Face's Conv1D, if the module is one."""
    if isinstance(module, nn.Linear):
        return nn.Linear
    found = (integration.linear_base(module) for integration in integrations)
    return next(filter(None, found), None)


def expert_stacks(module: nn.Module) -> ExpertStacks | None:
    """For another library's experts, converted or not."""
    found = (integration.expert_stacks(module) for integration in integrations)
    return next(filter(None, found), None)


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Of a module that has a `stock_base`, or `expert_stacks`."""
    stacks = expert_stacks(module)
    return ("weight",) if stacks is None else stacks.names


def is_flipped(module: nn.Module) -> bool:
    """Whether such a module keeps its weights as [in, out]."""
    stacks = expert_stacks(module)
    return stock_base(module) not in (None, nn.Linear) if stacks is None else stacks.flipped


def fp8_class(module: nn.Module) -> type[Fp8Module]:
    """Our layer for such a module."""
    for integration in integrations:
        if integration.linear_base(module) or integration.expert_stacks(module):
            return integration.fp8_class(module)
    return Linear


def linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each layer's name, the layer, and the reason to leave it alone, if there is one.

    A module of experts counts as one layer.
    """
    modules = dict(model.named_modules())
    heads = _output_weights(model)
    routers = router_parts(model)
    wide = {key for integration in integrations for key in integration.kept_wide(model)}
    for path, module in modules.items():
        if isinstance(module, Fp8Module) or stock_base(module) or expert_stacks(module):
            parent = modules.get(path.rpartition(".")[0]) if path else None
            name = plain_name(path)
            reason = obstacle(module, parent) or _role(name, module, heads, routers)
            if reason is None and id(module) in wide and not isinstance(module, Fp8Module):
                reason = "the model keeps it in FP32"
            yield name, module, reason


def _output_weights(model: nn.Module) -> set[int]:
    weights = set()
    for module in model.modules():
        head = module if isinstance(module, nn.Embedding) else None
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
        if isinstance(head, nn.Module):
            weights |= {id(parameter) for parameter in head.parameters()}
    return weights


def router_parts(model: nn.Module) -> set[int]:
    """A gate beside experts may be one layer, or a module that holds several."""
    return {
        id(part)
        for block in model.modules()
        for name, gate in block.named_children()
        if name in _GATE_NAMES and hasattr(block, "experts")
        for part in gate.modules()
    }


def obstacle(module: Any, parent: nn.Module | None) -> str | None:
    """Why this layer could not run as ours, whatever its role."""
    if isinstance(module, Fp8Module):
        return None
    if (stacks := expert_stacks(module)) is not None:
        return stacks.obstacle or _weight_obstacle(module)
    base = stock_base(module)
    assert base is not None
    if type(module).forward is not base.forward:
        return f"{type(module).__name__} has its own forward"
    if has_foreign_forward(module):
        return "its forward was replaced on the instance"
    if isinstance(parent, nn.MultiheadAttention):
        return "nn.MultiheadAttention reads its weight without calling it"
    is_mamba = hasattr(parent, "dt_proj") and hasattr(parent, "x_proj")
    if is_mamba and module is not getattr(parent, "in_proj", None):
        return "Mamba reads its weight without calling it"
    if _is_rewritten(module, parent):
        return "the model rewrites its weight as it runs"
    return _weight_obstacle(module)


def _weight_obstacle(module: nn.Module) -> str | None:
    if parametrize.is_parametrized(module):
        return "its weight is parametrized"
    for weight in (getattr(module, name) for name in weight_names(module)):
        if nn.parameter.is_lazy(weight):
            return "its size is not known yet"
        if weight.dtype not in _CONVERTIBLE_DTYPES:
            return f"its weight is {weight.dtype}"
    return None


def _is_rewritten(module: nn.Module, parent: nn.Module | None) -> bool:
    name = _REWRITTEN.get(type(parent).__name__)
    return name is not None and getattr(parent, name, None) is module


def _role(name: str, module: nn.Module, heads: set[int], routers: set[int]) -> str | None:
    parts = name.split(".")
    if any(part.startswith("lora_") for part in parts):
        return "LoRA adapter"
    if "router" in parts or id(module) in routers:
        return ROUTER
    tied = any(id(parameter) in heads for parameter in module.parameters(recurse=False))
    if tied or _HEAD_NAMES.intersection(parts) or name in _TOP_LEVEL_HEAD_NAMES:
        return HEAD
    return None
