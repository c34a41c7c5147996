"""`convert` and `revert`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from transformer_fp8._convert import classes, gathering, record, selection
from transformer_fp8._convert.integration import integrations
from transformer_fp8._convert.summary import summary
from transformer_fp8._core.groups import group_name
from transformer_fp8._core.warnings import warn
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights.store import store_of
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
    fuse: bool = True,
    fp8_all_gather: bool = False,
) -> Model:
    """Makes `model`'s linear layers run in FP8, in place, and returns it.

    Parameters, hooks and state-dict keys stay as they are. Heads, MoE routers, LoRA adapters and
    layers that the model keeps in FP32 are left alone, and so is whatever `skip` names: globs, or a
    `(name, module)` predicate.

    The default recipe is `Float8CurrentScaling()`, or `DelayedScaling()` with an `fp8_group`.
    A `{glob: recipe}` mapping gives each layer the recipe of the first glob that covers it.
    `fp8_eval=False` runs `eval()` mode in high precision. Norms, MLPs and the attention of known
    blocks take fused paths, and `summary` says where they cannot; `fuse=False` changes only the
    linear layers.
    `fp8_all_gather=True`, before the first forward pass, makes FSDP2 send the weights as FP8.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {model!r}")
    group = group_name(fp8_group)
    layers = list(selection.linear_layers(model))
    recipes = _recipes(recipe, group, layers)
    skipped = _skipped(skip, layers)
    chosen = {name: m for name, m, reason in layers if reason is None and id(m) not in skipped}
    for name, module, _ in layers:
        store_of(module).check_release(module, name)
    for name, module in chosen.items():
        store_of(module).check_recipe(module, name, recipes[id(module)])
    if fp8_all_gather:
        gathering.check(model, chosen, recipes, fp8_eval)
    for name, module, reason in layers:
        record.update(module, skipped=id(module) in skipped)
        if id(module) in skipped:
            _restore(module)
        elif reason is None:
            own = recipes[id(module)]
            _swap(name, module)._precision.configure(
                own, group if own.delayed() else None, fp8_eval
            )
    gathering.apply(model, chosen if fp8_all_gather else {})
    for module in model.modules():
        for kind, switch in _FAST_PATH_SWITCHES:
            if isinstance(module, kind) and record.of(module).switch is None:
                record.update(module, switch=(switch, getattr(module, switch)))
                setattr(module, switch, False)
    record.update(model, fuse_asked=fuse, root=record.Root(model))
    for integration in integrations:
        integration.converted(model, fuse, fp8_eval)

    if not skipped and (share := summary(model).fp8_share) < _FEW_WEIGHTS:
        warn(
            f"convert reached only {share:.0%} of the weights. "
            "print(transformer_fp8.summary(model)) says why."
        )
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` and `freeze`, in place, and returns the model."""
    for name, module in model.named_modules():
        store_of(module).check_release(module, name)
    for integration in integrations:
        integration.reverting(model)
    for module in model.modules():
        _restore(module)
        if (switch := record.of(module).switch) is not None:
            setattr(module, *switch)
        record.clear(module)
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
        warn(f"{option}={glob!r} matches no linear layer.", stacklevel=4)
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
    if not isinstance(module, Fp8Module):
        stock: Any = type(module)
        ours: Any = selection.fp8_class(module)
        classes.set_class(module, classes.combined(stock, ours))
        record.update(module, converted=True, stock=stock, ours=ours)
        module._start(None, name)
    elif not record.of(module).converted:
        record.update(module, converted=True, earlier_recipe=module.recipe)
    swapped: Fp8Module = module
    return swapped


def _restore(module: Any) -> None:
    store_of(module).release(module)
    done = record.of(module)
    if not done.converted:
        return
    record.update(module, converted=False, stock=None, ours=None, earlier_recipe=None)
    if done.stock is None:
        module._precision.configure(done.earlier_recipe, None, fp8_eval=True)
        return
    module._stop()
    swapped = classes.combined(done.stock, done.ours)
    classes.set_class(module, classes.without(type(module), swapped, done.stock))
