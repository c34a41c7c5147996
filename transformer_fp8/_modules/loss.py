"""`linear_cross_entropy`. The loop over chunks is in csrc/loss."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core import checks, codec
from transformer_fp8._core.extension import ops
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._precision import regions
from transformer_fp8.recipe import Recipe, _check_recipe

_REDUCTIONS = ("none", "mean", "sum")  # in ATen's order
_IGNORE_INDEX = -100
# What torch's `options` may hold besides a chunk's size: what we do anyway.
_OPTIONS = {
    "chunking_method": ("auto", None),
    "acc_policy": ("auto", "accurate"),
    "acc_dtype": (None, torch.float32),
}


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    recipe: Recipe | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight), target)`, without ever holding all the logits.

    `input` is [..., width], and `target` holds a class for each of its rows. The loss is FP32.
    `weight`, `reduction`, `ignore_index` (by default -100) and `label_smoothing` are as in
    `cross_entropy`. The logits are multiplied by `logit_scale`, and then become
    `softcap * tanh(logits / softcap)`. With a `recipe` the head's products run in FP8.
    `chunk_size` is the number of tokens whose logits exist at once; torch's `options` may give it.
    """
    given = {"input": input, "linear_weight": linear_weight, "target": target}
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {tensor!r}")
        if is_dtensor(tensor):
            raise NotImplementedError(
                f"{name} is a DTensor. Under FSDP2, call linear_cross_entropy inside the forward "
                "of the module that holds the weight. A tensor-parallel head is not implemented."
            )
    checks.check_choice("reduction", reduction, _REDUCTIONS)
    checks.check_range(0, 1, label_smoothing=label_smoothing)
    if not (isinstance(logit_scale, int | float) and abs(logit_scale) < math.inf):
        raise ValueError(f"logit_scale must be a finite number, not {logit_scale!r}")
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        raise ValueError(f"softcap must be a positive number or None, not {softcap!r}")
    loss: Tensor = ops.linear_cross_entropy.default(
        input,
        linear_weight,
        linear_bias,
        target,
        weight,
        _REDUCTIONS.index(reduction),
        _IGNORE_INDEX if ignore_index is None else ignore_index,
        logit_scale,
        softcap or 0.0,
        label_smoothing,
        _plan_of(recipe),
        _chunk_size(chunk_size, options),
        torch.compiler.is_compiling(),
    )
    return loss


def _plan_of(recipe: Recipe | None) -> tuple[int, ...]:
    _check_recipe(recipe, "recipe")
    if recipe is None:
        return ()
    if recipe.delayed():
        raise ValueError(
            f"a function has nowhere to keep the history of {recipe}. Use a recipe that measures "
            "its scales, such as Float8CurrentScaling()."
        )
    setting = regions.current()
    return codec.head_plan(recipe._plan) if setting is None or setting.enabled else ()


def _chunk_size(size: int | None, options: Any) -> int:
    """Zero leaves it to the operator."""
    if options is not None:
        if not hasattr(options, "batch_chunk_size"):
            raise TypeError(f"options must be a LinearCrossEntropyOptions, not {options!r}")
        for name, choices in _OPTIONS.items():
            checks.check_choice(f"options.{name}", getattr(options, name, choices[0]), choices)
        if size is None:
            size = options.batch_chunk_size
        elif options.batch_chunk_size not in (None, size):
            raise ValueError(f"chunk_size={size}, but options ask for {options.batch_chunk_size}")
    if size is None:
        return 0
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"chunk_size must be an integer of at least 1, not {size!r}")
    return size
