"""Tensors whose range is too wide for their recipe, even at a fresh scale.

The largest values dominate a norm and are always cast well, so damage is judged on the typical
token and the typical channel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_fp8._core.specs import ROLES, Role
from transformer_fp8._diagnose.emulation import Emulation
from transformer_fp8.recipe import (
    Float8BlockScaling,
    Float8RowwiseScaling,
    MXFP8BlockScaling,
    Recipe,
)

OPERANDS = ("input", "weight", "gradient")
# A cast costs 2.7% in E4M3 and 5.3% in E5M2. Pretrained SmolLM2, GPT-2, BERT and T5 stay under the
# first limit in every layer. Larger models live with a few huge activations, which get more room.
_MILD, _SEVERE = 0.08, 0.25
_OUTLIER_CHANNEL = 100


def outlier_ratio(values: Tensor) -> float:
    sizes = values.abs().nan_to_num(0, 0)
    sizes = sizes[sizes > 0]
    return float(sizes.max() / sizes.median()) if len(sizes) else 1.0


def _typical_error(values: Tensor, cast: Tensor, dim: int) -> float:
    sizes = torch.linalg.vector_norm(values, dim=dim, dtype=torch.float64)
    errors = (torch.linalg.vector_norm(cast - values, dim=dim, dtype=torch.float64) / sizes)[
        sizes > 0
    ]
    return float(errors.quantile(0.5, interpolation="higher")) if len(errors) else 0.0


def _damage(model: Emulation, position: int) -> float:
    operand, values = position % ROLES, model.operands[position]
    forward, input_grad, weight_grad = (not high for high in model.recipe._high_products)
    if operand == Role.GRAD_OUTPUT:
        lines = [(False, 1)] * input_grad + [(True, 1)] * weight_grad
    else:
        lines = [(False, 0), (False, 1)] * forward
    errors = (
        _typical_error(values.t() if flip else values, model.cast(position, flip), dim)
        for flip, dim in lines
    )
    return max(errors, default=0.0)


def trouble(model: Emulation) -> tuple[tuple[str, str] | None, bool]:
    """The cause and its description, if any; and whether there is milder damage."""
    mild = False
    for position, values in sorted(model.operands.items()):
        if (damage := _damage(model, position)) <= _MILD:
            continue
        operand = position % ROLES
        harm = f"so the cast errs by {damage:.0%} on typical values."
        usual = values.abs().median(0).values
        channel, others = int(usual.argmax()), float(values.abs().mean(0).median())
        if operand != Role.GRAD_OUTPUT and usual[channel] > _OUTLIER_CHANNEL * others > 0:
            size = f"{usual[channel] / others:.3g} times the others"
            text = f"channel {channel} of its {OPERANDS[operand]} is {size}, {harm}"
            return ("outlier channel", text), mild
        if damage > _SEVERE:
            size = f"{outlier_ratio(values):.3g} times its median"
            text = f"its {OPERANDS[operand]} reaches {size}, and the rest underflows, {harm}"
            return (
                "gradient underflow" if operand == Role.GRAD_OUTPUT else "outliers",
                text,
            ), mild
        mild = True
    return None, mild


def cure(model: Emulation) -> Recipe | None:
    """The coarsest recipe that casts the same tensors well."""
    for recipe in (Float8RowwiseScaling(), Float8BlockScaling(), MXFP8BlockScaling()):
        if trouble(Emulation(recipe, model.dtype, {}, model.operands)) == (None, False):
            return recipe
    return None
