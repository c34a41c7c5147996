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
    """Computes `cross_entropy(linear(input, linear_weight), target)` in little memory.

    It works through the tokens in chunks, so the logits of all of them never exist at once.

    Args:
        input: The hidden states, of shape `[..., width]`.
        linear_weight: The output head's weight, of shape `[classes, width]`. It cannot be a
            DTensor.
        target: The class of each row of `input`, as integers. Probabilities are not accepted.
        linear_bias: The head's bias, of shape `[classes]`.
        weight: A factor on the loss of each class, of shape `[classes]`.
        reduction: `"mean"`, `"sum"`, or `"none"` for each token's own loss.
        ignore_index: A target that adds nothing to the loss. None means -100.
        label_smoothing: The share of each target's probability that is spread evenly over all
            classes, from 0 to 1.
        options: torch's `LinearCrossEntropyOptions`, whose `batch_chunk_size` can stand for
            `chunk_size`. Its other fields are refused unless they ask for automatic chunks and FP32
            sums.
        logit_scale: A factor on the logits.
        softcap: A positive bound on the scaled logits, which become
            `softcap * tanh(logits / softcap)`.
        recipe: Runs the head's products in FP8, except inside `fp8_autocast(enabled=False)`.
            Without a recipe they are always in high precision. `DelayedScaling` is refused, since a
            function has nowhere to keep a history.
        chunk_size: The number of tokens whose logits exist at once. By default a chunk's logits
            take up to 512 MiB on a GPU, and 256 MiB on a CPU.

    Returns:
        The loss, in FP32. With `reduction="none"` it has the shape of `target`.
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
