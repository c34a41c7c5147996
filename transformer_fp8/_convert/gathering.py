"""Which weights `fp8_all_gather=True` reaches, and the settings that rule it out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from transformer_fp8 import _plan
from transformer_fp8._convert import selection
from transformer_fp8._layers.base import Fp8Module
from transformer_fp8._parallel import all_gather
from transformer_fp8.recipe import Recipe


def check_reversible(modules: Iterable[tuple[str, Any]]) -> None:
    for name, module in modules:
        if (
            isinstance(module, Fp8Module)
            and module._scaling.gathers_fp8
            and not isinstance(module.weight, all_gather.ShardedWeight)
        ):
            raise RuntimeError(
                f"{name} was sharded with fp8_all_gather=True, which cannot be undone"
            )


def _check_setting(recipe: Recipe, fp8_eval: bool) -> None:
    if _plan.grain(recipe._fields, _plan.WEIGHT) != _plan.TENSOR:
        setting = repr(recipe)
    elif any(recipe.override_linear_precision[:2]):
        setting = f"override_linear_precision={recipe.override_linear_precision}"
    elif not fp8_eval:
        setting = "fp8_eval=False"
    else:
        return
    raise ValueError(
        f"{setting} needs weights in high precision, but fp8_all_gather=True sends FP8"
    )


def check(layers: dict[str, Any], recipes: dict[int, Recipe], fp8_eval: bool) -> None:
    for name, module in layers.items():
        _check_setting(recipes[id(module)], fp8_eval)
        if selection.stock_base(module) is None or "weight" not in module._parameters:
            raise NotImplementedError(
                f"fp8_all_gather=True needs plain linear layers, but {name} is a {module}"
            )
        if not module.weight.is_floating_point():
            raise ValueError(f"{name} is frozen, and is gathered as bytes without fp8_all_gather")
        if hasattr(module.weight, "placements"):
            raise ValueError(
                f"{name} is already sharded: convert with fp8_all_gather=True before sharding"
            )


def apply(model: nn.Module, layers: dict[str, Any]) -> None:
    wanted = {id(module) for module in layers.values()}
    # A weight that some other module also reads must stay in high precision.
    others = {
        id(p) for m in model.modules() if id(m) not in wanted for p in m.parameters(recurse=False)
    }
    for module in model.modules():
        if isinstance(module, Fp8Module) and isinstance(
            weight := module._parameters.get("weight"), nn.Parameter
        ):
            gathers = id(weight) not in others
            (all_gather.wrap if gathers else all_gather.unwrap)(weight)
            module._scaling.gathers_fp8 = gathers
