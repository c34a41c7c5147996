"""`quantize`: a look at what a layer's cast does to a tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from transformer_fp8 import _plan
from transformer_fp8._extension import ops
from transformer_fp8._scaling.history import blank_rows
from transformer_fp8.recipe import Recipe


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """FP8 values in the original shape, and the FP32 factor that restores their magnitude."""

    data: Tensor
    scale_inv: Tensor

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.data.float() * self.scale_inv).to(dtype)


def quantize(tensor: Tensor, recipe: Recipe) -> QuantizedTensor:
    """Casts `tensor` as a layer with no history casts its input. No gradient flows through."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a recipe such as Float8CurrentScaling(), not {recipe!r}")
    rows, cols = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
    stored = blank_rows(1, 0, tensor.device)[0] if recipe.delayed() else None
    matrix = tensor.detach().reshape(rows, cols)
    data, _, record, _ = ops.cast([matrix], _plan.rule(recipe._fields, _plan.INPUT), stored)
    data = data[:rows, :cols].contiguous().view(torch.float8_e4m3fn).view(tensor.shape)
    return QuantizedTensor(data, record[_plan.SCALE_INV])
