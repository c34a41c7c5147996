"""The helpers of Transformer Engine's that programs use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from transformer_fp8._modules.fused import te_init

__all__ = [
    "attention_mask_func",
    "divide",
    "get_cudnn_version",
    "get_default_init_method",
    "get_device_compute_capability",
    "init_method_constant",
    "init_method_normal",
    "is_bf16_available",
    "is_bf16_compatible",
    "scaled_init_method_normal",
]

_InitMethod = Callable[[Tensor], object]


def get_device_compute_capability() -> tuple[int, int]:
    """The current card's, or (0, 0) if there is none."""
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def get_cudnn_version() -> tuple[int, int, int]:
    """PyTorch's cuDNN, or (0, 0, 0) if it has none. No kernel of ours uses it."""
    major, rest = divmod(torch.backends.cudnn.version() or 0, 10_000)
    minor, patch = divmod(rest, 100)
    return major, minor, patch


def is_bf16_compatible() -> bool:
    """True on a CPU, and on cards from Ampere on."""
    return not torch.cuda.is_available() or get_device_compute_capability() >= (8, 0)


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """`is_bf16_compatible`, with the reason if asked."""
    available = is_bf16_compatible()
    reason = "" if available else "This card is older than Ampere."
    return (available, reason) if return_reason else available


def get_default_init_method() -> _InitMethod:
    """Normal, with a deviation of 0.023."""
    return te_init


def init_method_constant(val: float) -> _InitMethod:
    """Fills a weight with `val`."""
    return functools.partial(nn.init.constant_, val=val)


def init_method_normal(sigma: float) -> _InitMethod:
    """Normal, with the deviation `sigma`."""
    return functools.partial(nn.init.normal_, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> _InitMethod:
    """For a branch's last weight, of which each layer has two: sigma / sqrt(2 * num_layers)."""
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def attention_mask_func(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    """Sets the scores that the mask excludes to -10,000, in place."""
    return attention_scores.masked_fill_(attention_mask, -10_000)


def divide(numerator: int, denominator: int) -> int:
    """The quotient, which must be whole."""
    quotient, remainder = divmod(numerator, denominator)
    if remainder:
        raise ValueError(f"{numerator} is not a multiple of {denominator}")
    return quotient
