"""`break_ties`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from transformer_fp8._convert.convert import Model
from transformer_fp8._core.torch_internals import local_tensor
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._modules.base import Fp8Module

# E4M3 keeps the first 3 of FP32's 23 mantissa bits, and BF16 the first 7.
_E4M3_STEP, _BF16_STEP = 1 << 20, 1 << 16


def break_ties(model: Model) -> Model:
    """Moves FP32 weights off the midpoints between FP8 values, in place, and returns the model.

    Call it before fine-tuning FP32 weights that came from a BF16 checkpoint, under a recipe with
    power-of-two scales. One in 16 of those weights lies exactly on a midpoint. The first update,
    however small, would decide how each of them rounds, and so act as a far larger one.

    Each such weight moves a random distance towards the value that it rounds to, by less than half
    a step of BF16. So its values in FP8 and in BF16 stay the same, and so does the model's output
    in FP8. The random numbers are the same on every rank, and come from no shared generator.

    Args:
        model: A converted model, before FSDP1 wraps it. Weights that are frozen, that are not FP32
            or whose scales are not powers of two are left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"break_ties takes an nn.Module, not {model!r}")
    layers = [m for m in model.modules() if isinstance(m, Fp8Module) and m.recipe]
    if not layers:
        raise ValueError(f"no layer of {type(model).__name__} has a recipe: convert it first")
    weights = [values for layer in layers for values in _exposed(layer)]
    for seed, values in enumerate(weights):
        _move_ties(values, torch.Generator(values.device).manual_seed(seed))
    return model


def _exposed(layer: Fp8Module) -> list[Tensor]:
    """This rank's part of those of the layer's weights that have the fault."""
    assert layer.recipe is not None
    has_ties = layer._grouped or layer.recipe._plan.weight.power_of_two
    if not has_ties or layer.recipe._high_products[0]:
        return []
    found = []
    for part in (part for parts in layer._weight_names() for part in parts):
        if (weight := layer._parameters.get(part)) is None:
            warn_once(
                "break_ties leaves out weights that are not parameters of their layer: those that "
                "are parametrized or pruned, or that FSDP1 has flattened."
            )
        elif weight.requires_grad and weight.dtype == torch.float32 and not weight.is_meta:
            found.append(local_tensor(layer._store.dense(weight)))
    return found


def _move_ties(values: Tensor, generator: torch.Generator) -> None:
    """A power-of-two scale changes no mantissa, so the bits alone tell a tie.

    The distances are uniform, so that an update of any size carries its due share of the weights
    across their midpoints.
    """
    bits = values.view(torch.int32)
    is_tie = (bits & (_E4M3_STEP - 1)) == _E4M3_STEP // 2
    ties = bits[is_tie]
    distances = torch.empty_like(ties).random_(1, _BF16_STEP // 2, generator=generator)
    rounds_up = (ties & _E4M3_STEP) != 0  # in magnitude, to the even neighbour
    bits[is_tie] = ties + torch.where(rounds_up, distances, -distances)
