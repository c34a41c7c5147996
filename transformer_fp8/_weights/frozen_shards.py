"""Frozen weights as DTensors. Every shard keeps the scales of the whole weight."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from transformer_fp8._core.models import model_of
from transformer_fp8._core.torch_internals import (
    fsdp2_parameters,
    local_origin,
    local_tensor,
    with_local_tensor,
)
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._weights import encoding
from transformer_fp8._weights.frozen_tensor import FrozenWeight
from transformer_fp8._weights.layouts import Layout, blocks_in


def origin_of(dtensor: Tensor) -> tuple[int, int]:
    """For a stack of experts, the first of them stands in the place of the row."""
    row, col, *_ = local_origin(dtensor)
    if dtensor.dim() > 2 and local_tensor(dtensor).shape[1:] != dtensor.shape[1:]:
        raise NotImplementedError(
            f"frozen experts of shape {tuple(dtensor.shape)} can be sharded only along their first "
            "axis"
        )
    return row, col


def as_bytes(values: Tensor, scale_inv: Tensor, layout: Layout) -> Tensor:
    """Undoes the decoding that `distribute_tensor` caused."""
    local = local_tensor(values).detach().clone()
    codes = encoding.encode_exactly(local, scale_inv, layout, origin_of(values))
    if codes is None:
        raise RuntimeError(
            f"this {tuple(values.shape)} weight is frozen in FP8, and cannot take a DTensor with "
            "other values. Change it before sharding."
        )
    return with_local_tensor(values, codes)


def scales_of_first_rank(scale_inv: Tensor, values: Any) -> Tensor:
    """`distribute_tensor` sends that rank's values, which may not be this rank's."""
    scale_inv, mesh = scale_inv.to(values.device, copy=True), values.device_mesh
    for axis in () if scale_inv.is_meta else range(mesh.ndim):
        dist.broadcast(scale_inv, group=mesh.get_group(axis), group_src=0)
    return scale_inv


def own_scales(weight: FrozenWeight) -> Tensor | None:
    """The scales that cover a tensor-parallel shard, or None if its blocks are not the weight's."""
    if weight.dim() > 2:
        first, _ = weight.origin
        return weight.scale_inv[first : first + len(weight)]
    own = []
    block = weight.scale_layout.block()
    for start, size, side in zip(weight.origin, weight.shape, block, strict=True):
        if start % side and start % side + size > side:
            return None
        own.append(slice(start // side, blocks_in(start + size, side)))
    return weight.scale_inv[own[0], own[1]]


_answers: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def gathers_bytes(layer: nn.Module) -> bool:
    """Whether FSDP2 can gather this layer's bytes. If not, it reads and gathers the values."""
    # fully_shard also calls this while it sets the layer up, too early for an answer. A call from
    # a real gather is told apart by running with gradients off.
    if layer not in _answers and not torch.is_grad_enabled():
        managed = fsdp2_parameters(model_of(layer))
        _answers.update({each.module: not each.reshards_in_part for each in managed})
    if not _answers.get(layer, True):
        warn_once(
            "with an integer reshard_after_forward, FSDP2 gathers frozen weights in high "
            "precision, and each call casts them again. Pass True or False to gather bytes."
        )
    return _answers.get(layer, True)
