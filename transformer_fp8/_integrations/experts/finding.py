"""Which modules are transformers' experts, and whether we can stand in for them."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import nn

from transformer_fp8._convert import classes
from transformer_fp8._convert.integration import ExpertStacks
from transformer_fp8._integrations.experts import llama4
from transformer_fp8._integrations.experts.base import StackedExperts
from transformer_fp8._integrations.experts.interface import Experts, weight_names
from transformer_fp8._modules.base import Fp8Module

_FLAGS = ("has_gate", "has_bias", "is_transposed", "config")


def stacks_of(module: Any) -> ExpertStacks | None:
    if isinstance(module, StackedExperts):
        return ExpertStacks(tuple(name for (name,) in module._weight_names()), module._flipped)
    if llama4.is_experts(module):
        return ExpertStacks(llama4.WEIGHT_NAMES, True, llama4.obstacle(module))
    if not all(flag in vars(module) for flag in _FLAGS):
        return None
    names = weight_names(module)
    if not all(hasattr(module, name) for name in names):
        return None
    return ExpertStacks(names, module.is_transposed, _obstacle(module))


def fp8_class(module: nn.Module) -> type[Fp8Module]:
    return llama4.Llama4Experts if llama4.is_experts(module) else Experts


def _obstacle(module: Any) -> str | None:
    forward = type(module).forward
    held = inspect.getclosurevars(forward).nonlocals if inspect.isfunction(forward) else {}
    table = getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None)
    if table is None or held.get("experts_interface") is not table:
        return f"{type(module).__name__} does not run through transformers' experts interface"
    # transformers' own wrappers for parallelism are harmless: they call the class's forward.
    wrapper = vars(module).get("_old_forward", vars(module).get("forward"))
    is_parallel = getattr(wrapper, "__qualname__", "").endswith(("ep_forward", "tp_forward"))
    if classes.has_foreign_forward(module) and not is_parallel:
        return "its forward was replaced on the instance"
    return None
