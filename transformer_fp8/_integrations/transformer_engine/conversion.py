"""Keeps a model whole through the conversion passes of Accelerate and Lightning.

Each rebuilds every `nn.Linear` and `nn.LayerNorm`, ours among them, from its sizes alone, copies
the values, and puts the copy in its place. That would lose a layer's options, its device, its ties
and which weights are frozen. PyTorch's hook for new children lets us choose what is put there.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import LayerNorm as StockLayerNorm  # Lightning rebinds these names in torch.nn
from torch.nn import Linear as StockLinear
from torch.nn.modules.module import register_module_module_registration_hook

from transformer_fp8._convert import selection
from transformer_fp8._core.torch_internals import ReadOnlyTensor
from transformer_fp8._modules.base import TeModule
from transformer_fp8._modules.linear import Linear

_KEYWORDS_OF_A_PASS = {"bias", "eps", "params_dtype"}
# Built as a pass builds them, and not yet any module's child.
_candidates: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch() -> None:
    register_module_module_registration_hook(_on_new_child)  # type: ignore[arg-type]
    Linear.__getattr__ = _with_whole_weight  # type: ignore[method-assign, assignment]


def note_new(layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    is_bare = len(args) <= 2 and set(kwargs) <= _KEYWORDS_OF_A_PASS
    if is_bare and "_alias_of" in vars(type(layer)):
        _candidates.add(layer)


def _on_new_child(parent: nn.Module, name: str, child: Any) -> nn.Module | None:
    if not isinstance(child, TeModule) or child not in _candidates:
        return None
    _candidates.remove(child)
    old: Any = parent._modules.get(name)
    if not _is_copy(child, old):
        return None
    if not _can_be_replaced(old, parent):
        kept: nn.Module = old
        return kept
    child.weight, child.bias = old.weight, old.bias
    child.train(old.training)
    return None


def _is_copy(new: Any, old: Any) -> bool:
    kinds = (StockLinear, StockLayerNorm)
    if not any(isinstance(new, kind) and isinstance(old, kind) for kind in kinds):
        return False
    if old.weight is None or old.weight.is_meta or new.weight.is_meta:
        return False
    if isinstance(old, StockLinear) and (old.bias is None) != (new.bias is None):
        return False
    with torch.no_grad():
        return all(
            theirs is None or (ours is not None and torch.equal(ours, theirs.to(ours)))
            for ours, theirs in ((new.weight, old.weight), (new.bias, old.bias))
        )


def _can_be_replaced(old: nn.Module, parent: nn.Module) -> bool:
    if isinstance(old, StockLayerNorm):
        return type(old) is StockLayerNorm
    return not isinstance(old, TeModule) and selection.obstacle(old, parent) is None


def _with_whole_weight(layer: Linear, name: str) -> Any:
    """A pass reads `weight` and `bias` even of a layer that has `parameters_split`."""
    if name not in ("weight", "bias") or layer._prefixes == ("",):
        return nn.Module.__getattr__(layer, name)
    weights, biases = layer._parts()
    with torch.inference_mode():
        parts = weights if name == "weight" else biases
        return torch.cat(parts).as_subclass(ReadOnlyTensor) if parts else None
