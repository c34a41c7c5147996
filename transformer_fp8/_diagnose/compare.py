"""`compare`."""

from __future__ import annotations

import dataclasses
import glob
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from transformer_fp8._convert import record, selection
from transformer_fp8._core.groups import find_group
from transformer_fp8._delayed.state import DEFAULT_RECIPE
from transformer_fp8._diagnose import emulation, fused, preflight, runs
from transformer_fp8._diagnose.layer import Judgement, judge
from transformer_fp8._diagnose.report import Finding, Report
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._precision import regions
from transformer_fp8._weights.store import store_of

_FP8_CAUSES = ("stale scale", "outlier channel", "outliers", "gradient underflow")


def compare(reference: nn.Module, candidate: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Runs both models on a batch, and says whether they differ by FP8's rounding or by a fault.

    Gradients are those of the loss, if the model returns one, and otherwise of a fixed random
    projection of its output. Neither model is changed.

    Args:
        reference: The model to trust. It runs with FP8 off, so it may be the candidate itself.
        candidate: The FP8 model. It runs as it would here, inside `fp8_autocast` or not.
        *args: The batch, as the models' `forward` takes it.
        **kwargs: The batch's keyword arguments, such as `input_ids` and `labels`.
    """
    return compare_with_progress(reference, candidate, args, kwargs, iter)


def compare_with_progress(
    reference: nn.Module,
    candidate: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    progress: Callable[[list[str]], Iterable[str]],
) -> Report:
    for role, model in (("reference", reference), ("candidate", candidate)):
        runs.check_model(role, model, "compare")
    with torch.inference_mode(False), torch.enable_grad():
        batch = runs.Batch(args, kwargs, runs.dtype_of(reference))
        return _compare(reference, candidate, batch, progress)


def _compare(
    reference: nn.Module,
    candidate: nn.Module,
    batch: runs.Batch,
    progress: Callable[[list[str]], Iterable[str]],
) -> Report:
    theirs, ours = runs.named_modules(reference), runs.named_modules(candidate)
    context = regions.current()
    setting = (context or regions.Setting(True, False, None, None))._replace(calibrating=False)
    layers = {
        name: module
        for name, module in ours.items()
        if isinstance(module, Fp8Module) and setting.enabled and (context or module.recipe)
    }
    # Layers that train in FP8 are judged in FP8, even if they evaluate without.
    as_used = setting if context else None
    paired = [name for name, module in layers.items() if _alike(theirs.get(name), module)]

    findings = list(preflight.parameters(reference, candidate))
    explained = {finding.layer for finding in findings if finding.cause == "parameters"}
    exact = runs.run(reference, batch, runs.FP8_OFF, trace=True, capture=paired)
    try:
        rounded = runs.run(candidate, batch, as_used)
    except RuntimeError:
        if not findings:
            raise
        rounded = runs.Run()  # a weight of the wrong shape, which the findings name
    findings += preflight.settings(reference, candidate, exact.random or rounded.random)
    findings += _non_finite(reference, candidate, batch, as_used, exact, rounded)
    any_frozen = any(store_of(m).rounded for m in (*ours.values(), *theirs.values()))
    if exact.output is None:
        findings.append(Finding("model", None, "the output holds no floating-point tensor."))
    if not findings and reference is not candidate:
        plain = runs.run(candidate, batch, runs.FP8_OFF, trace=True, capture=paired)
        findings += preflight.structure(exact, plain, any_frozen)
        del plain

    judged: dict[str, Judgement] = {}
    ungraded = sum(capture.grad is None for capture in exact.captures.values())
    for name in progress(list(exact.captures)):
        capture = exact.captures.pop(name)
        judged[name] = judge(name, theirs[name], layers[name], capture, setting, name in explained)
        findings += judged[name].findings

    fused_modules, fused_findings = 0, list[Finding]()
    if layers and not findings:
        fused_modules, fused_findings = fused.judge(candidate, batch, setting)

    comparable = exact.output is not None and rounded.output is not None
    return Report(
        [judgement.report for judgement in judged.values()],
        findings + fused_findings,
        _notes(layers, judged, ungraded, context),
        _remedy(candidate, layers, judged, setting, unfuse=bool(fused_findings)),
        runs.relative(rounded.output, exact.output)  # type: ignore[arg-type]
        if comparable and rounded.output.shape == exact.output.shape  # type: ignore[union-attr]
        else None,
        None if exact.loss is None else float(exact.loss),
        None if rounded.loss is None else float(rounded.loss),
        fused_modules=fused_modules,
    )


def _alike(reference: nn.Module | None, layer: Fp8Module) -> bool:
    def shapes(module: nn.Module) -> list[Any]:
        groups = emulation.weight_names(module)
        return [getattr(module, name).shape for names in groups for name in names]

    return (
        reference is not None
        and emulation.holds_product(reference)
        and shapes(reference) == shapes(layer)
    )


def _non_finite(
    reference: nn.Module,
    candidate: nn.Module,
    batch: runs.Batch,
    setting: regions.Setting | None,
    exact: runs.Run,
    rounded: runs.Run,
) -> list[Finding]:
    if (exact.broken or rounded.broken) and runs.is_broken(runs.floating(batch.arguments)):
        return [Finding("non-finite", None, "the batch itself holds NaN or inf.")]
    if exact.broken:
        return [preflight.non_finite(reference, exact, "the reference, with no FP8,")]
    if rounded.broken:
        traced = runs.run(candidate, batch, setting, trace=True)
        return [preflight.non_finite(candidate, traced, "the candidate")]
    return list(preflight.gradients(exact, "reference"))


def _notes(
    layers: dict[str, Fp8Module],
    judged: dict[str, Judgement],
    ungraded: int,
    context: regions.Setting | None,
) -> list[str]:
    notes = []
    if not layers:
        notes.append("The candidate runs nothing in FP8. Convert it, or compare in fp8_autocast.")
    if unseen := [name for name in layers if name not in judged]:
        notes.append(f"{_some(unseen)} did not run in the reference, so could not be judged.")
    if ungraded:
        notes.append(f"No gradient reached {ungraded} layers, so they were given a random one.")
    if mild := [name for name, judgement in judged.items() if judgement.mild]:
        notes.append(f"Outliers cost {_some(mild)} some precision. Row scales would lessen that.")
    if context is None and any(not (m.training or m._precision.fp8_eval) for m in layers.values()):
        notes.append("With fp8_eval=False the output is exact. Layers were judged as they train.")
    if context and context.recipe and any(judgement.findings for judgement in judged.values()):
        notes.append("The recipe of fp8_autocast overrides a layer's own, and so any remedy.")
    return notes


def _some(names: list[str]) -> str:
    first = names[0] or "the model"
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more layers"


def _remedy(
    candidate: nn.Module,
    layers: dict[str, Fp8Module],
    judged: dict[str, Judgement],
    setting: regions.Setting,
    unfuse: bool,
) -> dict[str, Any]:
    """Repeats the present settings too, since `convert` replaces them all."""
    cures = {
        name: judgement.cure
        for name, judgement in judged.items()
        if any(finding.cause in _FP8_CAUSES for finding in judgement.findings)
    }
    if not (cures or unfuse):
        return {}
    skipped = [
        name
        for name, module, reason in selection.linear_layers(candidate)
        if reason is None and name not in layers
    ]
    recipes = {name: setting.recipe or m.recipe or DEFAULT_RECIPE for name, m in layers.items()}
    for name, cure in cures.items():
        if cure is not None and not layers[name]._store.rounded:
            recipes[name] = cure
        elif record.of(layers[name]).stock is not None:
            skipped.append(name)
        else:
            # Skipping would leave one of our own layers with the recipe that it was built with.
            recipes[name] = dataclasses.replace(
                recipes[name], override_linear_precision=(True,) * 3
            )

    usual = Counter(recipes.values()).most_common(1)[0][0]
    special = {f".{glob.escape(n)}": recipe for n, recipe in recipes.items() if recipe != usual}
    remedy: dict[str, Any] = {"recipe": special | {"*": usual} if special else usual}
    if skipped:
        remedy["skip"] = [f".{glob.escape(name)}" for name in skipped]
    precisions = [layer._precision for layer in layers.values()]
    if any(r.delayed() for r in recipes.values()) and (group := precisions[0].group) is not None:
        remedy["fp8_group"] = find_group(group)
    if not all(precision.fp8_eval for precision in precisions):
        remedy["fp8_eval"] = False
    if unfuse or record.fusion_was_declined(candidate):
        remedy["fuse"] = False
    return remedy
