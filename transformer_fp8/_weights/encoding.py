"""A weight as E4M3 bytes and inverse scales. docs/frozen-weights.md gives the format.

The bytes are held as int8: unlike float8, no library widens that in passing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from transformer_fp8._core import codec
from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import ALIGNMENT, SCALE_INV, CastSpec, Grain
from transformer_fp8._weights.layouts import WHOLE, Layout, blocks_in, layout_of
from transformer_fp8.recipe import Recipe

BYTE_DTYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn)
_CODE_OF_ONE = 0x38


def stored_spec(recipe: Recipe | None) -> CastSpec:
    """How a weight is frozen for this recipe: at its own amax, with no margin."""
    spec = CastSpec() if recipe is None else recipe._plan.weight
    return CastSpec(grain=spec.grain, power_of_two=spec.power_of_two)


def spec_for(experts: bool, recipe: Recipe | None) -> CastSpec:
    """The same for what may be a stack of `experts`, which has rows unless it has tiles."""
    spec = stored_spec(recipe)
    if experts and spec.grain is not Grain.TILE:
        return CastSpec(grain=Grain.ROW, power_of_two=True)
    return spec


def transposed(tensor: Tensor) -> Tensor:
    """A weight, a stack of them, or their scales."""
    return tensor.mT if tensor.dim() > 1 else tensor


def token_for(codes: Tensor) -> int:
    """A `data_ptr` that tells weights apart. No memory holds their floating-point values, so it is
    an address that no processor maps: a kernel that is handed it faults, and misreads nothing."""
    return codes.data_ptr() | 1 << 62


def grain_of(scale_inv: Tensor, shape: Sequence[int]) -> Grain:
    return layout_of(scale_inv, shape).grain


def shape_of(parts: Sequence[Tensor]) -> tuple[int, ...]:
    return (sum(len(part) for part in parts), *parts[0].shape[1:])


def stacked(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def aligned(codes: Tensor) -> Tensor:
    """A tensor that is mapped from a file may begin anywhere, and every product would copy it."""
    has_address = type(codes) is Tensor and not codes.is_meta
    return codes.clone() if has_address and codes.data_ptr() % ALIGNMENT else codes


def encode(parts: list[Tensor], spec: CastSpec, flipped: bool = False) -> tuple[Tensor, Tensor]:
    """The stacked parts as unpadded bytes, and their inverse scales."""
    if flipped:
        codes, scale_inv = encode([stacked(parts).mT], spec)
        return codes.mT, transposed(scale_inv).contiguous()
    if parts[0].dim() > 2:
        return _encode_experts(stacked(parts), spec)
    parts = [
        part.detach().float() if part.dtype == torch.float64 else part.detach() for part in parts
    ]
    rows, cols = shape_of(parts)
    data, scales, _ = codec.cast(parts, spec)
    codes = data[:rows, :cols].contiguous().view(torch.int8)
    if spec.grain is Grain.TENSOR:
        return codes, scales[SCALE_INV].clone()
    by_rows = ops.scale_grid(data, scales, spec.grain.value, rows, cols)
    if spec.grain is Grain.MICRO:
        return codes, by_rows.to(torch.float8_e8m0fnu).view(torch.uint8)
    rows_each, _ = Layout(spec.grain).block()
    return codes, by_rows[::rows_each].clone(memory_format=torch.contiguous_format)


def _encode_experts(weights: Tensor, spec: CastSpec) -> tuple[Tensor, Tensor]:
    experts, rows, _ = weights.shape
    rows_each, _ = Layout(spec.grain).block()
    if spare := -rows % rows_each:  # no tile may hold two experts
        weights = F.pad(weights, (0, 0, 0, spare))
    codes, scale_inv = encode([weights.flatten(0, 1)], spec)
    codes = codes.unflatten(0, (experts, -1))[:, :rows].contiguous()
    return codes, scale_inv.unflatten(0, (experts, -1)).clone()


def _decode_experts(codes: Tensor, scale_inv: Tensor, flipped: bool, first: int) -> Tensor:
    if flipped:
        return _decode_experts(codes.mT, scale_inv.mT, False, first).mT
    # A shard's padding may lie beyond the last scale.
    own = scale_inv[first : first + len(codes)]
    own = F.pad(own, (0, 0, 0, 0, 0, len(codes) - len(own)), value=1)
    values: Tensor = ops.dequantize_stored(codes, own)
    return values


def decode(
    codes: Tensor, scale_inv: Tensor, layout: Layout | None = None, origin: tuple[int, int] = (0, 0)
) -> Tensor:
    """In FP32. A part of a weight needs the weight's `layout`, and its `origin` there."""
    if codes.dim() > 2:
        return _decode_experts(codes, scale_inv, layout is not None and layout.flipped, origin[0])
    if layout is not None and layout.flipped:
        return decode(codes.t(), scale_inv.t(), Layout(layout.grain), (origin[1], origin[0])).t()
    top = left = 0
    if layout is not None and layout.grain is not Grain.TENSOR:
        (rows, cols), (height, width) = codes.shape, layout.block()
        first_row, top = divmod(origin[0], height)
        first_col, left = (0, 0) if width == WHOLE else divmod(origin[1], width)
        grid = scale_inv[first_row:, first_col:]
        # A shard's padding may lie beyond the last scale. A negative pad cuts.
        spare_rows = blocks_in(top + rows, height) - grid.shape[0]
        spare_cols = blocks_in(left + cols, width) - grid.shape[1]
        scale_inv = F.pad(grid, (0, spare_cols, 0, spare_rows), value=1)
        codes = F.pad(codes, (left, 0, top, 0)) if top or left else codes
    values: Tensor = ops.dequantize_stored(codes, scale_inv)
    return values[top:, left:]


def encode_with(
    values: Tensor, scale_inv: Tensor, layout: Layout, origin: tuple[int, int] = (0, 0)
) -> Tensor:
    """The nearest bytes at these scales, for values that were decoded with them."""
    ones = torch.full_like(values, _CODE_OF_ONE, dtype=torch.int8)
    # An empty MX block has a scale of zero.
    unscaled = torch.where(values == 0, values, values / decode(ones, scale_inv, layout, origin))
    return unscaled.to(torch.float8_e4m3fn).view(torch.int8)


def encode_exactly(
    values: Tensor, scale_inv: Tensor, layout: Layout, origin: tuple[int, int]
) -> Tensor | None:
    """The bytes that `decode` turns into these values, if there are such."""
    codes = encode_with(values, scale_inv, layout, origin)
    decoded = decode(codes, scale_inv, layout, origin).to(values.dtype)
    return codes if values.is_meta or torch.equal(decoded, values) else None


def padded_shard(codes: Tensor, mesh: Any, whole_shape: torch.Size) -> Tensor:
    """FSDP2 gathers the same number of rows from every rank."""
    by_rows = codes.shape[1:] == whole_shape[1:]
    spare = math.ceil(whole_shape[0] / mesh.size()) - len(codes) if by_rows else 0
    if spare:
        codes = torch.cat([codes, codes.new_zeros(spare, *codes.shape[1:])])
    return codes.contiguous()
