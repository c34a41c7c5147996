"""What rounding should cost a model, worked out in plain PyTorch with none of our code."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(values: Tensor, dtype: torch.dtype, headroom: float, of_expert: bool = False) -> Tensor:
    """Experts have powers of two for scales, and so round as those do in the first draw."""
    if not values.numel() or not (largest := values.abs().max()):
        return values
    scale = torch.finfo(dtype).max / largest.double()
    scale = (scale.log2().floor().exp2() if of_expert else scale) / headroom
    return ((values * scale).to(dtype).double() / scale).to(values.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, input: Tensor, weight: Tensor, headroom: float, of_expert: bool
    ) -> Tensor:
        input, weight = (rounded(x, E4M3, headroom, of_expert) for x in (input, weight))
        context.save_for_backward(input, weight)
        context.headroom, context.of_expert = headroom, of_expert
        return input @ weight.t()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        input, weight = context.saved_tensors
        dtype = E4M3 if context.of_expert else E5M2
        grad = rounded(grads[0], dtype, context.headroom, context.of_expert)
        return grad @ weight, grad.t() @ input, None, None


def _forward(layer: Any, headroom: float, input: Tensor) -> Tensor:
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()  # GPT-2's Conv1D
    output = _Product.apply(input.reshape(-1, input.shape[-1]), weight, headroom, False)
    output = output.view(*input.shape[:-1], len(weight))
    return output if layer.bias is None else output + layer.bias


def is_experts(layer: nn.Module) -> bool:
    return hasattr(layer, "down_proj")


def weight_names(layer: nn.Module) -> list[str]:
    if not is_experts(layer):
        return ["weight"]
    return ["gate_up_proj" if getattr(layer, "has_gate", True) else "up_proj", "down_proj"]


def _expert(layer: Any, headroom: float, expert: int, rows: Tensor) -> Tensor:
    def product(name: str, input: Tensor) -> Tensor:
        weight, bias = getattr(layer, name)[expert], getattr(layer, f"{name}_bias", None)
        is_flipped = getattr(layer, "is_transposed", True)  # Llama 4's do not say
        output = _Product.apply(input, weight.t() if is_flipped else weight, headroom, True)
        return output if bias is None else output + bias[expert]

    first, second = weight_names(layer)
    rows = product(first, rows)
    if not hasattr(layer, "has_gate"):
        gate, value = rows.chunk(2, -1)
        return product(second, layer.act_fn(gate) * value)
    rows = product(second, layer._apply_gate(rows) if layer.has_gate else layer.act_fn(rows))
    if getattr(layer, "has_post_expert_norm", False):
        rows = layer._apply_post_expert_norm(rows, torch.full((len(rows),), expert))
    return rows


def _experts_forward(layer: Any, headroom: float, *args: Tensor, **kwargs: Tensor) -> Tensor:
    input, *routing = *args, *kwargs.values()
    experts = range(len(layer.down_proj))
    if not routing:  # Llama 4's take an equal share of the rows each
        return torch.cat(
            list(map(partial(_expert, layer, headroom), experts, input.chunk(len(experts))))
        )
    (ids, weights), output = routing, torch.zeros_like(input)
    for expert in experts:
        tokens, choices = (ids == expert).nonzero().unbind(1)
        rows = _expert(layer, headroom, expert, input[tokens]) * weights[tokens, choices, None]
        output = output.index_add(0, tokens, rows.to(output.dtype))
    return output


def _headroom(draw: int) -> float:
    """Another scale, short of a factor of two, rounds every value in another way."""
    return 1 + draw / 10


def converted(stock: nn.Module, names: Iterable[str], draw: int) -> nn.Module:
    """A copy whose named layers round their operands."""
    model = copy.deepcopy(stock)
    for name in names:
        layer = model.get_submodule(name)
        layer.forward = partial(
            _experts_forward if is_experts(layer) else _forward, layer, _headroom(draw)
        )
    return model


def frozen(stock: nn.Module, names: Iterable[str], draw: int) -> nn.Module:
    """Its weights are rounded even for code that reads them without calling their layers."""
    model = converted(stock, names, draw)
    for layer in map(model.get_submodule, names):
        for weight in (getattr(layer, name) for name in weight_names(layer)):
            weight.data = rounded(weight.data, E4M3, _headroom(draw), is_experts(layer))
    return model


def jittered(stock: nn.Module, draw: int) -> nn.Module:
    """A copy whose parameters are off by a few of FP32's steps, as a long sum may be."""
    model, generator = copy.deepcopy(stock), torch.Generator().manual_seed(draw)
    for parameter in model.parameters():
        parameter.data *= 1 + 2**-22 * torch.randn(parameter.shape, generator=generator)
    return model
