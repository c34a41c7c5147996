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
    """FP8 values in the original shape, and the FP32 factors that restore their magnitude.

    `scale_inv` is a scalar, or has one entry for every `block_size` values of the last axis.
    """

    data: Tensor
    scale_inv: Tensor
    block_size: int | None = None

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scale_inv = self.scale_inv
        if self.block_size is not None and scale_inv.dim():
            scale_inv = scale_inv.repeat_interleave(self.block_size, -1)[..., : self.data.shape[-1]]
        return (self.data.float() * scale_inv).to(dtype)


def quantize(tensor: Tensor, recipe: Recipe) -> QuantizedTensor:
    """Casts `tensor` as a layer with no history casts its input. No gradient flows through."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a recipe such as Float8CurrentScaling(), not {recipe!r}")
    rows, cols = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
    matrix = tensor.detach().reshape(rows, cols)
    if grain := _plan.grain(recipe._fields, _plan.INPUT):
        data, _, scales, *_ = ops.cast_blocks([matrix], _plan.E4M3, grain)
        grid = ops.scale_grid(data, scales, grain, rows, cols)
        scale_inv = grid.view((*tensor.shape[:-1], grid.shape[1]) if tensor.dim() else ())
        block_size = {_plan.ROW: cols, _plan.MICRO: _plan.MICRO_WIDTH}.get(grain, _plan.BLOCK_SIDE)
    else:
        stored = blank_rows(1, 0, tensor.device)[0] if recipe.delayed() else None
        data, _, record, _ = ops.cast([matrix], _plan.rule(recipe._fields, _plan.INPUT), stored)
        scale_inv, block_size = record[_plan.SCALE_INV], None
    data = data[:rows, :cols].contiguous().view(torch.float8_e4m3fn).view(tensor.shape)
    return QuantizedTensor(data, scale_inv, block_size)
