"""transformers' `FP8Experts`, which it puts in the place of a model's own class of experts."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import classes
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._core.warnings import warn
from transformer_fp8._integrations.checkpoints import scales, schemes
from transformer_fp8._integrations.experts import stacks_of
from transformer_fp8._integrations.experts.interface import weight_names

FP8 = torch.float8_e4m3fn
_OWN_ATTRIBUTES = ("block_size", "activation_scheme", "_deepgemm_disabled")


def is_experts(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "FP8Experts" and kind.__module__.startswith("transformers.")


def stored(module: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """Each stack's bytes and scales, by its attribute."""
    if module.block_size is not None:
        schemes.check_block(module.block_size, "block_size")
    found = {}
    for name in weight_names(module):
        weight, scale = (
            getattr(module, name).detach(),
            getattr(module, f"{name}_scale_inv").detach(),
        )
        if weight.is_meta or is_dtensor(weight):
            raise ValueError(f"its {name} is offloaded, sharded or not loaded")
        if weight.dtype != FP8:
            raise ValueError(f"its {name} is {weight.dtype}, and only E4M3 bytes can be frozen")
        if module.block_size is None:  # one for each matrix, of which gate and up are two
            scale = scale.reshape(len(weight), -1, 1)
            scale = scale.repeat_interleave(weight.shape[1] // scale.shape[1], dim=1)
        if not scales.fit_experts(scale, weight.shape, flipped=False):
            raise ValueError(f"its {name} cannot keep scales of shape {tuple(scale.shape)}")
        scales.check(scale, weight.shape, f"{name}_scale_inv")
        found[name] = weight, scale
    return found


def warn_if_widened(model: Any) -> None:
    """transformers widens the experts of compressed-tensors as it loads them, scales and all."""
    for owner in (module for module in model.modules() if "hf_quantizer" in vars(module)):
        config = getattr(owner.hf_quantizer.quantization_config, "quantization_config", None)
        came_in_fp8 = config is not None and not any("experts" in x for x in config.ignore or ())
        if came_in_fp8 and any(map(stacks_of, owner.modules())):
            warn(
                "transformers widened this model's experts, and they stay so, since rounding them "
                "again would lose accuracy. transformer_fp8.from_pretrained keeps them in FP8.",
                stacklevel=6,
            )


def restore_classes(model: Any) -> None:
    """The model's own class is gone, so a copy on the meta device shows it."""
    for owner in (module for module in model.modules() if "hf_quantizer" in vars(module)):
        found = {path: module for path, module in owner.named_modules() if is_experts(module)}
        if not found:
            continue
        with torch.device("meta"):
            skeleton = type(owner)(copy.deepcopy(owner.config))
        for path, module in found.items():
            _become(module, skeleton.get_submodule(path.replace(".base_layer", "")))


def _become(module: Any, stock: nn.Module) -> None:
    for name, _ in list(module.named_parameters(recurse=False)):
        if not hasattr(stock, name):
            delattr(module, name)
    for name in _OWN_ATTRIBUTES:
        vars(module).pop(name, None)
    blank = vars(nn.Module())
    own = {name: v for name, v in vars(stock).items() if name not in blank and name != "config"}
    vars(module).update(own)
    for name, child in stock.named_children():
        setattr(module, name, child)
    classes.set_class(module, type(stock))
