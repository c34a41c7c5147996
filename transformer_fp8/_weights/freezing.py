"""Giving one layer a frozen store, by casting its weights or around published bytes."""

from __future__ import annotations

import threading

import torch
from torch import Tensor

from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._weights import encoding, loading
from transformer_fp8._weights.frozen import FrozenStore
from transformer_fp8._weights.store import Layer, PlainStore
from transformer_fp8.recipe import Recipe


class _Building(threading.local):
    """What the innermost `fp8_model_init` asks of new layers."""

    enabled = False
    recipe: Recipe | None = None


building = _Building()


def check_freezable(layer: Layer, name: str, recipe: Recipe | None) -> None:
    if getattr(layer, "_parallel", ()):
        # Each rank would have a scale of its own, which no checkpoint could join.
        raise NotImplementedError(
            f"{name} has tp_size={layer.tp_size}, and cannot be frozen. Freeze a whole layer, and "
            "split it with a DTensor plan."
        )
    store = layer._store
    weights = [layer._parameters.get(part) for names in layer._weight_names() for part in names]
    if isinstance(store, FrozenStore):
        if recipe is not None:
            store.check_recipe(layer, name, recipe)
    elif type(store) is not PlainStore:
        raise ValueError(f"{name} was converted with fp8_all_gather=True, which is for training")
    elif any(weight is None or is_dtensor(weight) or weight.dim() < 2 for weight in weights):
        raise ValueError(f"{name} is already sharded: freeze before sharding")


def freeze(layer: Layer, recipe: Recipe | None, *, at_construction: bool = False) -> None:
    """Does nothing to a layer that is frozen already."""
    if not isinstance(layer._store, FrozenStore):
        store = FrozenStore.by_casting(layer, layer._frozen_spec(recipe))
        store.built_frozen = at_construction


def published(
    weight: Tensor, data: Tensor, scale: Tensor, key: str, flipped: bool
) -> loading.Saved:
    """Somebody's bytes and scales for this weight, which are neither copied nor rounded."""
    loading.check_format(data.dtype, key)
    if data.dtype not in encoding.BYTE_DTYPES:
        raise ValueError(f"'{key}' comes with scales, but is {data.dtype} and not FP8")
    if data.shape != weight.shape:
        raise ValueError(f"'{key}' has shape {tuple(data.shape)}, not {tuple(weight.shape)}")
    scale_inv = loading.checked_scales(scale, data.shape, f"{key}'s scale", flipped)
    return loading.Saved([data.detach().view(torch.int8)], scale_inv.to(data.device), scale.dtype)


def adopt(layer: Layer, data: Tensor, scale: Tensor, key: str) -> None:
    """Freezes a linear layer around them."""
    FrozenStore.around(layer, {"weight": published(layer.weight, data, scale, key, layer._flipped)})
