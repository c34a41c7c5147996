"""Scales with one value for each element, which can follow a weight through any rearrangement."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_fp8._core.specs import BLOCK_SIDE, MICRO_WIDTH, Grain
from transformer_fp8._weights import encoding, loading
from transformer_fp8._weights.layouts import EXPERT_GRAINS, Layout


def check(scale: Tensor, shape: tuple[int, ...], key: str, flipped: bool = False) -> None:
    for part in _of_each_matrix(scale, shape, key):
        loading.checked_scales(part, shape[-2:], key, flipped)


def spread(scale: Tensor, shape: tuple[int, ...], key: str) -> Tensor:
    """Each element's scale, in FP32."""
    rows, cols = shape[-2:]
    ones = torch.ones((), device=scale.device).to(torch.float8_e4m3fn).view(torch.int8)
    ones = ones.repeat(rows, cols)
    parts = [
        encoding.decode(ones, loading.checked_scales(part, (rows, cols), key))
        for part in _of_each_matrix(scale, shape, key)
    ]
    return parts[0] if len(shape) == 2 else torch.stack(parts)


def gathered(each: Tensor, published: Tensor, published_shape: tuple[int, ...]) -> Tensor | None:
    """The inverse of `spread` for a matrix, if some form fits. The published form comes first."""
    forms = [each[0, 0], each[:, :1], each[::BLOCK_SIDE, ::BLOCK_SIDE], each[:, ::BLOCK_SIDE]]
    forms.append(as_exponents(each[:, ::MICRO_WIDTH]))
    first = _of_each_matrix(published, published_shape, "")[0]
    wanted = _grain(first, published_shape)
    fitting = [form for form in forms if _spreads_to(form, each)]
    found = min(fitting, key=lambda form: _grain(form, each.shape) != wanted, default=None)
    if found is None:
        return None
    if found.is_floating_point() and published.is_floating_point():
        narrow = found.to(published.dtype)
        found = narrow if torch.equal(narrow.float(), found) else found
    return found.clone(memory_format=torch.contiguous_format)


def expert_grid(scale: Tensor, shape: tuple[int, ...], joined: bool) -> Tensor | None:
    """One expert's scales for rows or for tiles, if they are such. No tile may span a join."""
    if len(shape) != 2:
        return None
    grain, rows = _grain(scale, shape), shape[0]
    if scale.numel() == 1 or grain is Grain.ROW:
        return scale.reshape(-1, 1).expand(rows, 1)
    return scale if grain is Grain.TILE and not (joined and rows % BLOCK_SIDE) else None


def fit_experts(scale: Tensor, shape: Sequence[int], flipped: bool) -> bool:
    return any(Layout(grain, flipped).scale_shape(shape) == scale.shape for grain in EXPERT_GRAINS)


def gathered_for_experts(each: Tensor, flipped: bool) -> Tensor | None:
    """As `gathered`, for a stack."""
    for layout in (Layout(grain, flipped) for grain in (Grain.TILE, Grain.ROW)):
        rows, cols = map(min, layout.block(), each.shape[1:])
        grid = each[:, ::rows, ::cols]
        if all(map(_repeats, grid, each, itertools.repeat((rows, cols)))):
            return grid.clone(memory_format=torch.contiguous_format)
    return None


def _repeats(grid: Tensor, each: Tensor, block: tuple[int, int]) -> bool:
    spread_out = grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return torch.equal(spread_out[: each.shape[0], : each.shape[1]], each)


def as_exponents(powers_of_two: Tensor) -> Tensor:
    return powers_of_two.float().to(torch.float8_e8m0fnu).view(torch.uint8)


def _spreads_to(form: Tensor, each: Tensor) -> bool:
    return torch.equal(spread(form, each.shape, ""), each)


def _grain(scale: Tensor, shape: tuple[int, ...]) -> Grain:
    matrix = shape[-2:]
    return encoding.grain_of(loading.checked_scales(scale, matrix, ""), matrix)


def _of_each_matrix(scale: Tensor, shape: tuple[int, ...], key: str) -> list[Tensor]:
    if len(shape) == 2:
        return [scale]
    if len(shape) == 3 and scale.numel() == 1:
        return [scale.reshape(())] * shape[0]
    if len(shape) == 3 and len(scale) == shape[0]:  # stacked experts
        return list(scale.unbind())
    raise ValueError(f"'{key}' has shape {tuple(scale.shape)}, which does not fit {tuple(shape)}")
