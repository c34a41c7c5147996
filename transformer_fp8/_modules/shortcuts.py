"""What a layer of ours may ask of a child to save a pass over memory."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from transformer_fp8._core import torch_internals


class Skip:
    """A skip connection around a child that starts with a norm.

    The child swaps the tensor for an alias that its operator returns. The connection's gradient
    then arrives at the norm's backward kernel, which adds it on the way.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def passes_input(skip: Skip | None, input: Tensor) -> bool:
    """A hook may have replaced the input, and a compiler fuses the addition by itself."""
    return (
        skip is not None
        and not torch.compiler.is_compiling()
        and skip.tensor is input
        and input.requires_grad
        and torch.is_grad_enabled()
    )


def is_private(child: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether only the parent sees what the child returns, which may then be unusual."""
    return (
        (type(child) is kind or type(child).__dict__.get("_alias_of") is kind)
        and not torch_internals.is_watched(child)
        and not torch_internals.has_global_hooks()
    )
