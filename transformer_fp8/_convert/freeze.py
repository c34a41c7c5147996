"""`freeze` and `fp8_model_init`."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from transformer_fp8._convert import record
from transformer_fp8._convert.convert import Model, convert
from transformer_fp8._convert.integration import integrations
from transformer_fp8._core.warnings import warn
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights import freezing
from transformer_fp8.recipe import Recipe, _check_recipe


def freeze(model: Model, recipe: Recipe | None = None) -> Model:
    """Keeps the FP8 layers' weights only in FP8, in place, and returns the model.

    A model with no such layer is converted first. The recipe decides the scales, and by default
    each layer follows its own. Layers that transformers has loaded in FP8 keep their bytes.
    Gradients still reach inputs and biases. `revert` widens the weights again.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes an nn.Module, not {model!r}")
    _check_recipe(recipe, "recipe")
    is_converted = any(isinstance(module, Fp8Module) for module in model.modules())
    if not is_converted or any(integration.has_published(model) for integration in integrations):
        convert(model, recipe)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Fp8Module)}
    for name, layer in layers.items():
        _check(name, layer, recipe or layer.recipe)

    owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    tied = [name for name, m in layers.items() if any(owners[id(w)] > 1 for w in _weights(m))]
    # One layer at a time, so that each old weight is gone before the next is cast.
    for name, layer in layers.items():
        if recipe is not None:
            precision = layer._precision
            group = precision.group if recipe.delayed() else None
            precision.configure(recipe, group, precision.fp8_eval)
        if name not in tied:
            freezing.freeze(layer, layer.recipe)
    record.update(model, root=record.Root(model))
    for integration in integrations:
        integration.frozen(model)
    if tied:
        warn(f"{', '.join(tied)} share weights with other modules, and were not frozen.")
    return model


def _weights(layer: Fp8Module) -> list[Any]:
    return [layer._parameters.get(name) for names in layer._weight_names() for name in names]


def _check(name: str, layer: Fp8Module, recipe: Recipe | None) -> None:
    freezing.check_freezable(layer, name, recipe)
    if not layer._store.rounded and getattr(getattr(layer, "_hf_hook", None), "offload", False):
        raise ValueError(f"{name} is offloaded: freeze before dispatching the model")


@contextlib.contextmanager
def fp8_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Layers built inside are frozen at once, with the scales of their own recipe or `recipe`.

    Unlike in Transformer Engine, their weights do not train. Their biases and norms do.
    """
    if enabled not in (True, False):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    if preserve_high_precision_init_val:
        raise NotImplementedError(
            "preserve_high_precision_init_val=True is not implemented: frozen weights do not train"
        )
    _check_recipe(recipe, "recipe")
    building = freezing.building
    outer = building.enabled, building.recipe
    building.enabled, building.recipe = enabled, recipe
    try:
        yield
    finally:
        building.enabled, building.recipe = outer


quantized_model_init = fp8_model_init
