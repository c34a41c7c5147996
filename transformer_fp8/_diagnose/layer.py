"""One layer on the reference's input and gradient: its error, and the cause of any excess."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import selection
from transformer_fp8._core import specs
from transformer_fp8._core.specs import ROLES, Role
from transformer_fp8._diagnose import emulation, experts, ranges, runs
from transformer_fp8._diagnose.emulation import Emulation
from transformer_fp8._diagnose.monitor import take_tallies
from transformer_fp8._diagnose.report import Finding, LayerReport
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._precision import regions
from transformer_fp8.recipe import DelayedScaling, Recipe

RESULTS = ("output", "input gradient", "weight gradient")
EXCESS = 1.5  # times the expected error


@dataclass
class Judgement:
    report: LayerReport
    findings: list[Finding] = field(default_factory=list)
    mild: bool = False  # outliers cost it some precision
    cure: Recipe | None = None


def _step(layer: Any, capture: runs.Capture, grad: Tensor | None) -> list[Any]:
    """The output, the input's and the weights' gradients, and the gradient that was used."""
    device = next(layer.parameters()).device
    input = capture.input.to(device, runs.dtype_of(layer), copy=True)
    routing = [x.to(device) if isinstance(x, Tensor) else x for x in capture.routing]
    weights = [getattr(layer, name) for names in emulation.weight_names(layer) for name in names]
    weights = weights if all(weight.requires_grad for weight in weights) else []
    output = runs.floating(layer.forward(input.requires_grad_(), *routing))[0]
    grad = runs.noise_like(output) if grad is None else grad.to(output)
    input_grad, *found = torch.autograd.grad(output, [input, *weights], grad)
    flat = [(part.mT if selection.is_flipped(layer) else part).flatten() for part in found]
    return [output.detach(), input_grad, torch.cat(flat) if flat else None, grad]


def rounding_floor(*outputs: Tensor) -> float:
    """The error that is allowed beyond FP8's own."""
    return 1e-3 + 2 * max(torch.finfo(output.dtype).eps for output in outputs)


def _errors(results: Any, exact: list[Any], wanted: list[bool]) -> list[Any]:
    pairs = zip(results, exact, wanted, strict=False)
    return [runs.relative(ours, theirs) if use else None for ours, theirs, use in pairs]


def judge(
    name: str,
    reference: nn.Module,
    layer: Fp8Module,
    capture: runs.Capture,
    setting: regions.Setting,
    explained: bool,
) -> Judgement:
    """`explained` says that this layer's parameters are already known to differ."""
    recipe = setting.recipe or layer.recipe or DelayedScaling()
    as_run = experts.recipe_as_run(recipe) if layer._grouped else recipe
    with runs.unchanged(reference), regions.restored(runs.FP8_OFF):
        *exact, grad = _step(reference, capture, capture.grad)
    with runs.unchanged(layer), regions.restored(setting):
        layer._start_tallies(next(layer.parameters()).device)
        ours = _step(layer, capture, grad)[:3]
        casts = take_tallies(layer)
    wanted = [a is not None and b is not None for a, b in zip(ours, exact, strict=True)]
    if layer._store.rounded:
        casts.pop(Role.WEIGHT, None)

    def emulate(scales: dict[int, float]) -> tuple[Emulation, list[Any]]:
        model = Emulation(as_run, ours[0].dtype, scales)
        with torch.autocast(grad.device.type, enabled=False):
            if layer._grouped:
                results = experts.run(model, reference, capture.input, capture.routing, grad)
            else:
                results = model.run(reference, capture.input, grad)
        return model, _errors(results, exact, wanted)

    fresh, expected = emulate({})
    measured = _errors(ours, exact, wanted)
    figures = [value for pair in zip(measured, expected, strict=True) for value in pair]
    for share in ("clipped", "underflowed"):
        figures.append(max((cast[share] for cast in casts.values()), default=0.0))
    figures.append(ranges.outlier_ratio(fresh.operands[Role.INPUT]))
    result = Judgement(LayerReport(name, repr(recipe), *figures))
    if explained or runs.is_broken([capture.input, grad, exact[0]]):
        return result

    floor = rounding_floor(ours[0], exact[0])
    if ours[0].is_cuda:
        floor += specs.TENSOR_CORE_EPSILON * math.sqrt(max(*capture.input.shape, grad.shape[1]))

    def excess(due: list[Any]) -> str | None:
        for label, error, limit in zip(RESULTS, measured, due, strict=True):
            if error is not None and not error <= EXCESS * limit + floor:
                return f"its {label} errs by {error:.1%} where {limit:.1%} is expected"
        return None

    if symptom := excess(expected):
        used = {position: cast["scale"] for position, cast in casts.items()}
        # A usable stored scale rounds differently from a fresh one, and by chance perhaps worse.
        if as_run.delayed() and not excess(emulate(used)[1]):
            # Whether the gradient's scale is stale cannot be told from an invented gradient.
            real = capture.from_loss
            suspects = {p: c for p, c in casts.items() if real or p % ROLES != Role.GRAD_OUTPUT}
            if (real or symptom.startswith("its output")) and (stale := _stale(recipe, suspects)):
                text = f"{symptom}, because {stale}. Switch the guard on."
                result.findings.append(Finding("stale scale", name, text))
                result.cure = dataclasses.replace(recipe, guard=True)  # type: ignore[call-arg]
        else:
            text = (
                f"{symptom}, and no scale explains it. Look for code that changes the layer, and "
                "run `transformer-fp8 check`."
            )
            result.findings.append(Finding("unexplained error", name, text))
    if not result.findings:
        trouble, result.mild = ranges.trouble(fresh)
        if trouble is not None:
            result.cure = None if layer._grouped else ranges.cure(fresh)
            advice = f"{result.cure} avoids this." if result.cure else "Keep the layer out of FP8."
            result.findings.append(Finding(trouble[0], name, f"{trouble[1]} {advice}"))
    return result


def _stale(recipe: Any, casts: dict[int, dict[str, float]]) -> str | None:
    """By the guard's rule, starting with the operand that lost the most."""
    for position in sorted(casts, key=lambda p: -casts[p]["clipped"] - casts[p]["underflowed"]):
        cast = casts[position]
        operand = position % ROLES
        limits = recipe.fp8_format.value
        limit = limits.max_bwd if operand == Role.GRAD_OUTPUT else limits.max_fwd
        landed, what = cast["amax"] * cast["scale"], ranges.OPERANDS[operand]
        if cast["clipped"]:
            return f"the stored scale clips {cast['clipped']:.1%} of the {what}"
        if 0 < landed * 2**recipe.margin < limit / (16 if limit == limits.max_fwd else 256):
            return (
                f"the stored scale is {limit / landed:.3g} times too small for the {what}, of "
                f"which {cast['underflowed']:.0%} underflows"
            )
    return None
