"""Which of a stored weight's values each scale covers. docs/frozen-weights.md lists the shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core.specs import BLOCK_SIDE, MICRO_WIDTH, Grain
from transformer_fp8.recipe import (
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    MXFP8BlockScaling,
    Recipe,
)

WHOLE = 2**62  # the side of a block that spans its axis
# A stack of experts has a first axis more, and so have its scales.
EXPERT_GRAINS = (Grain.ROW, Grain.TILE)


class _Kind(NamedTuple):
    name: str
    block: tuple[int, int]  # outputs by inputs
    recipe: Recipe


# Where a small weight's scales fit several of these, they mean the same, and the first is taken.
_KINDS = {
    Grain.TENSOR: _Kind("per-tensor", (WHOLE, WHOLE), Float8CurrentScaling()),
    Grain.TILE: _Kind("128 x 128", (BLOCK_SIDE, BLOCK_SIDE), Float8BlockScaling()),
    Grain.ROW: _Kind("row", (1, WHOLE), Float8RowwiseScaling()),
    Grain.BLOCK: _Kind("1 x 128", (1, BLOCK_SIDE), Float8BlockScaling(w_block_scaling_dim=1)),
    Grain.MICRO: _Kind("MX", (1, MICRO_WIDTH), MXFP8BlockScaling()),
}


class Layout(NamedTuple):
    grain: Grain = Grain.TENSOR
    flipped: bool = False  # the weight and its scales are [in, out], as in GPT-2

    def block(self) -> tuple[int, int]:
        outputs, inputs = _KINDS[self.grain].block
        return (inputs, outputs) if self.flipped else (outputs, inputs)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.grain is Grain.TENSOR:
            return ()
        return (*shape[:-2], *map(blocks_in, shape[-2:], self.block()))

    def fits(self, scale_inv: Tensor, shape: Sequence[int]) -> bool:
        are_exponents = scale_inv.dtype == torch.uint8
        same_type = are_exponents == (self.grain is Grain.MICRO)
        if len(shape) > 2 and self.grain not in EXPERT_GRAINS:
            return False
        return same_type and scale_inv.shape == self.scale_shape(shape)


def blocks_in(size: int, side: int) -> int:
    return 1 if side == WHOLE else (size + side - 1) // side


def name_of(grain: Grain) -> str:
    return _KINDS[grain].name


def recipe_for(grain: Grain) -> Recipe:
    return _KINDS[grain].recipe


def candidates(like: Layout) -> list[Layout]:
    return [like, *(Layout(grain, like.flipped) for grain in _KINDS)]


def layout_of(scale_inv: Tensor, shape: Sequence[int], like: Layout | None = None) -> Layout:
    """Of a whole weight of that shape: `like`, if that fits."""
    for layout in candidates(like or Layout()):
        if layout.fits(scale_inv, shape):
            return layout
    raise ValueError(
        f"an FP8 weight of shape {tuple(shape)} cannot have {scale_inv.dtype} scales of shape "
        f"{tuple(scale_inv.shape)}"
    )


def are_free(scale_inv: Tensor) -> bool:
    """Whether these are fine scales, and not known to be powers of two, as ours all are."""
    if scale_inv.dim() == 0 or scale_inv.dtype == torch.uint8:
        return False
    if scale_inv.is_meta or type(scale_inv) is not Tensor:
        return True
    return bool((scale_inv.float().view(torch.int32) & 0x7FFFFF).any())
