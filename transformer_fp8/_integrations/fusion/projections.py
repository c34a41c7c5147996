"""A child that multiplies: one of our layers, perhaps under PEFT's LoRA."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from transformer_fp8._core.specs import Adapter
from transformer_fp8._core.styles import Style
from transformer_fp8._integrations.fusion import plans
from transformer_fp8._integrations.fusion.base import child
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._modules.linear import Linear

_UNPATCHED_FORWARD = Linear.forward


class _Branch(NamedTuple):
    down: nn.Linear
    up: nn.Linear
    dropout: nn.Module
    scale: float

    def adapter(self) -> Adapter:
        dropout = self.dropout
        rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
        return Adapter(self.down.weight, self.up.weight, float(self.scale), float(rate))


class Projection(NamedTuple):
    name: str
    layer: Any
    branches: list[_Branch]
    bypassed: list[Any]  # the modules that a fused path does not call
    style: Style | None  # under a tensor-parallel plan

    def adapters(self) -> list[Adapter]:
        return [branch.adapter() for branch in self.branches]

    def width(self) -> int:
        width: int = self.layer.nf if self.layer._flipped else self.layer.out_features
        return width


def _is_plain_layer(module: Any) -> bool:
    if not isinstance(module, Fp8Module) or module.fuse_wgrad_accumulation:
        return False
    if isinstance(module, Linear):
        is_whole = module._prefixes == ("",) and not module.return_bias
        return is_whole and type(module).forward is _UNPATCHED_FORWARD
    conv1d = sys.modules.get("transformer_fp8._integrations.conv1d")
    return conv1d is not None and type(module).forward is conv1d.UNPATCHED_FORWARD


def _is_lora(module: Any) -> bool:
    """PEFT's LoRA layer, with the forward that PEFT gave it."""
    lora = sys.modules.get("peft.tuners.lora.layer")
    return (
        lora is not None
        and type(module).forward is lora.Linear.forward
        and lora.Linear.forward.__code__.co_filename == lora.__file__
    )


def _with_adapters(name: str, lora: Any) -> Projection | str:
    layer = lora.base_layer
    if not _is_plain_layer(layer):
        return f"{name} is not a plain converted layer"
    projection = Projection(name, layer, [], [lora, layer], plans.style_of(layer))
    if lora.disable_adapters and lora.merged:
        return f"{name} has to unmerge its adapters"
    if lora.disable_adapters or lora.merged:
        return projection
    for key in lora.active_adapters:
        if key not in lora.lora_A:
            continue
        if key in lora.lora_variant:
            return f"{name} has an adapter of the kind {type(lora.lora_variant[key]).__name__}"
        down, up, dropout = lora.lora_A[key], lora.lora_B[key], lora.lora_dropout[key]
        if (
            type(down) is not nn.Linear
            or type(up) is not nn.Linear
            or type(dropout) not in (nn.Dropout, nn.Identity)
            or not isinstance(lora.scaling[key], (int, float))
        ):
            return f"{name} has an adapter whose parts are wrapped or replaced"
        if up.bias is not None or down.bias is not None:
            return f"{name} has an adapter with a bias"
        projection.branches.append(_Branch(down, up, dropout, lora.scaling[key]))
        projection.bypassed.extend([down, up, dropout])
    return projection


def _find(name: str, module: Any) -> Projection | str:
    if _is_plain_layer(module):
        return Projection(name, module, [], [module], plans.style_of(module))
    if isinstance(module, nn.Module) and _is_lora(module):
        return _with_adapters(name, module)
    if hasattr(module, "base_layer"):
        kind = type(module).__module__.removeprefix("peft.tuners.").removesuffix(".layer")
        return f"{name} has an adapter of the kind {kind}"
    return f"{name} is not a plain converted layer"


def _setting(layer: Any) -> tuple[Any, ...]:
    precision = layer._precision
    return precision.recipe._plan.encoded, layer.training or precision.fp8_eval


def find(owner: Any, names: Sequence[str]) -> list[Projection] | str:
    """The children at these paths, which share an input, or why they cannot be fused."""
    found = []
    for name in names:
        projection = _find(name, child(owner, name))
        if isinstance(projection, str):
            return projection
        if projection.layer.recipe is None:
            return f"{name} has no recipe"
        if getattr(projection.layer, "_parallel", ()):
            return f"{name} has tp_size={projection.layer.tp_size}, and collectives of its own"
        found.append(projection)
    if any(_setting(other.layer) != _setting(found[0].layer) for other in found[1:]):
        return "its projections differ in recipe"
    return found


def bypassed(projections: Sequence[Projection]) -> list[tuple[str, Any]]:
    return [(found.name, module) for found in projections for module in found.bypassed]
