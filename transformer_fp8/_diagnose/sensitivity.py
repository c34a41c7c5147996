"""`sensitivity`: what each layer's rounding costs the loss.

An error e in one token's output moves the loss by g · e, where g is the gradient there. These moves
have random signs, and cancel. What remains is the second-order term, and near a minimum of a
log-likelihood that is proportional to the sum of their squares, the Fisher information along e.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import globs, selection
from transformer_fp8._convert.integration import integrations
from transformer_fp8._core.warnings import warn
from transformer_fp8._diagnose import emulation, experts, runs
from transformer_fp8._diagnose.ranking import LayerGroup, Sensitivity
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._precision import regions
from transformer_fp8.recipe import Float8CurrentScaling, Recipe


def sensitivity(model: nn.Module, /, *args: Any, **kwargs: Any) -> Sensitivity:
    """Ranks the layers by what rounding their forward products to FP8 costs the loss.

    It takes about as long as one forward and backward pass, and changes nothing. A few hundred
    tokens of the data that you will use are enough.

    Args:
        model: A stock or converted model that is not sharded. Each layer is judged under the recipe
            of the enclosing `fp8_autocast`, or else its own, or else that of most other layers, or
            else `convert`'s default.
        *args: The batch, as the model's `forward` takes it. For a Hugging Face model it may also be
            one dictionary of the keyword arguments.
        **kwargs: The batch's keyword arguments. Include `labels`, so that the model returns a loss.
            Without one, layers are ranked by the error that they cause in the output.
    """
    runs.check_model("model", model, "sensitivity")
    if len(args) == 1 and isinstance(args[0], Mapping) and hasattr(model, "main_input_name"):
        kwargs = {**args[0], **kwargs}
        args = ()
    layers = {
        name: module
        for name, module, reason in selection.linear_layers(model)
        if reason is None or isinstance(module, Fp8Module)
    }
    if not layers:
        raise ValueError(f"{type(model).__name__} has no layer that could run in FP8")
    scorer = _Scorer(layers)
    with torch.inference_mode(False), torch.enable_grad():
        batch = runs.Batch(args, kwargs, runs.dtype_of(model))
        result = runs.run(model, batch, runs.FP8_OFF, capture=layers, listener=scorer)
    scorer.check(result)

    all_cost, all_work = sum(scorer.costs.values()) or 1.0, sum(scorer.work.values())
    groups = [
        LayerGroup(
            tuple(globs.for_only(name, layers) for name in names),
            sum(scorer.costs.get(name, 0.0) for name in names) / all_cost,
            work / all_work,
        )
        for names in _groups(model, layers)
        if (work := sum(scorer.work[name] for name in names))
    ]
    groups.sort(key=lambda group: group.cost / group.work, reverse=True)
    return Sensitivity(groups, of_loss=result.loss is not None)


class _Scorer:
    """Keeps each call's rounding error until its gradient arrives."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        self._layers, self._recipes = layers, _recipes(layers)
        self._untracked: list[str] = []
        self.costs: dict[str, float] = {}
        self.work: Counter[str] = Counter()

    def __call__(self, name: str, call: runs.Capture, output: Tensor) -> Callable[[Tensor], None]:
        layer, recipe = self._layers[name], self._recipes[name]
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            rounded, work = _in_fp8(layer, recipe, call, output.dtype)
            error = (rounded - call.rows(output)).bfloat16()
        self.work[name] += work
        if not output.requires_grad:
            self._untracked.append(name)
        # Only the rows' mask is needed from here on.
        call.input, call.routing = call.input.new_empty(0), ()

        def score(grad: Tensor) -> None:
            moves = (call.rows(grad).float() * error).sum(1)
            self.costs[name] = self.costs.get(name, 0.0) + float(moves.double().square().sum())

        return score

    def check(self, result: runs.Run) -> None:
        if result.reentrant or (self._untracked and not self.costs):
            raise ValueError(
                "sensitivity needs each layer's gradient, which reentrant checkpointing and "
                "torch.no_grad hide. Switch that off. In a Hugging Face model, model.eval() does."
            )
        if not self.costs:
            raise ValueError("the output does not depend on any layer that could run in FP8")
        if self._untracked:
            warn(
                f"{len(set(self._untracked))} layers, from {self._untracked[0]} on, ran without "
                "gradients. Their cost is unknown, and counts as zero.",
                stacklevel=3,
            )
        if result.loss is not None and not result.loss.isfinite():
            raise ValueError(f"the loss is {float(result.loss)} even with FP8 off")
        for name, cost in self.costs.items():
            if not math.isfinite(cost):
                raise ValueError(f"{name} meets NaN or inf even with FP8 off. Try compare.")


def _recipes(layers: dict[str, nn.Module]) -> dict[str, Recipe]:
    context = regions.current()
    own = {name: m.recipe for name, m in layers.items() if isinstance(m, Fp8Module) and m.recipe}
    usual = Counter(own.values()).most_common(1)[0][0] if own else Float8CurrentScaling()
    return {name: (context and context.recipe) or own.get(name, usual) for name in layers}


def _in_fp8(
    layer: nn.Module, recipe: Recipe, call: runs.Capture, dtype: torch.dtype
) -> tuple[Tensor, int]:
    """The layer's output under the recipe, and how many multiplications that takes."""
    if experts.are_experts(layer):
        model = emulation.Emulation(experts.recipe_as_run(recipe), dtype)
        output, _ = experts.forward(model, layer, call.input, call.routing)
        return output, experts.weights_applied(layer, call.input, call.routing)
    output, (_, *weights) = emulation.Emulation(recipe, dtype).forward(layer, call.input)
    return output, len(call.input) * sum(weight.numel() for weight in weights)


def _groups(model: nn.Module, layers: dict[str, nn.Module]) -> list[list[str]]:
    """Skipping one layer of a fused group would take the others off their fused path."""
    ungrouped = {id(module): name for name, module in layers.items()}
    groups = []
    for integration in integrations:
        for members in integration.fused_groups(model):
            inner = [id(module) for member in members for module in member.modules()]
            groups.append([ungrouped.pop(key) for key in inner if key in ungrouped])
    return groups + [[name] for name in ungrouped.values()]
