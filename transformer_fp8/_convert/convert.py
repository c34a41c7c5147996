"""`convert` and `revert`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from transformer_fp8._convert import adoption, gathering, globs, record, selection
from transformer_fp8._convert.globs import Layers, Skip
from transformer_fp8._convert.integration import integrations
from transformer_fp8._convert.summary import summary
from transformer_fp8._convert.swap import restore, swap
from transformer_fp8._core.checks import check_choice
from transformer_fp8._core.groups import group_name
from transformer_fp8._core.specs import Grain
from transformer_fp8._core.warnings import warn
from transformer_fp8._weights import encoding
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import DelayedScaling, Float8CurrentScaling, Recipe, _check_recipe

Model = TypeVar("Model", bound=nn.Module)

_FEW_WEIGHTS = 0.5
# In eval mode these would bypass their Linear children with a fused kernel of PyTorch's.
_FAST_PATH_SWITCHES = (
    (nn.TransformerEncoderLayer, "activation_relu_or_gelu"),
    (nn.TransformerEncoder, "use_nested_tensor"),
)


def convert(
    model: Model,
    recipe: Recipe | Mapping[str, Recipe] | None = None,
    *,
    skip: Skip = (),
    fp8_group: Any = None,
    fp8_eval: bool = True,
    fuse: bool = True,
    fp8_all_gather: bool = False,
    fused_loss: bool = False,
) -> Model:
    """Makes `model`'s linear layers and experts run in FP8, in place, and returns it.

    Parameters, hooks and state-dict keys stay as they are. Heads, MoE routers, LoRA adapters and
    layers that the model keeps in FP32 are left alone. A second call replaces all the settings of
    the first.

    Layers that transformers has loaded in FP8 become frozen ones around the same bytes, and the
    layers that were published in high precision beside them are left alone.

    Args:
        model: Any module, with or without PEFT's adapters.
        recipe: How tensors are scaled. The default is `Float8CurrentScaling()`, or
            `DelayedScaling()` with an `fp8_group`. A `{glob: recipe}` mapping gives each layer the
            recipe of the first glob that covers it.
        skip: The layers to keep in high precision, as name globs or a `(name, module)` predicate.
            A glob covers a layer if it matches the layer's name, the end of that name, or a
            parent's, so `"experts"` covers all experts. With a leading dot it must match from the
            start. `sensitivity` chooses names for you. One of this library's own layers keeps the
            recipe that it was built with, and a warning says so.
        fp8_group: The process group over which delayed scaling reduces each tensor's largest
            magnitude.
        fp8_eval: With False, `eval()` mode runs in high precision.
        fuse: Whether norms, MLPs and the attention of known blocks take fused paths. `summary` says
            where they cannot. With False, only the linear layers change.
        fp8_all_gather: Makes FSDP2 send the weights as FP8, all but those of experts. It must be
            set before the first forward pass.
        fused_loss: Makes a Hugging Face causal model that is training, and is given labels, take
            its loss with `linear_cross_entropy`. Its logits are then computed only if they are
            read.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {model!r}")
    check_choice("fused_loss", fused_loss, (False, True))
    for integration in integrations if fused_loss else ():
        integration.check_fused_loss(model)
    group = group_name(fp8_group)
    layers = list(selection.linear_layers(model))
    asked = _asked_recipes(recipe, layers)
    skipped = globs.skipped(skip, layers)
    default = _default_recipe(recipe, group, asked)
    if _adopt(model, asked, skipped, fp8_all_gather):
        layers = list(selection.linear_layers(model))
    layers = [
        (name, m, record.LEFT_WIDE if record.of(m).left_wide else why) for name, m, why in layers
    ]
    recipes = {id(m): asked.get(id(m)) or _fitting_recipe(m, default) for _, m, _ in layers}
    chosen = {name: m for name, m, reason in layers if reason is None and id(m) not in skipped}
    for name, module, _ in layers:
        store_of(module).check_release(module, name)
    for name, module in chosen.items():
        store_of(module).check_recipe(module, name, recipes[id(module)])
    if fp8_all_gather:
        gathering.check(model, gathering.reachable(chosen), recipes, fp8_eval)
    for name, module, reason in layers:
        record.update(module, skipped=id(module) in skipped)
        if id(module) in skipped:
            restore(module)
        elif reason is None:
            own = recipes[id(module)]
            swap(name, module)._precision.configure(own, group if own.delayed() else None, fp8_eval)
    globs.warn_of_own_recipes(layers, skipped)
    gathering.apply(model, gathering.reachable(chosen) if fp8_all_gather else {})
    for module in model.modules():
        for kind, switch in _FAST_PATH_SWITCHES:
            if isinstance(module, kind) and record.of(module).switch is None:
                record.update(module, switch=(switch, getattr(module, switch)))
                setattr(module, switch, False)
    record.update(model, fuse_asked=fuse, root=record.Root(model))
    for integration in integrations:
        integration.converted(model, fuse, fp8_eval)
        integration.set_fused_loss(model, fused_loss)

    by_choice = skipped or any(reason is record.LEFT_WIDE for _, _, reason in layers)
    if not by_choice and (share := summary(model).fp8_share) < _FEW_WEIGHTS:
        warn(
            f"convert reached only {share:.0%} of the weights. "
            "print(transformer_fp8.summary(model)) says why."
        )
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` and `freeze`, in place, and returns the model.

    Args:
        model: A converted or frozen model. Frozen weights are widened from their rounded values,
            and can be trained again.
    """
    for name, module in model.named_modules():
        store_of(module).check_release(module, name)
    for integration in integrations:
        integration.reverting(model)
    for module in model.modules():
        restore(module)
        if (switch := record.of(module).switch) is not None:
            setattr(module, *switch)
        record.clear(module)
    return model


def _asked_recipes(given: Any, layers: Layers) -> dict[int, Recipe | None]:
    if not isinstance(given, Mapping):
        _check_recipe(given, "recipe")
        return {id(module): given for _, module, _ in layers}
    asked: dict[int, Recipe | None] = {id(module): None for _, module, _ in layers}
    for glob, recipe in reversed(list(given.items())):
        _check_recipe(recipe, f"recipe[{glob!r}]")
        asked |= dict.fromkeys(globs.covered(glob, layers, "recipe"), recipe)
    return asked


def _default_recipe(given: Any, group: str | None, asked: dict[int, Recipe | None]) -> Recipe:
    if group is None:
        return Float8CurrentScaling()
    recipes = list(asked.values()) or [None if isinstance(given, Mapping) else given]
    if not any(recipe is None or recipe.delayed() for recipe in recipes):
        raise ValueError(f"fp8_group has no effect on {given}, which reduces no amax")
    return DelayedScaling()


def _fitting_recipe(module: Any, default: Recipe) -> Recipe:
    """A layer frozen with finer scales keeps its own, unless `fp8_group` asks otherwise."""
    if default.delayed() or not store_of(module).rounded:
        return default
    return default if encoding.stored_spec(module.recipe).grain is Grain.TENSOR else module.recipe


def _adopt(
    model: nn.Module, asked: dict[int, Recipe | None], skipped: set[int], fp8_all_gather: bool
) -> bool:
    """Freezes the layers that another library holds in FP8. Nothing changes unless all can be."""
    published = [each for integration in integrations for each in integration.published(model)]
    if not published:
        return False
    if fp8_all_gather:
        raise ValueError(f"'{published[0].key}' is in FP8, and fp8_all_gather=True is for training")
    for each in published:
        if id(each.layer) not in skipped:
            adoption.check_recipe(each.layer, each.key, each.scale, asked[id(each.layer)])
    for integration in integrations:
        integration.adopting(model)
    if widened := adoption.adopt(model, published, asked, skipped):
        adoption.warn_of_widening(widened)
    adoption.leave_others_wide(model)
    for integration in integrations:
        integration.frozen(model)
    return True
