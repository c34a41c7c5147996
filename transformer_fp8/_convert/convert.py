"""`convert` and `revert`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from transformer_fp8._convert import blocks, classes, gathering, selection
from transformer_fp8._convert.summary import summary
from transformer_fp8._layers import frozen
from transformer_fp8._layers.base import Fp8Module
from transformer_fp8._layers.linear import Linear
from transformer_fp8._parallel import all_gather
from transformer_fp8._scaling import update
from transformer_fp8._scaling.groups import group_name
from transformer_fp8.recipe import DelayedScaling, Float8CurrentScaling, Recipe, _check_recipe

Model = TypeVar("Model", bound=nn.Module)
Skip = str | Iterable[str] | Callable[[str, nn.Module], bool]

Layers = list[tuple[str, nn.Module, str | None]]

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
    fuse: bool = False,
    fp8_all_gather: bool = False,
) -> Model:
    """Makes `model`'s linear layers run in FP8, in place, and returns it.

    Parameters, hooks and state-dict keys stay as they are. Heads, MoE routers and LoRA adapters are
    left alone, and so is whatever `skip` names: globs, or a `(name, module)` predicate.

    The default recipe is `Float8CurrentScaling()`, or `DelayedScaling()` with an `fp8_group`.
    A `{glob: recipe}` mapping gives each layer the recipe of the first glob that covers it.
    `fp8_eval=False` runs `eval()` mode in high precision. `fuse=True` gives Llama, Mistral
    and Qwen2/3 blocks the fused norm and MLP paths; `summary` says where it could not.
    `fp8_all_gather=True`, before `fully_shard`, makes FSDP2 send the weights as FP8.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {model!r}")
    group = group_name(fp8_group)
    layers = list(selection.linear_layers(model))
    recipes = _recipes(recipe, group, layers)
    skipped = _skipped(skip, layers)
    chosen = {name: m for name, m, reason in layers if reason is None and id(m) not in skipped}
    gathering.check_reversible((name, module) for name, module, _ in layers)
    for name, module in chosen.items():
        is_frozen = isinstance(module, Fp8Module) and module._frozen_dtype is not None
        if is_frozen and frozen.uses_tiles(recipes[id(module)]) != frozen.holds_tiles(module):
            raise ValueError(f"{name} was frozen with other scales than {recipes[id(module)]} uses")
    if fp8_all_gather:
        gathering.check(chosen, recipes, fp8_eval)
    for name, module, reason in layers:
        vars(module).pop("_fp8_skipped", None)
        if id(module) in skipped:
            _restore(module)
            vars(module)["_fp8_skipped"] = True
        elif reason is None:
            own = recipes[id(module)]
            _swap(name, module)._scaling.configure(own, group if own.delayed() else None, fp8_eval)
    gathering.apply(model, chosen if fp8_all_gather else {})
    blocks.set_fused(model, fuse)
    for module in model.modules():
        for kind, switch in _FAST_PATH_SWITCHES:
            if isinstance(module, kind) and "_fp8_switch" not in vars(module):
                vars(module)["_fp8_switch"] = (switch, getattr(module, switch))
                setattr(module, switch, False)

    if not skipped and (share := summary(model).fp8_share) < _FEW_WEIGHTS:
        warnings.warn(
            f"transformer_fp8: convert reached only {share:.0%} of the weights. "
            "print(transformer_fp8.summary(model)) says why.",
            RuntimeWarning,
            stacklevel=2,
        )
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` and `freeze`, in place, and returns the model."""
    gathering.check_reversible(model.named_modules())
    blocks.set_fused(model, False)
    for module in model.modules():
        _restore(module)
        vars(module).pop("_fp8_skipped", None)
        if "_fp8_switch" in vars(module):
            setattr(module, *vars(module).pop("_fp8_switch"))
    return model


def _covered(glob: object, layers: Layers, option: str) -> set[int]:
    """A glob covers a layer if it matches the layer's name, its end, or one of its parents'.

    With a leading dot it must match from the start of the name.
    """
    if not isinstance(glob, str):
        raise TypeError(f"{option} must hold name globs, not {glob!r}")
    pattern = f"{glob}.*" if glob.startswith(".") else f"*.{glob}.*"
    matches = {id(module) for name, module, _ in layers if fnmatchcase(f".{name}.", pattern)}
    if not matches:
        message = f"transformer_fp8: {option}={glob!r} matches no linear layer."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return matches


def _skipped(skip: Skip, layers: Layers) -> set[int]:
    if callable(skip):
        return {id(module) for name, module, _ in layers if skip(name, module)}
    found = set()
    for glob in [skip] if isinstance(skip, str) else skip:
        found |= _covered(glob, layers, "skip")
    return found


def _recipes(given: Any, group: str | None, layers: Layers) -> dict[int, Recipe]:
    default: Recipe = Float8CurrentScaling() if group is None else DelayedScaling()
    if not isinstance(given, Mapping):
        _check_recipe(given, "recipe")
        given, default = {}, given or default
    chosen = {id(module): default for _, module, _ in layers}
    for glob, recipe in reversed(list(given.items())):
        _check_recipe(recipe, f"recipe[{glob!r}]")
        chosen |= dict.fromkeys(_covered(glob, layers, "recipe"), recipe or default)
    if group is not None and not any(recipe.delayed() for recipe in chosen.values() or [default]):
        raise ValueError(f"fp8_group has no effect on {given or default}, which reduces no amax")
    return chosen


def _swap(name: str, module: Any) -> Fp8Module:
    if isinstance(module, Fp8Module):
        vars(module).setdefault("_fp8_before", (None, None, module.recipe))
        return module
    ours: type = Linear
    if not isinstance(module, nn.Linear):
        from transformer_fp8._convert.conv1d import Conv1D

        ours = Conv1D
    stock: Any = type(module)
    classes.set_class(module, classes.combined(stock, ours))
    vars(module)["_fp8_before"] = (stock, ours, None)
    module._start_scaling(None, name)
    swapped: Fp8Module = module
    return swapped


def _restore(module: Any) -> None:
    if isinstance(module, Fp8Module) and module._frozen_dtype is not None:
        frozen.thaw(module)
    if "_fp8_before" not in vars(module):
        return
    if module._scaling.gathers_fp8:
        all_gather.unwrap(module.weight)
        module._scaling.gathers_fp8 = False
    stock, ours, recipe = vars(module).pop("_fp8_before")
    if stock is None:
        module._scaling.configure(recipe, None, True)
        return
    update.unregister(vars(module).pop("_scaling"))
    classes.set_class(module, classes.without(type(module), classes.combined(stock, ours), stock))
