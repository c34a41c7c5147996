"""PEFT's LoRA on a stack of experts, which is a parametrization for the length of one call.

Its sum with the weight would be cast, and FP8's steps would erase most of the update. So we take
the two apart again, and the update becomes a branch in high precision.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core.specs import Adapter

_FACTORS, _DELTA = "_LoraFactorsProxy", "_LoraParameterProxy"


def weight_and_adapters(module: Any, name: str) -> tuple[Tensor, list[Adapter]]:
    chains: Any = getattr(module, "parametrizations", ())
    if name not in chains or not all(map(_is_lora, chains[name])):
        return getattr(module, name), []
    return chains[name].original, [_adapter(proxy, module._flipped) for proxy in chains[name]]


def _is_lora(proxy: Any) -> bool:
    kind = type(proxy)
    return kind.__module__.startswith("peft.") and kind.__name__ in (_FACTORS, _DELTA)


def _adapter(proxy: Any, flipped: bool) -> Adapter:
    if type(proxy).__name__ == _FACTORS:
        down, up = (proxy.lhs.mT, proxy.rhs.mT) if flipped else (proxy.rhs, proxy.lhs)
        return Adapter(down, up, proxy.scaling, dropout=0.0)
    # Several adapters come as one dense update.
    delta = proxy.delta_weight.mT if flipped else proxy.delta_weight
    experts, outputs, _ = delta.shape
    identity = torch.eye(outputs, dtype=delta.dtype, device=delta.device)
    return Adapter(delta, identity.expand(experts, -1, -1), 1.0, dropout=0.0)
