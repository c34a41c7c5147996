"""`convert_like`."""

from __future__ import annotations

import glob

from torch import nn

from transformer_fp8._convert import record, selection
from transformer_fp8._convert.convert import Model, convert
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8.recipe import Recipe

# What PEFT adds to a layer's name.
_PEFT_PREFIX, _PEFT_WRAPPER = "base_model.model.", "base_layer"


def convert_like(model: Model, other: nn.Module) -> Model:
    """Converts `model`, in place, so that it rounds as `other` does in training, and returns it.

    Each layer takes the recipe of the layer that has its name in `other`, or stays in high
    precision if that one does, and the same blocks are fused. With equal weights the two models
    then give equal outputs, which a reference model in DPO or GRPO needs. `model` runs in FP8 in
    `eval()` mode too, takes part in no collective, and keeps its own weights.

    Args:
        model: The model to convert.
        other: A converted model with the same layers. It may be frozen, sharded or under PEFT.
    """
    for role, given in (("model", model), ("other", other)):
        if not isinstance(given, nn.Module):
            raise TypeError(f"convert_like takes an nn.Module as {role}, not {given!r}")
    wanted: dict[str, Recipe] = {
        _bare(name): module.recipe
        for name, module, _ in selection.linear_layers(other)
        if isinstance(module, Fp8Module) and module.recipe is not None
    }
    if not wanted:
        raise ValueError(
            f"no layer of {type(other).__name__} has a recipe to copy: convert it first"
        )
    layers = {_bare(name): (name, why) for name, _, why in selection.linear_layers(model)}
    for name in wanted:
        _, obstacle = layers.get(name, (name, "it has no such layer"))
        if obstacle is not None:
            raise ValueError(f"{type(model).__name__} cannot run {name} in FP8: {obstacle}")
    recipes = {f".{glob.escape(layers[name][0])}": recipe for name, recipe in wanted.items()}
    return convert(
        model,
        recipes,
        skip=lambda name, _: _bare(name) not in wanted,
        fuse=record.fusion_was_asked(other),
    )


def _bare(name: str) -> str:
    parts = name.removeprefix(_PEFT_PREFIX).split(".")
    return ".".join(part for part in parts if part != _PEFT_WRAPPER)
