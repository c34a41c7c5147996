"""`convert_like`."""

from __future__ import annotations

import glob
from typing import Any

from torch import nn

from transformer_fp8._convert import globs, record, selection
from transformer_fp8._convert.convert import Model, convert
from transformer_fp8._core.warnings import warn
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8.recipe import Recipe


def convert_like(model: Model, other: nn.Module) -> Model:
    """Converts `model`, in place, so that it rounds as `other` does in training, and returns it.

    Each layer takes the recipe of the layer that has its name in `other`, or stays in high
    precision if that one does, and the same blocks are fused. With equal weights the two models
    then give equal outputs, which a reference model in DPO or GRPO needs. Under delayed scaling
    that holds only until the first step, and a warning says so. `model` runs in FP8 in `eval()`
    mode too, takes part in no collective, and keeps its own weights.

    Args:
        model: The model to convert.
        other: A converted model with the same layers. It may be frozen, sharded or under PEFT.
    """
    for role, given in (("model", model), ("other", other)):
        if not isinstance(given, nn.Module):
            raise TypeError(f"convert_like takes an nn.Module as {role}, not {given!r}")
    wanted: dict[str, Recipe] = {
        name: module.recipe
        for name, module, _ in _layers_of(other)
        if isinstance(module, Fp8Module) and module.recipe is not None
    }
    if not wanted:
        raise ValueError(
            f"no layer of {type(other).__name__} has a recipe to copy: convert it first"
        )
    layers = _layers_of(model)
    obstacles = {name: why for name, _, why in layers}
    for name in wanted:
        if (obstacle := obstacles.get(name, "it has no such layer")) is not None:
            raise ValueError(f"{type(model).__name__} cannot run {name} in FP8: {obstacle}")
    if any(recipe.delayed() for recipe in wanted.values()):
        warn(
            "delayed scales follow a history that only the model in training has, so the two "
            "round alike only until its first step. Float8RowwiseScaling() keeps no history."
        )
    chosen = {id(module): wanted[name] for name, module, _ in layers if name in wanted}
    recipes = {
        f".{glob.escape(name)}": chosen[id(module)]
        for name, module, _ in selection.linear_layers(model)
        if id(module) in chosen
    }
    return convert(
        model,
        recipes,
        skip=lambda _, module: id(module) not in chosen,
        fuse=record.fusion_was_asked(other),
    )


def _layers_of(model: nn.Module) -> globs.Layers:
    """Under the names that they had before PEFT wrapped the model, if it did."""
    adapted: Any = next((m for m in model.modules() if hasattr(type(m), "get_base_model")), None)
    layers = selection.linear_layers(model if adapted is None else adapted.get_base_model())
    return [(globs.without_adapters(name), module, why) for name, module, why in layers]
