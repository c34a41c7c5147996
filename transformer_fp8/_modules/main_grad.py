"""Megatron's protocol for a weight whose gradient goes into `weight.main_grad`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def buffer_of(weight: Tensor) -> Tensor | None:
    """None if this call needs no weight gradient."""
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return None
    main_grad: Tensor | None = getattr(weight, "main_grad", None)
    if main_grad is None:
        raise AttributeError(
            "fuse_wgrad_accumulation=True needs a `main_grad` tensor on the weight"
        )
    return main_grad


def is_overwritten(weight: Tensor) -> bool:
    return bool(getattr(weight, "overwrite_main_grad", False))


def reporting(operand: Tensor, weight: Tensor) -> Tensor:
    """`operand`, whose backward pass tells a wrapper that asks where the gradient has gone."""
    return _with_report(operand, weight) if wants_report(weight) else operand


def wants_report(weight: Tensor) -> bool:
    return hasattr(weight, "grad_added_to_main_grad")


@torch.compiler.disable(reason="a compiled graph detaches an input that it gives no gradient")
def call_eagerly(operator: Any, *arguments: Any) -> Any:
    return operator(*arguments)


@torch.compiler.disable(reason="the backward pass sets an attribute of the weight")
def _with_report(operand: Tensor, weight: Tensor) -> Any:
    return _Report.apply(operand, vars(weight))


class _Report(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operand: Tensor, marks: dict[str, Any]) -> Tensor:
        context.marks = marks
        return operand.view_as(operand)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        """The wrapper insists on some `.grad`. Autograd has filled this one with zeros."""
        context.marks["grad_added_to_main_grad"] = True
        return grads[0], None
