"""`quantize`: a look at what a layer's cast does to a tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from transformer_fp8._core import codec, specs
from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import Grain
from transformer_fp8._delayed.history import blank_rows
from transformer_fp8.recipe import Recipe


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """FP8 values and the factors that restore their size, as `quantize` returns them.

    Attributes:
        data: The FP8 values, in the original shape.
        scale_inv: The FP32 factors. There is one for the whole tensor, or one for every
            `block_size` values of the last axis.
        block_size: How many values of the last axis share a factor, or None if the whole tensor
            does.
    """

    data: Tensor
    scale_inv: Tensor
    block_size: int | None = None

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Multiplies the FP8 values by their factors, which gives the rounded tensor.

        Args:
            dtype: The dtype of the result.
        """
        scale_inv = self.scale_inv
        if self.block_size is not None and scale_inv.dim():
            scale_inv = scale_inv.repeat_interleave(self.block_size, -1)[..., : self.data.shape[-1]]
        return (self.data.float() * scale_inv).to(dtype)


def quantize(tensor: Tensor, recipe: Recipe) -> QuantizedTensor:
    """Casts a tensor to FP8 as a layer would cast its input, so that you can look at the result.

    No gradient flows through it.

    Args:
        tensor: A floating-point tensor of any shape.
        recipe: The recipe that chooses the scales. `DelayedScaling` casts as it does before it has
            any history.

    Returns:
        A `QuantizedTensor`, with `data`, `scale_inv`, `block_size` and `dequantize()`.
    """
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a recipe such as Float8CurrentScaling(), not {recipe!r}")
    rows, cols = math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])
    matrix = tensor.detach().reshape(rows, cols)
    spec = recipe._plan.input
    stored = blank_rows(1, 0, tensor.device)[0] if recipe.delayed() else None
    data, scales, _ = codec.cast([matrix], spec, stored)
    if spec.grain is Grain.TENSOR:
        scale_inv, block_size = scales[specs.SCALE_INV], None
    else:
        grid = ops.scale_grid(data, scales, spec.grain.value, rows, cols)
        scale_inv = grid.view((*tensor.shape[:-1], grid.shape[1]) if tensor.dim() else ())
        widths = {Grain.ROW: cols, Grain.MICRO: specs.MICRO_WIDTH}
        block_size = widths.get(spec.grain, specs.BLOCK_SIDE)
    data = data[:rows, :cols].contiguous().view(torch.float8_e4m3fn).view(tensor.shape)
    return QuantizedTensor(data, scale_inv, block_size)
