"""A model's tensors, whole and one at a time, however the model is spread over ranks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from transformer_fp8._parallel import all_gather
from transformer_fp8._scaling.saving import plain_name


def _is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_spread(model: nn.Module) -> bool:
    return any(
        _is_fsdp1(module)
        or isinstance(module, nn.parallel.DistributedDataParallel)
        or hasattr(module, "reshard")
        or any(hasattr(p, "placements") for p in module.parameters(recurse=False))
        for module in model.modules()
    )


def unwrapped(model: nn.Module) -> Any:
    """The module inside DDP, FSDP1 and torch.compile."""
    return [module for path, module in model.named_modules() if not plain_name(path)][-1]


def whole_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each state-dict key with its module, attribute and value, which lasts until the next one.

    FSDP2 gathers one tensor at a time, and FSDP1 one unit.
    """
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
    tied, seen = getattr(unwrapped(model), "all_tied_weights_keys", {}), set()
    units: list[tuple[str, Any]] = [("", model)]
    while units:
        path, unit = units.pop(0)
        gathered: Any = contextlib.nullcontext()
        if _is_fsdp1(unit):
            gathered = unit.summon_full_params(unit, recurse=False, writeback=False)
        with gathered:
            for prefix, module in _members(path, unit, units):
                for name, tensor in _own_tensors(module):
                    key = f"{plain_name(prefix)}.{name}".lstrip(".")
                    if not (key in tied and id(tensor) in seen):
                        yield key, module, name, _whole(tensor, key)
                    seen.add(id(tensor))


def _members(
    path: str, module: nn.Module, units: list[tuple[str, Any]]
) -> Iterator[tuple[str, nn.Module]]:
    """The modules of one FSDP1 unit. Those nested in it are left in `units`."""
    yield path, module
    for name, child in module._modules.items():
        inner = f"{path}.{name}".lstrip(".")
        if child is not None and _is_fsdp1(child):
            units.append((inner, child))
        elif child is not None:
            yield from _members(inner, child, units)


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [
        (name, tensor)
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    ]


def _whole(tensor: Tensor, key: str) -> Tensor:
    if tensor.is_meta:
        raise ValueError(f"{key} is on the meta device, so there is nothing to export")
    plain = all_gather.plain(tensor.detach())
    whole: Tensor = plain.full_tensor() if hasattr(plain, "placements") else plain
    return whole
