"""Where this rank's part of a parameter lies in the whole, and how its state is spread."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from transformer_fp8._core import torch_internals
from transformer_fp8._weights.gathered_tensors import ShardedWeight

BLOCK = 32  # neighbours in a row that share a scale


class Place(NamedTuple):
    """Element (row, col) of the part has the index origin + row * row_stride + col."""

    origin: int
    row_stride: int


def own_part(tensor: Tensor) -> Tensor:
    """The memory that this rank holds."""
    local: Tensor = torch_internals.local_tensor(tensor)
    return local.plain if isinstance(local, ShardedWeight) else local


def place_of(parameter: Tensor) -> Place:
    shape = parameter.shape or (1,)
    if not torch_internals.is_dtensor(parameter):
        return Place(0, shape[-1])
    corner = torch_internals.local_origin(parameter)
    origin = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(corner))
    return Place(origin, shape[-1])


def is_narrowable(parameter: Tensor) -> bool:
    """Vectors are small and sensitive, and short rows gain little. FSDP1 hides the shapes."""
    if torch_internals.is_flattened(parameter):
        return parameter.dim() > 0
    return parameter.dim() > 1 and parameter.shape[-1] >= BLOCK


def scales_shape(values: Tensor) -> tuple[int, ...]:
    return (*values.shape[:-1], math.ceil(values.shape[-1] / BLOCK))


def blocks_are_whole(parameter: Any) -> bool:
    """Whether no rank's part ends inside a block. All ranks reach the same answer."""
    ways = 1
    for axis, placement in enumerate(getattr(parameter, "placements", ())):
        if getattr(placement, "dim", None) in (-1, parameter.dim() - 1):
            ways *= parameter.device_mesh.size(axis)
    return ways == 1 or parameter.shape[-1] % (ways * BLOCK) == 0


def spread_like(parameter: Tensor, part: Tensor) -> Tensor:
    return torch_internals.with_local_tensor(parameter, part)


def spread_scales(parameter: Tensor, part: Tensor) -> Tensor:
    """Scales of blocks that are not whole belong to this rank alone."""
    if not (torch_internals.is_dtensor(parameter) and blocks_are_whole(parameter)):
        return part
    return torch_internals.with_local_tensor(parameter, part, scales_shape(parameter))
