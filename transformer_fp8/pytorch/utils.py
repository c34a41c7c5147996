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
    """Gives the current GPU's compute capability, or `(0, 0)` if there is no GPU."""
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def get_cudnn_version() -> tuple[int, int, int]:
    """Gives the version of PyTorch's cuDNN, or `(0, 0, 0)`. No kernel of ours uses cuDNN."""
    major, rest = divmod(torch.backends.cudnn.version() or 0, 10_000)
    minor, patch = divmod(rest, 100)
    return major, minor, patch


def is_bf16_compatible() -> bool:
    """Says True on a machine with no GPU, and on GPUs from Ampere on."""
    return not torch.cuda.is_available() or get_device_compute_capability() >= (8, 0)


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Gives the same answer as `is_bf16_compatible`.

    Args:
        return_reason: Returns a pair instead: the answer, and a reason that is empty if the answer
            is True.
    """
    available = is_bf16_compatible()
    reason = "" if available else "This card is older than Ampere."
    return (available, reason) if return_reason else available


def get_default_init_method() -> _InitMethod:
    """Gives an `init_method` that draws normal values with a standard deviation of 0.023."""
    return te_init


def init_method_constant(val: float) -> _InitMethod:
    """Gives an `init_method` that fills a weight with one value.

    Args:
        val: The value.
    """
    return functools.partial(nn.init.constant_, val=val)


def init_method_normal(sigma: float) -> _InitMethod:
    """Gives an `init_method` that draws from a normal distribution around zero.

    Args:
        sigma: The standard deviation.
    """
    return functools.partial(nn.init.normal_, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> _InitMethod:
    """Gives an `init_method` for the last weight of a residual branch.

    It draws from a normal distribution with a standard deviation of `sigma / sqrt(2 * num_layers)`,
    since each layer has two such branches.

    Args:
        sigma: The standard deviation of the model's other weights.
        num_layers: The number of layers in the model.
    """
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def attention_mask_func(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    """Sets the scores that a mask hides to -10,000, in place, and returns the scores.

    Args:
        attention_scores: The scores, before the softmax.
        attention_mask: A boolean tensor that broadcasts to them, in which True hides.
    """
    return attention_scores.masked_fill_(attention_mask, -10_000)


def divide(numerator: int, denominator: int) -> int:
    """Divides two integers, and raises `ValueError` if there is a remainder.

    Args:
        numerator: The number to divide.
        denominator: The number to divide it by.
    """
    quotient, remainder = divmod(numerator, denominator)
    if remainder:
        raise ValueError(f"{numerator} is not a multiple of {denominator}")
    return quotient
