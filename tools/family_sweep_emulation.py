"""What rounding should cost a model, worked out in plain PyTorch with none of our code."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def rounded(values: Tensor, dtype: torch.dtype, headroom: float) -> Tensor:
    if not values.numel() or not (largest := values.abs().max()):
        return values
    scale = torch.finfo(dtype).max / (headroom * largest.double())
    return ((values * scale).to(dtype).double() / scale).to(values.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, headroom: float) -> Tensor:
        input, weight = (rounded(x, torch.float8_e4m3fn, headroom) for x in (input, weight))
        context.save_for_backward(input, weight)
        context.headroom = headroom
        return input @ weight.t()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        input, weight = context.saved_tensors
        grad = rounded(grads[0], torch.float8_e5m2, context.headroom)
        return grad @ weight, grad.t() @ input, None


def _forward(layer: Any, headroom: float, input: Tensor) -> Tensor:
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()  # GPT-2's Conv1D
    output = _Product.apply(input.reshape(-1, input.shape[-1]), weight, headroom)
    output = output.view(*input.shape[:-1], len(weight))
    return output if layer.bias is None else output + layer.bias


def _headroom(draw: int) -> float:
    """Another scale, short of a factor of two, rounds every value in another way."""
    return 1 + draw / 10


def converted(stock: nn.Module, names: Iterable[str], draw: int) -> nn.Module:
    """A copy whose named layers round their operands."""
    model = copy.deepcopy(stock)
    for name in names:
        layer = model.get_submodule(name)
        layer.forward = partial(_forward, layer, _headroom(draw))
    return model


def frozen(stock: nn.Module, names: Iterable[str], draw: int) -> nn.Module:
    """Its weights are rounded even for code that reads them without calling their layers."""
    model = converted(stock, names, draw)
    for name in names:
        weight: Any = model.get_submodule(name).weight
        weight.data = rounded(weight.data, torch.float8_e4m3fn, _headroom(draw))
    return model


def jittered(stock: nn.Module, draw: int) -> nn.Module:
    """A copy whose parameters are off by a few of FP32's steps, as a long sum may be."""
    model, generator = copy.deepcopy(stock), torch.Generator().manual_seed(draw)
    for parameter in model.parameters():
        parameter.data *= 1 + 2**-22 * torch.randn(parameter.shape, generator=generator)
    return model
