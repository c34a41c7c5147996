"""The FP8 layers of a model that transformers has loaded: its own, and compressed-tensors'."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import classes
from transformer_fp8._convert.integration import Published
from transformer_fp8._core.models import plain_name
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._integrations.checkpoints import compressed, loaded_experts, scales, schemes

FP8 = torch.float8_e4m3fn
_FINE_GRAINED = "transformers.integrations.finegrained_fp8"
_LAYERS = {
    f"{_FINE_GRAINED}.FP8Linear": "weight_scale_inv",
    "transformers.integrations.compressed_tensors.CompressedTensorsFP8Linear": "weight_scale",
}
_LAYER_ATTRIBUTES = ("has_bias", "block_size", "activation_scheme", "_deepgemm_disabled")
_MODEL_ATTRIBUTES = ("hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions")
_ADVICE = "Open the checkpoint with transformer_fp8.from_pretrained instead."


def has_fp8_layers(model: nn.Module) -> bool:
    return any(_is_transformers(m) or compressed.is_fp8(m) for m in model.modules())


def published(model: nn.Module) -> list[Published]:
    """Changes nothing. Raises if the model has FP8 modules and any of them cannot be adopted."""
    if not has_fp8_layers(model):
        return []
    _check_whole(model)
    dtype, found = _dtype_of(model), []
    for path, module in model.named_modules():
        name = plain_name(path)
        try:
            weights = _weights(module, name)
        except ValueError as error:
            label = name or type(module).__name__
            raise ValueError(f"{label} cannot be adopted: {error}. {_ADVICE}") from error
        for attribute, stored in weights.items():
            key = f"{name}.{attribute}".lstrip(".")
            found.append(Published(module, key, *stored, dtype, attribute))
    compressed.check_devices(model)
    return found


def _check_whole(model: nn.Module) -> None:
    """A part shares its config with the rest, so that config could not be true of both."""
    members = [vars(module) for module in model.modules()]
    was_loaded = any(getattr(member.get("config"), "_is_quantized", False) for member in members)
    if was_loaded and not any("hf_quantizer" in member for member in members):
        raise ValueError(
            f"this {type(model).__name__} is part of a model that transformers has loaded in FP8. "
            "Pass the whole model, so that none of its layers is left behind."
        )


def _kind(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _is_transformers(module: nn.Module) -> bool:
    return _kind(module) in _LAYERS or any(
        base.__module__ == _FINE_GRAINED for base in type(module).__mro__
    )


def _weights(module: Any, name: str) -> dict[str, tuple[Tensor, Tensor]]:
    if loaded_experts.is_experts(module):
        return loaded_experts.stored(module)
    stored = _stored(module, name)
    return {} if stored is None else {"weight": stored}


def _stored(module: Any, name: str) -> tuple[Tensor, Tensor] | None:
    """A layer's bytes and scales, as a checkpoint would hold them."""
    if not _is_transformers(module) and not compressed.has_scheme(module):
        compressed.check_other(module)
        return None
    if _kind(module) not in _LAYERS and (_is_transformers(module) or not _is_linear(module)):
        raise ValueError(f"it is a quantized {type(module).__name__}, and no plain linear layer")
    weight = getattr(module, "weight", None)
    if weight is not None and (weight.is_meta or is_dtensor(weight)):
        raise ValueError("its weight is offloaded, sharded or not loaded")
    stored = _of_transformers(module) if _is_transformers(module) else compressed.stored(module)
    if stored is not None:
        if stored[0].dtype != FP8:
            raise ValueError(f"its weight is {stored[0].dtype}, and only E4M3 bytes can be frozen")
        scales.check(stored[1], stored[0].shape, f"{name}.weight_scale".lstrip("."))
    return stored


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def _of_transformers(layer: Any) -> tuple[Tensor, Tensor] | None:
    scale_name = _LAYERS[_kind(layer)]
    weight, scale = layer.weight.detach(), getattr(layer, scale_name).detach()
    if weight.itemsize > 1:
        # `model.to(dtype)` widens bytes without scaling them. Other values were published wide.
        if (codes := compressed.as_bytes(weight)) is None:
            return None
        weight = codes
    if scale_name == "weight_scale":
        return weight, scale.t().contiguous()  # it keeps a row of scales for its kernel
    if layer.block_size is not None:
        schemes.check_block(layer.block_size, "block_size")
    return weight, scale


def _dtype_of(model: nn.Module) -> torch.dtype:
    """That of most of its values, since an FP8 layer does not say what it stands for."""
    sizes: Counter[torch.dtype] = Counter()
    for name, parameter in model.named_parameters():
        is_wide = parameter.is_floating_point() and parameter.itemsize > 1
        if is_wide and "scale" not in name.rpartition(".")[2] and "lora_" not in name:
            sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.get_default_dtype())


def strip(model: nn.Module) -> None:
    """Leaves stock modules with no scales, hooks or schemes, in a model that claims none."""
    loaded_experts.warn_if_widened(model)
    compressed.strip(model)
    loaded_experts.restore_classes(model)
    for module in model.modules():
        if (scale_name := _LAYERS.get(_kind(module))) is not None:
            classes.set_class(module, nn.Linear)
            for name in (scale_name, "activation_scale", *_LAYER_ATTRIBUTES):
                if hasattr(module, name):
                    delattr(module, name)
        if "hf_quantizer" in vars(module) or "is_quantized" in vars(module):
            for name in _MODEL_ATTRIBUTES:
                vars(module).pop(name, None)
        if hasattr(config := vars(module).get("config"), "sub_configs"):
            for part in schemes.with_sub_configs(config):
                vars(part).pop("quantization_config", None)
                vars(part).pop("_is_quantized", None)
