"""PEFT's wrappers, which we never import first: a model with adapters has done that already."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

# They add tokens, or choose among adapters for each input. No weight can hold that.
_NOT_IN_THE_WEIGHTS = ("ADAPTION_PROMPT", "POLY", "XLORA")


def _is(module: nn.Module, home: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(home), name, ()))


def is_layer(module: nn.Module) -> bool:
    """Whether it is an adapter around a `base_layer`."""
    return _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def inside(module: Any) -> nn.Module | None:
    """The module that does the work of one of PEFT's other wrappers."""
    if _is(module, "peft", "PeftModel") or _is(module, "peft", "PeftMixedModel"):
        _check_methods(module)
        return module.base_model
    if _is(module, "peft.tuners.tuners_utils", "BaseTuner"):
        _check_methods(module)
        return module.model
    if not _is(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        return None
    if "token_adapter" in module._modules:
        return module.token_adapter
    active = [] if module.disable_adapters else module.active_adapters
    if active and all(name in module.modules_to_save for name in active):
        return module.modules_to_save[active[0]]
    return module.original_module


def _check_methods(model: Any) -> None:
    for name, config in model.peft_config.items():
        method = getattr(config.peft_type, "value", config.peft_type)
        if config.is_prompt_learning or method in _NOT_IN_THE_WEIGHTS:
            raise ValueError(
                f"the adapter {name!r} is {method}, which cannot be merged into weights. Export "
                "the base model, and save the adapter beside it with save_pretrained."
            )


def is_foreign(module: nn.Module) -> bool:
    """Whether it is PEFT's, and yet none of the wrappers that we see through."""
    return type(module).__module__.startswith("peft.")
