"""The way into and out of an operator that runs on one rank's shards of several layers."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from transformer_fp8._core.specs import Adapter
from transformer_fp8._core.styles import Style
from transformer_fp8._parallel import dtensor


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, mesh: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.mesh = mesh
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flat = torch.cat([grad.reshape(-1) for grad in grads])
        dist.all_reduce(flat, group=context.mesh.get_group())
        parts = flat.split([grad.numel() for grad in grads])
        sums = [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)]
        # The first is the largest, and is usually the activations' gradient. The others are copied
        # out: a parameter's gradient lives long, and as a view it would keep the whole buffer.
        return None, sums[0], *[total.clone() for total in sums[1:]]


def summing_gradients(mesh: Any, copies: dict[Any, Tensor | None]) -> dict[Any, Any]:
    """For plain tensors that all ranks hold, and of whose gradient each rank computes a part.

    One all-reduce for each dtype sums the parts. The largest tensor should come first.
    """
    result = dict(copies)
    groups: dict[torch.dtype, list[Any]] = {}
    for key, tensor in copies.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            groups.setdefault(tensor.dtype, []).append(key)
    for keys in groups.values():
        aliases = _SumGradients.apply(mesh, *[copies[key] for key in keys])
        result.update(zip(keys, aliases, strict=True))
    return result


def whole_input(style: Style, input: Any) -> Tensor:
    """For column-wise layers. Its gradient goes back the way it came, summed over the ranks."""
    if not isinstance(input, DTensor):
        input = DTensor.from_local(input, style.mesh, [style.input_layout], run_check=False)
    local: Tensor = input.redistribute(placements=[Replicate()]).to_local(
        grad_placements=[Partial()]
    )
    return local


def parameters(style: Style, weight: Any, bias: Any) -> tuple[Tensor, Tensor | None]:
    if bias is not None:
        bias = bias.to_local()
        if not style.is_columnwise and style.mesh.get_local_rank() != 0:
            bias = dtensor.for_gradient_only(bias)
    return weight.to_local(), bias


def adapter(style: Style, sharded: Any, whole: Tensor) -> Adapter:
    """This rank's part of it. `whole` takes the place of the matrix that is not split."""
    if style.is_columnwise:
        return Adapter(whole, sharded.up.to_local(), sharded.scale, sharded.dropout)
    return Adapter(sharded.down.to_local(), whole, sharded.scale, sharded.dropout)


def output(style: Style, local: Tensor, width: int) -> Tensor:
    """What the layer returns under its style. `width` is that of the whole output."""
    if style.is_columnwise and style.returns_local and style.output_layout.is_shard(-1):
        return local
    placement = Shard(local.dim() - 1) if style.is_columnwise else Partial()
    whole = dtensor.from_shard(local, style.mesh, [placement], (*local.shape[:-1], width))
    whole = whole.redistribute(placements=[style.output_layout])
    return whole.to_local() if style.returns_local else whole
