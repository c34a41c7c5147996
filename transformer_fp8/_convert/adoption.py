"""Freezing layers around FP8 bytes that somebody else has made."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import record, selection
from transformer_fp8._convert.integration import Published
from transformer_fp8._convert.swap import swap
from transformer_fp8._core.warnings import warn
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights import encoding, freezing, loading
from transformer_fp8._weights.layouts import Layout
from transformer_fp8.recipe import Recipe


def is_flipped(layer: nn.Module) -> bool:
    """Whether a stock layer keeps its weight as [in, out]."""
    return selection.fp8_class(layer)._flipped


def check_recipe(layer: Any, key: str, scale: Tensor, recipe: Recipe | None) -> None:
    if recipe is None:
        return
    shape, wanted = layer.weight.shape, encoding.stored_spec(recipe).grain
    scale_inv = loading.checked_scales(scale, shape, key, is_flipped(layer))
    if not Layout(wanted, is_flipped(layer)).fits(scale_inv, shape):
        raise ValueError(
            f"'{key}' was published with scales of shape {tuple(scale.shape)}, which {recipe} "
            "does not use, and its bytes are not rounded again. Leave the recipe out."
        )


def adopt(
    model: nn.Module,
    published: list[Published],
    recipes: Mapping[int, Recipe | None],
    skipped: Container[int] = (),
) -> list[str]:
    """The layers must be stock ones by now. `recipes` and `skipped` hold their ids.

    Skipped layers are widened, and so are those that `convert` leaves alone, whose keys it returns.
    """
    for each in published:
        blank = torch.empty(each.data.shape, dtype=each.dtype, device="meta")
        each.layer.weight = nn.Parameter(blank, each.layer.weight.requires_grad)
    layers = {id(layer): (name, reason) for name, layer, reason in selection.linear_layers(model)}
    widened = []
    for layer, key, data, scale, dtype in published:
        name, reason = layers[id(layer)]
        if reason is None and id(layer) not in skipped:
            swap(name, layer)._precision.configure(recipes[id(layer)], None, fp8_eval=True)
            freezing.adopt(layer, data, scale, key)
            continue
        scale_inv = loading.checked_scales(scale, data.shape, key)
        values = encoding.decode(data.view(torch.int8), scale_inv).to(dtype)
        layer.weight = nn.Parameter(values, layer.weight.requires_grad)
        if id(layer) not in skipped:
            widened.append(key)
    return widened


def leave_others_wide(model: nn.Module) -> None:
    """A publisher leaves out the layers that FP8 harms, so `convert` and `freeze` do too."""
    for _, layer, reason in selection.linear_layers(model):
        if reason is None and not isinstance(layer, Fp8Module):
            record.update(layer, left_wide=True)


def warn_of_widening(keys: list[str]) -> None:
    others = f" and {len(keys) - 1} more" if keys[1:] else ""
    warn(
        f"'{keys[0]}'{others} came in FP8, but cannot be frozen and had to be widened to the "
        "model's dtype. Stacked experts, embeddings, routers and heads run in high precision.",
        stacklevel=4,
    )
