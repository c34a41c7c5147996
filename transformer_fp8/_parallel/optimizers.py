"""Gives an optimizer's state for a split parameter the parameter's form in state dicts."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from transformer_fp8._core.steps import parameters_of
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._parallel.shards import Cut, Shard, part_from

_layers: weakref.WeakSet[Any] = weakref.WeakSet()
# Each optimizer that has stepped, and how many parameters it had then.
_seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
# For those with split parameters: each one's layer and name, by its id. FSDP2 swaps a layer's
# parameters while it runs, so they are matched at a step.
_owners: weakref.WeakKeyDictionary[Optimizer, dict[int, tuple[Any, str]]] = (
    weakref.WeakKeyDictionary()
)


def watch(layer: Any) -> None:
    _layers.add(layer)
    _install()


@functools.cache
def _install() -> None:
    """Before a step, since DCP's helpers give a new optimizer its state by making one."""
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *_: object) -> None:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if _seen.get(optimizer) == count:
        return
    track_optimizer(optimizer)
    _seen[optimizer] = count


def track_optimizer(optimizer: Optimizer) -> None:
    """Makes an optimizer's state dict give the moments of split weights their whole shape.

    The optimizer's first step does this too. So call it only if you save an optimizer that has
    state before then, such as Adagrad or one that was loaded.

    Args:
        optimizer: An optimizer that trains tensor-parallel layers.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"track_optimizer takes an optimizer, not a {type(optimizer).__name__}")
    held = set(map(id, parameters_of(optimizer)))
    owners = {
        id(getattr(layer, name)): (layer, name)
        for layer in _layers
        for name in layer._cuts()
        if id(getattr(layer, name)) in held
    }
    if not owners:
        return
    for layer, name in owners.values():
        if is_dtensor(parameter := getattr(layer, name)):
            layer._check_apart(parameter.device_mesh.mesh.flatten().tolist(), "FSDP's mesh")
    if optimizer not in _owners:
        optimizer.register_state_dict_post_hook(functools.partial(_rewritten, _as_shard))
        optimizer.register_load_state_dict_pre_hook(functools.partial(_rewritten, part_from))
    _owners[optimizer] = owners
    # What was loaded before the first step met no hook.
    for parameter, cut in _split_parameters(optimizer):
        state = optimizer.state.get(parameter, {})
        state.update({key: part_from(value, parameter, cut, key) for key, value in state.items()})


def split_parameters(optimizer: Optimizer) -> Container[int]:
    """The ids of those whose state its state dicts rewrite."""
    return _owners.get(optimizer, {})


def _split_parameters(optimizer: Optimizer) -> Iterator[tuple[Tensor, Cut]]:
    owners = _owners[optimizer]
    for parameter in parameters_of(optimizer):
        if id(parameter) in owners:
            layer, name = owners[id(parameter)]
            yield parameter, layer._cuts()[name]


def _rewritten(
    rewrite: Callable[[Any, Tensor, Cut, str], Any], optimizer: Optimizer, saved: dict[str, Any]
) -> dict[str, Any]:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    key_of = dict(zip(map(id, parameters_of(optimizer)), keys, strict=False))
    state = dict(saved["state"])
    for parameter, cut in _split_parameters(optimizer):
        if (key := key_of.get(id(parameter))) in state:
            state[key] = {
                name: rewrite(value, parameter, cut, name) for name, value in state[key].items()
            }
    return {**saved, "state": state}


def _as_shard(value: Any, parameter: Tensor, cut: Cut, name: str) -> Any:
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    if value.shape == parameter.shape:
        return Shard(value, cut)
    warn_once(
        f"the optimizer's {name!r} of a tensor-parallel weight has shape {tuple(value.shape)}, not "
        "the weight's, so DCP would keep only one rank's. Save this optimizer on each rank."
    )
    return value
