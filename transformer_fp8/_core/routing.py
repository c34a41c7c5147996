"""Sending tokens to experts, and the shapes that the grouped products give."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core import codec
from transformer_fp8._core.extension import native, ops


def route(ids: Tensor, experts: int, *, may_stay_on_device: bool) -> list[Tensor]:
    """`ids` is [tokens, choices]. One outside `range(experts)` is another rank's, and gets no row.

    The groups' sizes `may_stay_on_device` only for products with row scales, or in BF16.
    """
    on_device = ids.is_meta or (
        may_stay_on_device and _reads_sizes_on_device(str(ids.device), experts)
    )
    routing: list[Tensor] = ops.route.default(ids, experts, on_device)
    return routing


def experts_of_rows(routing: list[Tensor], rows: int) -> Tensor:
    ends = codec.group_ends(routing)
    return torch.searchsorted(ends[:-1], torch.arange(rows, device=ends.device), right=True)


@torch.compiler.assume_constant_result
def _reads_sizes_on_device(device: str, experts: int) -> bool:
    works: bool = native.grouped_product_works(device, experts)
    return works


@torch.library.register_fake("transformer_fp8::grouped_product")
def _grouped_product(
    left: Tensor,
    left_scales: Tensor,
    right: Tensor,
    right_scales: Tensor,
    ends: Tensor,
    table: Tensor | None,
    rows: int,
    cols: int,
    depth: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    *options: Any,
    **named_options: Any,
) -> Tensor:
    return left.new_empty(_result_shape(right, ends, rows, cols), dtype=dtype)


@torch.library.register_fake("transformer_fp8::grouped_matmul")
def _grouped_matmul(left: Tensor, right: Tensor, ends: Tensor, table: Tensor | None) -> Tensor:
    return left.new_empty(_result_shape(right, ends, left.shape[0], right.shape[-2]))


def _result_shape(right: Tensor, ends: Tensor, rows: int, cols: int) -> tuple[int, ...]:
    return (rows, cols) if right.dim() == 3 else (ends.shape[0], rows, cols)
