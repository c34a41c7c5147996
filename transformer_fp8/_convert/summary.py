"""`summary`: what runs in FP8, what does not, and why."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from torch import nn

from transformer_fp8._convert import record, selection
from transformer_fp8._convert.integration import integrations
from transformer_fp8._core.specs import Grain
from transformer_fp8._core.table import table
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights import layouts
from transformer_fp8._weights.frozen import FrozenStore


class LayerSummary(NamedTuple):
    name: str
    weights: int
    fp8: bool
    note: str  # the recipe, or why the layer is not in FP8


class Summary(str):
    """The table as text. `fp8_share` leaves out embeddings and heads, which belong in BF16."""

    layers: list[LayerSummary]
    fp8_share: float

    def __repr__(self) -> str:
        return str(self)


def summary(model: nn.Module) -> Summary:
    """A table of what runs in FP8, its share of the weights, what does not, and why.

    Args:
        model: Any module, converted or not.

    Returns:
        The table as a string, which also has `fp8_share` and `layers`. Each of those layers has a
        `name`, its number of `weights`, whether it is in `fp8`, and a `note`.
    """
    found = {id(module): (name, reason) for name, module, reason in selection.linear_layers(model)}
    ran = any(isinstance(module, Fp8Module) and module._precision.log for module in model.modules())
    routers = selection.router_parts(model)
    layers = []
    seen: set[int] = set()
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            continue
        sizes = {id(matrix): matrix.numel() for matrix in _matrices(module)}
        weights = sum(size for key, size in sizes.items() if key not in seen)
        seen.update(sizes)
        if id(module) in found:
            name, reason = found[id(module)]
            reason = selection.ROUTER if id(module) in routers else reason
            layers.append(LayerSummary(name, weights, *_status(module, reason, ran)))
        elif weights:
            note = f"{type(module).__name__} is not a linear layer"
            note = selection.ROUTER if id(module) in routers else note
            layers.append(LayerSummary(selection.plain_name(path), weights, False, note))

    counted = sum(layer.weights for layer in layers if layer.note != selection.HEAD)
    share = sum(layer.weights for layer in layers if layer.fp8) / max(counted, 1)
    total = f"{share:.1%} of the weights run in FP8, embeddings and heads aside."
    notes = [line for integration in integrations for line in integration.describe(model)]
    result = Summary("\n".join([_render(layers), total, *notes]))
    result.layers, result.fp8_share = layers, share
    return result


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    own = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
    found = [parameter for parameter in own if parameter.dim() > 1]
    # FSDP1 keeps flat parameters, and leaves plain views on the module.
    if not found and (selection.stock_base(module) or selection.expert_stacks(module)):
        return [
            vars(module)[name] for name in selection.weight_names(module) if name in vars(module)
        ]
    return found


def _status(module: nn.Module, reason: str | None, others_ran: bool) -> tuple[bool, str]:
    if not isinstance(module, Fp8Module):
        reason = record.LEFT_WIDE if record.of(module).left_wide else reason
        return False, "in skip" if record.of(module).skipped else reason or "not converted"
    precision = module._precision
    if precision.recipe is None:
        return False, "no recipe of its own: FP8 only inside fp8_autocast"
    note = repr(precision.recipe) + ("" if precision.fp8_eval else ", training only")
    if module._grouped:
        grain = module._store.grain if isinstance(module._store, FrozenStore) else Grain.ROW
        note += f", experts with {layouts.name_of(grain)} scales in E4M3"
    note += f", {module._store.note}" if module._store.note else ""
    return True, note + (", not called so far" if others_ran and not precision.log else "")


def _render(layers: list[LayerSummary]) -> str:
    """Layers that differ only in an index share a line, unless they differ in status."""
    patterns = [re.sub(r"(?<=\.)\d+(?=\.)", "*", layer.name) for layer in layers]
    kinds = Counter(
        pattern for pattern, _ in {(p, x.note) for p, x in zip(patterns, layers, strict=True)}
    )
    lines: dict[str, list[LayerSummary]] = {}
    for pattern, layer in zip(patterns, layers, strict=True):
        lines.setdefault(pattern if kinds[pattern] == 1 else layer.name, []).append(layer)
    rows = [
        (
            (label if len(group) > 1 else group[0].name) or "(the model itself)",
            len(group),
            f"{sum(layer.weights for layer in group):,}",
            "yes" if group[0].fp8 else "no",
            group[0].note,
        )
        for label, group in lines.items()
    ]
    return table(("layer", "count", "weights", "FP8", "recipe or reason"), rows)
