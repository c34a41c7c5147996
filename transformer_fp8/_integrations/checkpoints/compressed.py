"""What the compressed-tensors library does to a model's modules, and how to undo it.

It keeps their classes. It adds a scheme and scales, replaces `forward` on the instance, and at the
first call widens every weight and wraps every module for offloading.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._core.torch_internals import own_parameters, remove_forward_pre_hooks
from transformer_fp8._integrations.checkpoints import scales, schemes

FP8 = torch.float8_e4m3fn
_LIBRARY = "compressed_tensors."
_SCALES = [
    f"{tensor}_{part}"
    for tensor in ("weight", "input", "output", "q", "k", "v")
    for part in ("scale", "zero_point")
]
_ATTRIBUTES = ("quantization_scheme", "quantization_status", "quantization_enabled")


def _is_theirs(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(_LIBRARY)


def _weights(module: nn.Module) -> Any:
    scheme: Any = vars(module).get("quantization_scheme")
    return scheme.weights if _is_theirs(scheme) else None


def has_scheme(module: nn.Module) -> bool:
    """For its weight, and not only for activations."""
    return _weights(module) is not None


def is_fp8(module: nn.Module) -> bool:
    weights = _weights(module)
    return weights is not None and weights.type == "float" and weights.num_bits == 8


def check_other(module: nn.Module) -> None:
    if type(module).__module__.startswith(f"{_LIBRARY}transform"):
        raise ValueError(f"it is a {type(module).__name__}, which changes its layer's product")


def as_bytes(values: Tensor) -> Tensor | None:
    """If they are nothing but widened bytes."""
    codes = values.to(FP8)
    return codes if torch.equal(codes.to(values.dtype), values) else None


def stored(layer: Any) -> tuple[Tensor, Tensor]:
    """The layer's bytes and scales, whichever state it is in."""
    weights = _weights(layer)
    schemes.check_weights(weights.model_dump(), "quantization_scheme.weights")
    if (offset := getattr(layer, "weight_zero_point", None)) is not None and offset.float().any():
        raise ValueError("its weight_zero_point is not zero")
    status = getattr(layer.quantization_status, "value", layer.quantization_status)
    if status not in ("frozen", "compressed", "decompressed"):
        raise ValueError(f"its quantization_status is {status!r}, so its scales are not final")
    weight, scale = layer.weight.detach(), layer.weight_scale.detach()
    if weight.itemsize == 1:
        return weight, scale
    if status == "compressed" and (codes := as_bytes(weight)) is not None:
        return codes, scale  # widened by `model.to(dtype)`

    each = scales.spread(scale, weight.shape, "weight_scale")
    unscaled = torch.where(weight == 0, weight, weight / each)
    limit = torch.finfo(FP8).max
    if status == "frozen":  # calibrated and not yet rounded, which it does in the weight's dtype
        return unscaled.to(weight.dtype).clamp(-limit, limit).to(FP8), scale
    codes = unscaled.clamp(-limit, limit).to(FP8)
    if not torch.equal((codes.float() * each).to(weight.dtype), weight):
        raise ValueError("its weight has changed since compressed-tensors widened it")
    return codes, scale


def _offloading(module: nn.Module) -> Any:
    table = own_parameters(module)
    return table if _is_theirs(table) else None


def check_devices(model: nn.Module) -> None:
    """Its wrappers can be removed only where they move nothing."""
    devices = set()
    for name, module in model.named_modules():
        if (table := _offloading(module)) is not None:
            devices |= {str(table.onload_device), str(table.offload_device)}
            if len(devices) > 1:
                raise ValueError(
                    f"{name} cannot be adopted: compressed-tensors has spread the model over "
                    f"{sorted(devices)}. Freeze it before its first call."
                )


def strip(model: nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    for module in modules:
        if _offloading(module) is not None:
            from compressed_tensors.offload.module import remove_module_offload

            remove_module_offload(module, onload_tensors=True)
            vars(module).pop("is_staged", None)
            _restore_forward(module)
        remove_forward_pre_hooks(module, _is_theirs)
        vars(module).pop("ct_decompress_hook", None)
        if not _is_theirs(vars(module).get("quantization_scheme")):
            continue
        _restore_forward(module)
        for name in (*_SCALES, *_ATTRIBUTES):
            if hasattr(module, name):
                delattr(module, name)
        # Remove the children that compressed-tensors adds to round the attention's inputs.
        for name, child in list(module.named_children()):
            if _is_theirs(child):
                _restore_attention(modules, child)
                delattr(module, name)


def _restore_forward(module: nn.Module) -> None:
    attributes, stock = vars(module), type(module).forward
    for name in ("forward", "_old_forward"):  # the second is under a hook of Accelerate's
        function = getattr(attributes.get(name), "__func__", None)
        if function is stock or getattr(function, "__wrapped__", None) is stock:
            attributes[name] = types.MethodType(stock, module)
            if name == "forward":
                del attributes[name]


def _restore_attention(modules: list[Any], hooked: nn.Module) -> None:
    if (original := getattr(hooked, "_original_impl", None)) is not None:
        owner = next((m for m in modules if hasattr(type(m), "set_attn_implementation")), None)
        if owner is not None:
            owner.set_attn_implementation(original)
