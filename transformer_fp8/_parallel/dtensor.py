"""A linear layer or a norm on DTensors: the local work, and the placements that plans expect."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def linear(
    input: Any, weight: Any, bias: Any, local: Callable[[Tensor, Tensor, Tensor | None], Tensor]
) -> Tensor:
    if not isinstance(input, DTensor):
        raise TypeError(
            f"the weight is a DTensor with {weight.placements}, but the input is a plain tensor"
        )
    mesh, last = weight.device_mesh, input.dim() - 1
    # For each mesh axis: the placements of input, output and bias, then of the three gradients.
    layouts: list[tuple[Any, ...]] = []
    for given, stored in zip(input.placements, weight.placements, strict=True):
        if stored.is_shard(0):
            layouts.append((Replicate(), Shard(last), Shard(0), Partial(), stored, Shard(0)))
        elif stored.is_shard(1):
            layouts.append((Shard(last), Partial(), Replicate(), Shard(last), stored, Replicate()))
        elif not stored.is_replicate():
            raise NotImplementedError(f"a weight with the placement {stored} is not implemented")
        elif given.is_shard() and not given.is_shard(last):
            layouts.append((given, given, Replicate(), given, Partial(), Partial()))
        else:
            layouts.append((Replicate(),) * 6)
    inputs, outputs, biases, input_grads, weight_grads, bias_grads = zip(*layouts, strict=True)

    if bias is not None:
        bias = bias.redistribute(mesh, biases).to_local(grad_placements=bias_grads)
        # Of the ranks whose outputs will be summed, one adds the bias and all get its gradient.
        if any(out.is_partial() and mesh.get_local_rank(axis) for axis, out in enumerate(outputs)):
            bias = for_gradient_only(bias)
    output = local(
        input.redistribute(mesh, inputs).to_local(grad_placements=input_grads),
        weight.to_local(grad_placements=weight_grads),
        bias,
    )
    return from_shard(output, mesh, outputs, (*input.shape[:-1], weight.shape[0]))


def for_gradient_only(bias: Tensor) -> Tensor:
    """Zeros, through which the bias still gets its gradient."""
    return bias - bias.detach()


def from_shard(
    local: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> DTensor:
    """Shards may be uneven, so the whole shape cannot be inferred."""
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


def by_token(
    input: Any, parameters: Sequence[Any], local: Callable[..., Tensor | None]
) -> Tensor | None:
    """`local(input, *parameters)` on this rank's tokens. None if it, or the placements, decline."""
    mesh, placements, last = input.device_mesh, input.placements, input.dim() - 1
    for given in placements:
        is_split = type(given) is Shard and given.dim not in (-1, last)
        if not (is_split or given.is_replicate()):
            return None
    for parameter in parameters:
        if parameter is not None and not (
            isinstance(parameter, DTensor)
            and parameter.device_mesh == mesh
            and all(stored.is_replicate() for stored in parameter.placements)
        ):
            return None
    grads = [Partial() if given.is_shard() else given for given in placements]
    own = [None if x is None else x.to_local(grad_placements=grads) for x in parameters]
    output = local(input.to_local(), *own)
    return (
        None if output is None else from_shard(output.contiguous(), mesh, placements, input.shape)
    )
