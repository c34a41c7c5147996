"""What a check returns, and the measures of error that the checks share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core.extension import native

Outcome = tuple[float, float]  # an error and its limit


def with_portable(call: Callable[[], Any]) -> tuple[Any, Any]:
    """What `call` returns on our kernels, and on the portable backend."""
    ours = call()
    native.use_mode(native.Mode.PORTABLE)
    try:
        return ours, call()
    finally:
        native.use_mode(native.Mode.NATIVE)


def differences(call: Callable[[], tuple[Tensor, ...]]) -> int:
    """How many elements of its results are not the portable backend's."""
    return sum(int((a != b).sum()) for a, b in zip(*with_portable(call), strict=True))


def worst(errors: list[Tensor]) -> float:
    """Unlike Python's max, keeps NaN."""
    return float(torch.stack([error.max().double() for error in errors]).max())


def relative(actual: Tensor, expected: Tensor) -> Tensor:
    error: Tensor = (actual.double() - expected).norm() / expected.norm()
    return error.detach()
