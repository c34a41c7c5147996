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
from torch import Tensor, nn
from torch.nn import LayerNorm as StockLayerNorm  # Lightning rebinds these names in torch.nn
from torch.nn import Linear as StockLinear
from torch.nn.modules.module import register_module_module_registration_hook

from transformer_fp8._convert import record, selection
from transformer_fp8._convert.swap import swap
from transformer_fp8._core import torch_internals
from transformer_fp8._core.models import known_models
from transformer_fp8._modules.base import TeModule
from transformer_fp8._modules.linear import Linear

_KINDS = (StockLinear, StockLayerNorm)
_KEYWORDS_OF_A_PASS = {"bias", "eps", "params_dtype"}
# Layers that were built as a pass builds them and have no parent yet, with their weight's stamp.
_candidates: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()


def watch() -> None:
    register_module_module_registration_hook(_on_new_child)  # type: ignore[arg-type]
    Linear.__getattr__ = _with_whole_weight  # type: ignore[method-assign, assignment]


def note_new(layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    is_bare = len(args) <= 2 and set(kwargs) <= _KEYWORDS_OF_A_PASS
    is_plain = isinstance(layer, _KINDS) and type(layer.weight) is nn.Parameter
    if is_bare and is_plain and "_alias_of" in vars(type(layer)):
        _candidates[layer] = _stamp(layer.weight)


def note_loaded(layer: nn.Module) -> None:
    """No pass loads a state dict, so this layer is its user's."""
    _candidates.pop(layer, None)


def _stamp(weight: Any) -> object:
    """Changes with a write in place, as Accelerate's, and with new memory, as Lightning's."""
    return torch_internals.version(weight), weakref.ref(weight.untyped_storage())


def _on_new_child(parent: nn.Module, name: str, child: Any) -> nn.Module | None:
    """Returns the module to put there instead, if any."""
    if not isinstance(child, TeModule) or child not in _candidates:
        return None
    was_written = _candidates.pop(child) != _stamp(child.weight)
    old: Any = parent._modules.get(name)
    if not (was_written and _is_copy(child, old)):
        return None
    if not _should_stay(old, parent):
        if _is_only_its_parameters(old):
            child.weight, child.bias = old.weight, old.bias
            child.train(old.training)
            return None
        if isinstance(old, StockLinear):
            swap(name, old)
    kept: nn.Module = old
    return kept


def _is_copy(new: Any, old: Any) -> bool:
    if isinstance(new, StockLinear) and isinstance(old, StockLinear):
        is_alike = (old.bias is None) == (new.bias is None)
    else:
        # A pass gives a norm a bias even if it had none.
        both_norms = isinstance(new, StockLayerNorm) and isinstance(old, StockLayerNorm)
        is_alike = both_norms and old.weight is not None and old.eps == new.eps
    return (
        is_alike
        and _are_equal(new.weight, old.weight)
        and (old.bias is None or _are_equal(new.bias, old.bias))
    )


@torch.no_grad()
def _are_equal(new: Tensor | None, old: Tensor) -> bool:
    if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    if new.is_meta or old.is_meta or torch_internals.is_dtensor(old):
        return True
    # Weights that wait for a checkpoint may hold NaN.
    return torch.allclose(new, old.to(new.device), rtol=0, atol=0, equal_nan=True)


def _should_stay(old: nn.Module, parent: nn.Module) -> bool:
    """Our own layers, those that cannot be ours, and all that `convert` has decided on."""
    if isinstance(old, TeModule) or (
        isinstance(old, StockLinear) and selection.obstacle(old, parent)
    ):
        return True
    converted = (model for model in known_models() if record.of(model).root is not None)
    return any(member is parent for model in converted for member in model.modules())


def _is_only_its_parameters(old: Any) -> bool:
    return (
        type(old) in _KINDS
        and not torch_internals.is_watched(old)
        and {"weight"} <= set(old.state_dict()) <= {"weight", "bias"}
        and (isinstance(old, StockLinear) or old.weight.dim() == 1)
    )


def _with_whole_weight(layer: Linear, name: str) -> Any:
    """A pass reads `weight` and `bias` even of a layer that has `parameters_split`."""
    if name not in ("weight", "bias") or layer._prefixes == ("",):
        return nn.Module.__getattr__(layer, name)
    weights, biases = layer._parts()
    if not (parts := weights if name == "weight" else biases):
        return None
    with torch.inference_mode():
        whole = torch.cat(parts).as_subclass(torch_internals.ReadOnlyTensor)
    # Without this mark transformers would initialise it, as it does any nn.Linear's weight.
    vars(whole)["_is_hf_initialized"] = True
    return whole
