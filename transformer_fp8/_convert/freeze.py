"""`freeze` and `fp8_model_init`."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from transformer_fp8._convert import globs, record, selection
from transformer_fp8._convert.convert import Model, convert
from transformer_fp8._convert.globs import Skip
from transformer_fp8._convert.integration import integrations
from transformer_fp8._convert.swap import restore
from transformer_fp8._core.warnings import warn
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights import freezing
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import Recipe, _check_recipe


def freeze(model: Model, recipe: Recipe | None = None, *, skip: Skip = ()) -> Model:
    """Keeps the FP8 layers' weights only in FP8, in place, and returns the model.

    Gradients still reach inputs and biases. `revert` widens the weights again.

    Args:
        model: A model with no FP8 layer is converted first. Layers that transformers has loaded in
            FP8 keep their bytes.
        recipe: Decides the scales. By default each layer follows its own recipe.
        skip: The layers to keep in high precision, as for `convert`. One that is frozen already is
            widened from its rounded values, and still does not train.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes an nn.Module, not {model!r}")
    _check_recipe(recipe, "recipe")
    candidates = list(selection.linear_layers(model))
    skipped = globs.skipped(skip, candidates)
    is_converted = any(isinstance(module, Fp8Module) for module in model.modules())
    if not is_converted or any(integration.has_published(model) for integration in integrations):
        convert(model, recipe, skip=lambda _, module: id(module) in skipped)
    wide: dict[str, Any] = {name: m for name, m in model.named_modules() if id(m) in skipped}
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Fp8Module) and name not in wide
    }
    for name, layer in layers.items():
        _check(name, layer, recipe or layer.recipe)
    for name, module in wide.items():
        store_of(module).check_release(module, name)

    for module in wide.values():
        frozen = (
            [n for names in module._weight_names() for n in names]
            if store_of(module).rounded
            else []
        )
        restore(module)
        record.update(module, skipped=True)
        for part in frozen:
            getattr(module, part).requires_grad_(False)
    globs.warn_of_own_recipes(candidates, skipped)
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

    Args:
        enabled: With False, layers built inside are ordinary ones, even within an outer context.
        recipe: Decides the scales of the layers that are built with no recipe of their own.
        preserve_high_precision_init_val: Must be False, since frozen weights do not train.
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
