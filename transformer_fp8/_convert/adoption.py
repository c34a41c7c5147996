"""Freezing layers around FP8 bytes that somebody else has made."""

from __future__ import annotations

from collections import defaultdict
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
from transformer_fp8._weights.frozen import FrozenStore
from transformer_fp8._weights.layouts import Layout, layout_of
from transformer_fp8.recipe import Recipe


def check_recipe(layer: Any, key: str, scale: Tensor, recipe: Recipe | None) -> None:
    """Experts run with the scales that they hold, under any recipe."""
    if recipe is None or selection.expert_stacks(layer) is not None:
        return
    shape, wanted = layer.weight.shape, encoding.stored_spec(recipe).grain
    flipped = selection.is_flipped(layer)
    scale_inv = loading.checked_scales(scale, shape, key, flipped)
    if not Layout(wanted, flipped).fits(scale_inv, shape):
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
    by_layer: dict[int, list[Published]] = defaultdict(list)
    for each in published:
        _set_weight(each, torch.empty(each.data.shape, dtype=each.dtype, device="meta"))
        by_layer[id(each.layer)].append(each)
    layers = {id(layer): (name, reason) for name, layer, reason in selection.linear_layers(model)}
    widened = []
    for place, weights in by_layer.items():
        layer, (name, reason) = weights[0].layer, layers[place]
        saved = {each.attribute: _saved(each) for each in weights}
        is_whole = len(saved) == len(selection.weight_names(layer))
        if reason is None and is_whole and place not in skipped:
            swap(name, layer)._precision.configure(recipes[place], None, fp8_eval=True)
            FrozenStore.around(layer, saved)
            continue
        like = Layout(flipped=selection.is_flipped(layer))
        for each in weights:
            (codes,), scale_inv, _ = saved[each.attribute]
            values = encoding.decode(codes, scale_inv, layout_of(scale_inv, codes.shape, like))
            _set_weight(each, values.to(each.dtype).contiguous())
        widened += [] if place in skipped else [each.key for each in weights]
    return widened


def _set_weight(weight: Published, values: Tensor) -> None:
    old = getattr(weight.layer, weight.attribute)
    setattr(weight.layer, weight.attribute, nn.Parameter(values, old.requires_grad))


def _saved(weight: Published) -> loading.Saved:
    layer, key, data, scale, _, attribute = weight
    flipped = selection.is_flipped(layer)
    return freezing.published(getattr(layer, attribute), data, scale, key, flipped)


def leave_others_wide(model: nn.Module) -> None:
    """A publisher leaves out the layers that FP8 harms, so `convert` and `freeze` do too."""
    for _, layer, reason in selection.linear_layers(model):
        if reason is None and not isinstance(layer, Fp8Module):
            record.update(layer, left_wide=True)


def warn_of_widening(keys: list[str]) -> None:
    others = f" and {len(keys) - 1} more" if keys[1:] else ""
    warn(
        f"'{keys[0]}'{others} came in FP8, but cannot be frozen and had to be widened to the "
        "model's dtype. Embeddings, routers and heads run in high precision, and so do experts "
        "whose scales are neither for rows nor for whole tiles.",
        stacklevel=4,
    )
