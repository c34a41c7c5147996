"""A first pass over the model, which copies no weight, and refuses what cannot be written."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from transformer_fp8._export import adapters, tensors
from transformer_fp8._export.tensors import Holder
from transformer_fp8._modules.base import Fp8Module

_QUANTISING_LIBRARIES = {"bitsandbytes", "compressed_tensors", "hqq", "optimum", "torchao"}
_PACKED_WEIGHT_NAMES = {"qweight", "weight_packed", "W_q"}


class Entry(NamedTuple):
    """A tensor of the state dict."""

    shape: torch.Size
    dtype: torch.dtype
    first_key: str  # the same for all the keys that hold one tensor
    is_parameter: bool


class Survey(NamedTuple):
    holders: dict[str, Holder]
    entries: dict[str, Entry]

    def dtype(self) -> torch.dtype:
        """As transformers finds a model's."""
        dtypes = (entry.dtype for entry in self.entries.values() if entry.is_parameter)
        return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)

    def parameters(self) -> int:
        """As `num_parameters` counts them."""
        own = (entry for key, entry in self.entries.items() if entry.first_key == key)
        return sum(entry.shape.numel() for entry in own if entry.is_parameter)


def survey(model: nn.Module) -> Survey:
    _check_library(tensors.unwrapped(model))
    found = Survey({}, {})
    first_keys = WeakIdKeyDictionary()
    for holder in tensors.holders(model):
        _check_module(holder)
        found.holders[holder.name] = holder
        for attribute, tensor in holder.tensors().items():
            key = holder.key(attribute)
            _check_tensor(holder, attribute, tensor)
            # An adapter changes a tied weight for its own layer alone.
            first = key if holder.adapter is not None else first_keys.setdefault(tensor, key)
            if key in found.entries:
                raise ValueError(f"two of the model's tensors have the key {key!r}")
            is_parameter = attribute in holder.module._parameters
            found.entries[key] = Entry(tensor.shape, tensor.dtype, first, is_parameter)
    return found


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _check_library(model: nn.Module) -> None:
    if any(_library(kind) == "diffusers" for kind in type(model).__mro__):
        raise ValueError(
            f"{type(model).__name__} is a diffusers model, and diffusers reads neither of the "
            "formats that export writes. Use save_pretrained, and freeze the model after loading."
        )


def _check_module(holder: Holder) -> None:
    name, module, adapter = holder
    has_layers = adapter is not None and any(list(c.parameters()) for c in module.children())
    if adapters.is_foreign(module) or has_layers:
        raise ValueError(
            f"{name or 'the model'} is PEFT's {type(adapter or module).__name__}, which export "
            "cannot merge. Call merge_and_unload() first."
        )


def _check_tensor(holder: Holder, attribute: str, tensor: Tensor) -> None:
    key, module = holder.key(attribute), holder.module
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{key} is not initialised yet, so there is nothing to export")
    if tensor.is_meta:
        raise ValueError(
            f"{key} is on the meta device, so there is nothing to export. If it is offloaded, "
            "export the model before dispatching it."
        )
    if isinstance(module, Fp8Module) and _library(type(tensor)) not in _QUANTISING_LIBRARIES:
        return
    kind = f"{_library(type(module))}'s {type(module).__name__}"
    is_weight = attribute == "weight" or (attribute in module._parameters and tensor.dim() > 1)
    if is_weight and tensor.dtype == torch.float8_e4m3fn:
        raise ValueError(
            f"{key} is in FP8, in {kind}. Call transformer_fp8.freeze(model) first, which adopts "
            "such layers with their scales."
        )
    if attribute == "weight" and hasattr(module, "quantization_scheme"):
        raise ValueError(
            f"{key} is quantised by compressed-tensors. If that is in FP8, call "
            "transformer_fp8.freeze(model) first, which adopts such layers with their scales."
        )
    if (
        attribute in _PACKED_WEIGHT_NAMES
        or _library(type(tensor)) in _QUANTISING_LIBRARIES
        or (attribute == "weight" and tensor.element_size() == 1 and tensor.dtype != torch.bool)
    ):
        raise ValueError(
            f"{key} is quantised already ({type(tensor).__name__} of {tensor.dtype}, in {kind}). "
            "Export the model from its high-precision weights."
        )
