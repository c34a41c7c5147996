"""`summary`: what runs in FP8, what does not, and why."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from transformer_fp8._convert import selection
from transformer_fp8._convert.blocks import FusedBlock
from transformer_fp8._layers.base import Fp8Module
from transformer_fp8._table import table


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
    """A table of what runs in FP8, its share of the weights, what does not, and why."""
    found = {id(module): (name, reason) for name, module, reason in selection.linear_layers(model)}
    ran = any(isinstance(module, Fp8Module) and module._scaling.log for module in model.modules())
    blocks = [module for module in model.modules() if isinstance(module, FusedBlock)]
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
            layers.append(LayerSummary(name, weights, *_status(module, reason, ran and not blocks)))
        elif weights:
            note = f"{type(module).__name__} is not a linear layer"
            layers.append(LayerSummary(selection.plain_name(path), weights, False, note))

    counted = sum(layer.weights for layer in layers if layer.note != selection.HEAD)
    share = sum(layer.weights for layer in layers if layer.fp8) / max(counted, 1)
    total = f"{share:.1%} of the weights run in FP8, embeddings and heads aside."
    result = Summary("\n".join([_render(layers), total, *_fusion(model, blocks)]))
    result.layers, result.fp8_share = layers, share
    return result


def _fusion(model: nn.Module, blocks: Sequence[FusedBlock]) -> list[str]:
    if not blocks:
        asked = any("_fp8_fuse_asked" in vars(module) for module in model.modules())
        return [
            "Not fused: there is no stock Llama, Mistral, Qwen2 or Qwen3 decoder layer."
        ] * asked
    lines = []
    for part, obstacle in (
        ("attention", FusedBlock.attention_obstacle),
        ("MLP", FusedBlock.mlp_obstacle),
    ):
        for reason, count in Counter(map(obstacle, blocks)).items():
            where = f"{part} in {count} of {len(blocks)} blocks"
            lines.append(
                f"Fused: {where}." if reason is None else f"Not fused: {where}, because {reason}."
            )
    return lines


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    own = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
    found = [parameter for parameter in own if parameter.dim() > 1]
    # FSDP1 keeps flat parameters, and leaves plain views on the module.
    if not found and selection.stock_base(module) and "weight" in vars(module):
        return [vars(module)["weight"]]
    return found


def _status(module: nn.Module, reason: str | None, others_ran: bool) -> tuple[bool, str]:
    if not isinstance(module, Fp8Module):
        return False, "in skip" if "_fp8_skipped" in vars(module) else reason or "not converted"
    scaling = module._scaling
    if scaling.recipe is None:
        return False, "no recipe of its own: FP8 only inside fp8_autocast"
    note = repr(scaling.recipe) + ("" if scaling.fp8_eval else ", training only")
    note += "" if module._frozen_dtype is None else ", frozen"
    return True, note + (", not called so far" if others_ran and not scaling.log else "")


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
