"""Which linear layers are too small to gain: their casts cost more than their products save."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from transformer_fp8._convert.selection import expert_stacks, linear_layers
from transformer_fp8._estimate.cards import Card
from transformer_fp8._estimate.costs import total
from transformer_fp8._estimate.step import Estimator
from transformer_fp8._estimate.subjects import lone_linear
from transformer_fp8.recipe import Recipe


class Shape(NamedTuple):
    tokens: int
    inputs: int
    outputs: int
    trains: bool


class LayerShapes:
    """Learns from a stock model's step what each layer that `convert` would take multiplies."""

    def __init__(self) -> None:
        # A dict for each shape, as a set that keeps its order.
        self._names: dict[Shape, dict[str, None]] = defaultdict(dict)

    def watch(self, model: nn.Module) -> None:
        for name, layer, reason in linear_layers(model):
            if reason is None and expert_stacks(layer) is None:
                pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
                layer.register_forward_hook(partial(self._note, pattern))

    def _note(self, name: str, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        tokens, trains = output.shape[:-1].numel(), layer.weight.requires_grad
        outputs = output.shape[-1]
        self._names[Shape(tokens, layer.weight.numel() // outputs, outputs, trains)][name] = None

    def speeds(self, recipes: Mapping[str, Recipe], card: Card) -> list[dict[str, Any]]:
        """Of each shape on its own, over stock BF16."""
        rows = []
        for shape, names in self._names.items():
            estimator = Estimator(lone_linear(*shape), card)
            stock = total(estimator.step(None).costs.values()).seconds
            speeds = {
                name: stock / total(estimator.step(recipe).costs.values()).seconds
                for name, recipe in recipes.items()
            }
            verdict = {"estimated_speed": speeds, "too_small": max(speeds.values()) <= 1}
            rows.append({"names": list(names), **shape._asdict(), **verdict})
        return rows
