"""Clipping by the norm of a gradient that is spread over a tensor-parallel group."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._parallel.tensor import TensorParallel


def _gradient(parameter: Tensor) -> Tensor | None:
    """Under `fuse_wgrad_accumulation` it is in `main_grad`, and any `.grad` is a placeholder."""
    if parameter.grad is None or getattr(parameter, "grad_added_to_main_grad", False):
        return getattr(parameter, "main_grad", None)
    return parameter.grad


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for gradient in map(_gradient, parameters) if gradient is not None]


def _norm(parameters: list[Tensor], norm_type: float) -> Tensor:
    norm: Any = nn.utils.get_total_norm(_gradients(parameters), norm_type)
    whole: Tensor = norm.full_tensor() if is_dtensor(norm) else norm
    return whole.to(parameters[0].device, torch.promote_types(whole.dtype, torch.float32))


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clips gradients by their norm over all ranks, for a model with tensor-parallel layers.

    `torch.nn.utils.clip_grad_norm_` would see only this rank's parts of the split weights. The
    ranks would then clip by different factors, and their copies of the other parameters would drift
    apart. All ranks must call this together.

    Args:
        model: The model itself, and not its parameters.
        max_norm: The largest norm to allow. Gradients with a larger one are scaled down in place.
        norm_type: The p of the p-norm, which must be above 0 and may be infinite.

    Returns:
        The norm of all the gradients before clipping.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"clip_grad_norm_ takes the model, not a {type(model).__name__}")
    norm_type = float(norm_type)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type}")
    group_of = {
        id(getattr(layer, name)): layer.tp_group
        for layer in model.modules()
        if isinstance(layer, TensorParallel)
        for name in layer._cuts()
    }
    by_group: dict[Any, list[Tensor]] = {}
    for parameter in model.parameters():
        by_group.setdefault(group_of.get(id(parameter)), []).append(parameter)

    norms = [torch.zeros(())] if not by_group else []
    for group, parameters in by_group.items():
        parts = [_norm(parameters, norm_type)]
        if group is not None:
            own, parts = parts[0], [torch.empty_like(parts[0]) for _ in range(group.size())]
            dist.all_gather(parts, own, group)
        norms += parts
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, total)
    for gradient in _gradients(p for p in model.parameters() if p.grad is None):
        gradient.mul_((max_norm / total).clamp(max=1))
    return total
