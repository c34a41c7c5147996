"""What a recipe should do to a layer: portable casts of the reference's weights, and ATen."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import selection
from transformer_fp8._core import codec, specs
from transformer_fp8._core.activations import IN_PYTORCH
from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import ROLES, Grain, Role
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._modules.fused import LayerNormMLP
from transformer_fp8._modules.norm import LeadingNorm
from transformer_fp8._weights.encoding import stacked
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import Recipe


def holds_product(module: nn.Module) -> bool:
    is_stock = selection.stock_base(module) or selection.expert_stacks(module)
    return isinstance(module, Fp8Module) or bool(is_stock)


def weight_names(module: nn.Module) -> list[list[str]]:
    if isinstance(module, Fp8Module):
        return module._weight_names()
    return [[name] for name in selection.weight_names(module)]


def seen(values: Tensor, recipe: Recipe, operand: int, scale: float | None = None) -> Tensor:
    """What a product that contracts the last axis sees of `values`."""
    spec = recipe._plan.spec(operand)
    scale = scale if spec.grain is Grain.TENSOR else None
    result: Tensor = ops.emulate(values, codec.rule(spec), spec.grain.value, scale)
    return result


@dataclass
class Emulation:
    """`scales` replaces fresh per-tensor scales. Both it and `operands` go by an operand's position
    in the layer's scaling state."""

    recipe: Recipe
    dtype: torch.dtype
    scales: dict[int, float] = field(default_factory=dict)
    operands: dict[int, Tensor] = field(default_factory=dict)
    _casts: dict[tuple[int, bool], Tensor] = field(default_factory=dict)

    def cast(self, position: int, transposed: bool) -> Tensor:
        operand = position % ROLES
        if transposed and self.recipe._plan.spec(operand).grain in (Grain.TENSOR, Grain.TILE):
            return self.cast(position, False).t()
        if (position, transposed) not in self._casts:
            values = self.operands[position].t() if transposed else self.operands[position]
            self._casts[position, transposed] = seen(
                values, self.recipe, operand, self.scales.get(position)
            )
        return self._casts[position, transposed]

    def sides(self, product: int, *sides: tuple[int, bool]) -> list[Tensor]:
        """What a product sees of each operand, given by its position and if it is transposed."""
        if not self.recipe._high_products[product]:
            return [self.cast(*side) for side in sides]
        return [self._widened(at).t() if flip else self._widened(at) for at, flip in sides]

    def _widened(self, position: int) -> Tensor:
        """What a product in high precision sees."""
        if self.recipe._dequantizes and position % ROLES != Role.GRAD_OUTPUT:
            return self.cast(position, False)
        return self.operands[position]

    def multiply(self, product: int, *sides: tuple[int, bool]) -> Tensor:
        left, right = self.sides(product, *sides)
        return left @ right.t()

    def run(self, layer: Any, input: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the input's gradient and all the weights' gradients, flattened."""
        return differentiated(*self.forward(layer, input), grad)

    def forward(self, layer: Any, input: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and the leaves that it comes from: the input, then each weight."""
        leaves = [input.detach().float().requires_grad_()]
        hidden = leaves[0]
        if isinstance(layer, LeadingNorm):
            gain, shift, *options, _ = layer._norm()
            hidden = ops.norm(
                hidden, gain.detach(), None if shift is None else shift.detach(), *options
            )
        groups = weight_names(layer)
        for index, names in enumerate(groups):
            if index and isinstance(layer, LayerNormMLP):
                kind, gated = layer._activation()
                hidden, *factor = hidden.chunk(1 + gated, -1)
                hidden = IN_PYTORCH[specs.ACTIVATIONS[kind]](hidden) * (factor[0] if gated else 1)
            leaves.append(_weight(layer, names).requires_grad_())
            hidden = _Product.apply(hidden, leaves[-1], self, index * ROLES)
            biases = [getattr(layer, name.removesuffix("weight") + "bias") for name in names]
            returned = getattr(layer, "return_bias", False) and names is groups[-1]
            if biases[0] is not None and not returned:
                hidden = hidden + torch.cat(biases).detach()
            hidden = hidden.to(self.dtype).float()
        return hidden, leaves


def differentiated(
    output: Tensor, leaves: list[Tensor], grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    input_grad, *weight_grads = torch.autograd.grad(output, leaves, grad.float())
    return output.detach(), input_grad, torch.cat([g.flatten() for g in weight_grads])


def _weight(layer: Any, names: list[str]) -> Tensor:
    weight = stacked([store_of(layer).dense(getattr(layer, name)) for name in names]).float()
    return weight.t() if selection.is_flipped(layer) else weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, emulation: Emulation, at: int) -> Any:
        context.emulation, context.at = emulation, at
        emulation.operands |= {at + Role.INPUT: input.detach(), at + Role.WEIGHT: weight.detach()}
        return emulation.multiply(0, (at + Role.INPUT, False), (at + Role.WEIGHT, False))

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Any:
        emulation = context.emulation
        x, w, g = range(context.at, context.at + ROLES)
        emulation.operands[g] = grads[0]
        input_grad = emulation.multiply(1, (g, False), (w, True))
        return input_grad, emulation.multiply(2, (g, True), (x, True)), None, None
