"""Calling a model's head so that it gives the loss in place of the logits.

The head is still called, since FSDP gathers its weight, and Accelerate fetches it, only inside.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from transformer_fp8._core import torch_internals

# These call one plain layer of theirs, and return what it gives.
_WRAPPERS = ("FullyShardedDataParallel", "ModulesToSaveWrapper")


class Product(NamedTuple):
    """What the head would have multiplied, and the dtype that it would have done so in."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype


def obstacle(head: Any) -> str | None:
    """Why the head's output has to be the logits."""
    if torch_internals.has_global_hooks():
        return "a global module hook is installed"
    for module in head.modules():
        harmless = int(torch_internals.is_fsdp2(module))
        if torch_internals.has_output_hooks(module, harmless):
            return "the head has hooks"
        if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
            return "the head's forward was replaced on the instance"
        is_plain = type(module).forward is nn.Linear.forward
        if is_plain and not harmless and _is_tensor_parallel(module):
            return "the head is tensor-parallel"
        if not (is_plain or type(module) is nn.ModuleDict or type(module).__name__ in _WRAPPERS):
            return f"the head is a {type(module).__module__}.{type(module).__name__}"
    return None


def _is_tensor_parallel(module: Any) -> bool:
    """By now FSDP2 has gathered what belongs to an enclosing unit."""
    return torch_internals.is_dtensor(module.weight)


class _InPlaceOfLinear(TorchFunctionMode):
    def __init__(self, loss_of: Callable[[Product], Tensor]) -> None:
        super().__init__()
        self.loss_of = loss_of

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return func(*args, **kwargs or {})
        input, weight, bias = args
        return self.loss_of(Product(input, weight, bias, product_dtype(input)))


def product_dtype(input: Tensor) -> torch.dtype:
    device = input.device.type
    autocast = not input.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else input.dtype


def call_for_loss(head: nn.Module, input: Tensor, loss_of: Callable[[Product], Tensor]) -> Tensor:
    with _InPlaceOfLinear(loss_of):
        loss: Tensor = head(input)
    return loss
