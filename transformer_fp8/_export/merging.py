"""Merging an adapter by PEFT's own code, on a copy of one layer: the model stays as it is."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import record, selection
from transformer_fp8._export import adapters
from transformer_fp8._export.tensors import Holder, unwrapped, whole
from transformer_fp8._modules.base import Fp8Module


def merged(holder: Holder, base: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of the `base` tensors that the active adapters change, in FP32 at least."""
    assert holder.adapter is not None
    kind = type(unwrapped(holder.module))
    if isinstance(holder.module, Fp8Module):
        kind = selection.stock_base(holder.module) or record.of(holder.module).stock or kind
    stand_in = _shell(holder.module, kind)
    _fill(stand_in, base)
    layer: Any = _copy(holder.adapter, holder.module, stand_in)
    try:
        while adapters.is_layer(layer):
            layer = _merge(layer)
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"the adapter on {holder.name} ({type(holder.adapter).__module__}) cannot be merged "
            f"into its weights: {error!r}"
        ) from error
    after = {name: getattr(layer, name).detach() for name in base}
    return {
        name: tensor
        for name, tensor in after.items()
        if not torch.equal(tensor, base[name].to(tensor.dtype))
    }


def _merge(layer: Any) -> nn.Module:
    """Follows the layer's forward, which uses the base alone if it is merged or switched off."""
    if layer.disable_adapters:
        if layer.merged:
            layer.unmerge()
    elif not layer.merged:
        layer.merge()
    return layer.base_layer


def _copy(module: nn.Module, base: nn.Module, stand_in: nn.Module) -> nn.Module:
    module = unwrapped(module)
    if module is base:
        return stand_in
    twin = _shell(module, type(module))
    own = {**module._parameters, **module._buffers}
    _fill(twin, {name: whole(tensor) for name, tensor in own.items() if tensor is not None})
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _copy(child, base, stand_in)
    return twin


def _shell(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    """Shares no container with the module. `deepcopy` would follow hooks to the whole model."""
    twin = object.__new__(kind)
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    return twin


def _fill(twin: nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        dtype = tensor.dtype
        if tensor.is_floating_point():
            dtype = torch.promote_types(dtype, torch.float32)
        own = tensor.detach().to(dtype, copy=True)
        if name in twin._parameters:
            twin._parameters[name] = nn.Parameter(own, requires_grad=False)
        else:
            twin._buffers[name] = own
