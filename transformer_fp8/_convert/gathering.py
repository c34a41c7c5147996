"""Which weights `fp8_all_gather=True` reaches, and the settings that rule it out."""

from __future__ import annotations

from typing import Any

from torch import nn

from transformer_fp8._convert import selection
from transformer_fp8._core.specs import Grain
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights import gathered
from transformer_fp8.recipe import Recipe


def _check_setting(recipe: Recipe, fp8_eval: bool) -> None:
    if recipe._plan.weight.grain is not Grain.TENSOR:
        setting = repr(recipe)
    elif any(recipe.override_linear_precision[:2]):
        setting = f"override_linear_precision={recipe.override_linear_precision}"
    elif recipe.backward_override:
        setting = f"backward_override={recipe.backward_override!r}"
    elif not fp8_eval:
        setting = "fp8_eval=False"
    else:
        return
    raise ValueError(
        f"{setting} needs weights in high precision, but fp8_all_gather=True sends FP8"
    )


def reachable(layers: dict[str, Any]) -> dict[str, Any]:
    """Experts have row scales, which differ between the two passes, and so are gathered wide."""
    return {
        name: module
        for name, module in layers.items()
        if not (getattr(module, "_grouped", False) or selection.expert_stacks(module))
    }


def check(
    model: nn.Module, layers: dict[str, Any], recipes: dict[int, Recipe], fp8_eval: bool
) -> None:
    for name, module in layers.items():
        _check_setting(recipes[id(module)], fp8_eval)
        if selection.stock_base(module) is None or "weight" not in module._parameters:
            raise NotImplementedError(
                f"fp8_all_gather=True needs plain linear layers, but {name} is a {module}"
            )
    gathered.check_gatherable(model, layers)


def apply(model: nn.Module, layers: dict[str, Any]) -> None:
    wanted = {id(module) for module in layers.values()}
    # A weight that some other module also reads must stay in high precision.
    others = {
        id(p) for m in model.modules() if id(m) not in wanted for p in m.parameters(recurse=False)
    }
    ours = [module for module in model.modules() if isinstance(module, Fp8Module)]
    chosen = [m for m in ours if id(m) in wanted and id(m._parameters["weight"]) not in others]
    gathered.set_gathered(model, ours, chosen)
