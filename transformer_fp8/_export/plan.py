"""Which layers go out in FP8, and in which form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transformer_fp8._convert import selection
from transformer_fp8._core.specs import BLOCK_SIDE, CastSpec, Grain
from transformer_fp8._export import casting, experts, forms, servers
from transformer_fp8._export.forms import COMPRESSED_TENSORS, FP8, Form
from transformer_fp8._export.layout import Layout
from transformer_fp8._export.survey import Survey
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights import encoding
from transformer_fp8._weights.frozen import FrozenStore
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import Recipe

IN_SKIP = "in skip"
NOT_PLAIN = "readers take only nn.Linear weights in FP8"
# Servers read blocks and not our per-tensor form, which is worth this share of wide weights.
_MOST_LEFT_WIDE = 0.25


class Plan(NamedTuple):
    form: Form
    spec: CastSpec  # for the weights that are cast now
    fp8: list[str]
    left_out: dict[str, str]
    stacks: list[list[str]]  # those in FP8
    skipped: list[str]  # left out, though readers could have had them in FP8
    misfits: list[str]  # left out for their sizes, though a recipe or `freeze` asked for FP8
    experts: dict[str, experts.Pieces]  # those of `fp8` that are stacks
    thawed: list[str]  # experts that are frozen, and yet go out wide


class _Candidate(NamedTuple):
    shapes: list[torch.Size]  # of its matrices on disk
    # If it is frozen: its scales, their grain, and the dtype in which they were published.
    scale_inv: Tensor | None = None
    grain: Grain | None = None
    scale_dtype: torch.dtype | None = None

    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes)


def plan(
    model: nn.Module,
    found: Survey,
    layout: Layout,
    recipe: Recipe | None,
    format: str,
    skipped: Container[int],
) -> Plan:
    """`skipped` has the ids of the modules that the user wants in high precision."""
    kept_wide = layout.kept_wide(forms.scale_name(format))
    stacks = _expert_pieces(found, layout, format)
    names, left_out = _select(model, found, kept_wide, stacks, skipped)
    stacked = servers.stacks({name: layout.disk_names(name)[0] for name in (*names, *left_out)})
    groups = (
        stacked + servers.expert_groups([*names, *left_out]) if layout.is_pretrained else stacked
    )
    left_out = _with_their_groups(left_out, groups)
    candidates = {
        name: _candidate(found, name, stacks.get(name)) for name in names if name not in left_out
    }

    def misfits(form: Form) -> dict[str, str]:
        reasons = {
            name: experts.misfit(stacks[name], form)
            if name in stacks
            else form.misfit(*layer.shapes)
            for name, layer in candidates.items()
        }
        return _with_their_groups({name: why for name, why in reasons.items() if why}, groups)

    if recipe is not None:
        form = _asked_form(recipe, format)
    elif format == FP8:
        form = _fp8_form(candidates, list(misfits(Form(FP8, Grain.TILE))))
    else:
        form = _compressed_form(candidates, stacked, found)
    unfit = misfits(form)
    fp8 = [name for name in candidates if name not in unfit]
    if (format, form.grain) == (FP8, Grain.TILE) and fp8:
        dtypes = {candidates[name].scale_dtype for name in fp8}
        form = form._replace(exponents=dtypes <= set(casting.EXPONENT_DTYPES))
    elif form.grain is Grain.TILE:
        widths = (shape[1] for name in fp8 for shape in candidates[name].shapes)
        form = form._replace(ragged_inputs=any(width % BLOCK_SIDE for width in widths))

    spec = encoding.stored_spec(recipe)
    # compressed-tensors holds scales in the model's dtype, which only powers of two survive.
    power_of_two = spec.power_of_two or format != FP8 or form.grain is not Grain.TENSOR
    return Plan(
        form=form,
        spec=CastSpec(grain=form.grain, power_of_two=power_of_two),
        fp8=fp8,
        left_out=_unknown_experts(found, fp8) | left_out | unfit,
        stacks=[stack for stack in stacked if stack[0] in candidates and stack[0] not in unfit],
        skipped=[name for name in left_out | unfit if name not in kept_wide],
        misfits=[n for n in unfit if recipe is not None or candidates[n].grain is not None],
        experts={name: stacks[name] for name in fp8 if name in stacks},
        thawed=[
            name
            for name, why in left_out.items()
            if why in (experts.ONE_TENSOR, experts.NO_ACTIVATION)
            and store_of(found.holders[name].module).rounded
        ],
    )


def _asked_form(recipe: Recipe, format: str) -> Form:
    form = Form(format, encoding.stored_spec(recipe).grain)
    if not form.exists:
        raise ValueError(
            f"{recipe} has {form.words} scales, which format={format!r} cannot hold. Pass "
            f"format={COMPRESSED_TENSORS!r}, or Float8BlockScaling()."
        )
    return form


def _select(
    model: nn.Module,
    found: Survey,
    kept_wide: dict[str, str],
    stacks: Container[str],
    skipped: Container[int],
) -> tuple[list[str], dict[str, str]]:
    """The FP8 layers, or if there are none those that `convert` would take; and the others."""
    reasons = {id(module): reason for _, module, reason in selection.linear_layers(model)}
    layers: dict[str, Any] = {
        name: module for name, module, _ in found.holders.values() if id(module) in reasons
    }
    converted = any(isinstance(module, Fp8Module) for module in layers.values())
    chosen, left_out = [], {}
    for name, module in layers.items():
        reason = reasons[id(module)]
        if reason is None and id(module) in skipped:
            left_out[name] = IN_SKIP
        elif not (isinstance(module, Fp8Module) if converted else reason is None):
            left_out[name] = reason or kept_wide.get(name, "not converted")
        elif (recipe := getattr(module, "recipe", None)) and recipe.override_linear_precision[0]:
            left_out[name] = "its recipe keeps the forward product in high precision"
        elif name in stacks and name not in kept_wide:
            chosen.append(name)
        elif selection.expert_stacks(module) is not None:
            left_out[name] = kept_wide[name] if name in stacks else experts.ONE_TENSOR
        elif not isinstance(module, nn.Linear) or _weight_key(found, name) not in found.entries:
            left_out[name] = NOT_PLAIN
        elif name in kept_wide:
            left_out[name] = kept_wide[name]
        else:
            chosen.append(name)
    return chosen, left_out


def _weight_key(found: Survey, name: str) -> str:
    return found.holders[name].key("weight")


def _expert_pieces(found: Survey, layout: Layout, format: str) -> dict[str, experts.Pieces]:
    names = (name for name, module, _ in found.holders.values() if selection.expert_stacks(module))
    return {name: pieces for name in names if (pieces := layout.expert_pieces(name, format))}


def _unknown_experts(found: Survey, fp8: list[str]) -> dict[str, str]:
    owners = (
        key.rpartition(".")[0] for key, entry in found.entries.items() if len(entry.shape) > 2
    )
    wide = (name for name in owners if name.endswith("experts") and name not in fp8)
    return dict.fromkeys(wide, "its experts are not of a kind that we know")


def _with_their_groups(left_out: dict[str, str], groups: list[list[str]]) -> dict[str, str]:
    result = dict(left_out)
    for group in groups:
        if wide := next((name for name in group if name in result), None):
            reason = f"servers stack it with {wide.rpartition('.')[2]}, which is not in FP8"
            result |= {name: reason for name in group if name not in result}
    return result


def _candidate(found: Survey, name: str, pieces: experts.Pieces | None) -> _Candidate:
    module = found.holders[name].module
    if pieces is None:
        shapes = [found.entries[_weight_key(found, name)].shape]
    else:
        shapes = [piece.shape for stack in pieces.values() for piece in stack]
    if not isinstance(store := store_of(module), FrozenStore):
        return _Candidate(shapes)
    _, scale_inv = store.stored(module, selection.weight_names(module)[0])
    return _Candidate(shapes, scale_inv, store.grain, store.scale_dtype)


def _fp8_form(candidates: dict[str, _Candidate], ragged: list[str]) -> Form:
    sizes = {name: layer.size() for name, layer in candidates.items()}
    mostly_fits = sum(sizes[name] for name in ragged) <= _MOST_LEFT_WIDE * sum(sizes.values())
    # One scale would round these again. Powers of two only move the exponents.
    has_free_tiles = any(
        layer.grain is Grain.TILE and not casting.are_powers_of_two(layer.scale_inv)
        for layer in candidates.values()
        if layer.scale_inv is not None
    )
    return Form(FP8, Grain.TILE if mostly_fits or has_free_tiles else Grain.TENSOR)


def _compressed_form(
    candidates: dict[str, _Candidate], stacked: list[list[str]], found: Survey
) -> Form:
    """The form that keeps most of the frozen bytes, and otherwise rows, which fit any width."""
    sizes: Counter[Grain | None] = Counter()
    for layer in candidates.values():
        sizes[layer.grain] += layer.size()
    if fine := [grain for grain, _ in sizes.most_common() if grain not in (None, Grain.TENSOR)]:
        return Form(COMPRESSED_TENSORS, fine[0])  # type: ignore[arg-type]
    scales = {name: c.scale_inv for name, c in candidates.items() if c.scale_inv is not None}
    is_untouched = all(name in scales and not found.holders[name].adapter for name in candidates)
    # A server gives a stack its largest scale. Repeated along the rows, each layer keeps its own.
    stacks_agree = all(
        casting.requantise_exactly([scales[name] for name in stack if name in scales])
        for stack in stacked
    )
    per_tensor = bool(scales) and is_untouched and stacks_agree
    return Form(COMPRESSED_TENSORS, Grain.TENSOR if per_tensor else Grain.ROW)
