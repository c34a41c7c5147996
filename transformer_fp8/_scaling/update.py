"""When delayed scales update, and which groups take part."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from transformer_fp8._scaling import arena, regions
from transformer_fp8._scaling.groups import find_group
from transformer_fp8._scaling.reduction import Reduction
from transformer_fp8.recipe import DelayedScaling

if TYPE_CHECKING:
    from transformer_fp8._scaling.layer import Scaling

# In order of construction, which is how ranks agree on which layer is which.
_layers: weakref.WeakValueDictionary[int, Scaling] = weakref.WeakValueDictionary()
_serials = itertools.count()
_layout_version = 0

# (group, auto_update) pairs that have trained. One stays for as long as its group lives: if it left
# with its last layer, the timing of garbage collection could leave one rank waiting for another.
_active: set[tuple[str | None, bool]] = set()
_reductions: weakref.WeakKeyDictionary[Any, dict[bool, Reduction]] = weakref.WeakKeyDictionary()


def register(scaling: Scaling) -> None:
    _layers[next(_serials)] = scaling
    weakref.finalize(scaling, layers_changed)


def unregister(scaling: Scaling) -> None:
    for serial in [serial for serial, known in _layers.items() if known is scaling]:
        del _layers[serial]
    layers_changed()


def layers() -> list[Scaling]:
    return list(_layers.values())


def layers_changed() -> None:
    global _layout_version
    _layout_version += 1


def activate(recipe: DelayedScaling, group: str | None) -> None:
    if recipe.reduce_amax:
        _active.add((group, recipe.auto_update))


def update_scales() -> None:
    """Reduces amax and updates every delayed scale now. All ranks of a group must call it.

    Needed only in a loop with no `torch.optim` optimizer, or with `auto_update=False`.
    """
    for scaling in layers():
        if scaling.bound_recipe is not None:
            activate(scaling.bound_recipe, scaling.bound_group)
    _update(everything=True, reduce=True)


def update_locally() -> None:
    _update(everything=True, reduce=False)


@torch.compiler.disable
def _update(*, everything: bool, reduce: bool) -> None:
    with torch.no_grad():
        if reduce:
            _reduce(everything)
        for pool in arena.pools():
            if everything or pool.recipe.auto_update:
                pool.update()
    for scaling in layers():
        if scaling.bound_recipe is not None and (everything or scaling.bound_recipe.auto_update):
            scaling.calls_since_update = 0


def _reduce(everything: bool) -> None:
    # None and the default group's own name are one group.
    groups = set()
    for name, auto_update in list(_active):
        if (group := find_group(name)) is None:
            _active.discard((name, auto_update))
        elif group.size() > 1 and (everything or auto_update):
            groups.add(group)
    for group in sorted(groups, key=lambda group: str(group.group_name)):
        known = _reductions.setdefault(group, {})
        reduction = known.setdefault(everything, Reduction())
        if reduction.version != _layout_version:
            names = {group.group_name, *([None] if group is find_group(None) else [])}
            members = [
                scaling
                for scaling in layers()
                if (recipe := scaling.bound_recipe) is not None
                and scaling.bound_group in names
                and recipe.reduce_amax
                and (everything or recipe.auto_update)
            ]
            reduction.lay_out(members, group, _layout_version)
        reduction.run(group)


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if _layers or _active:
        _update_for(optimizer)


@torch.compiler.disable
def _update_for(optimizer: torch.optim.Optimizer) -> None:
    if regions.in_backward():
        return
    # Fused optimizers change a weight without changing its version.
    for scaling in layers():
        scaling.weight_casts.clear()
    # A rank on which no FP8 layer has run must still join the ranks on which one has.
    if find_group(None) is not None:
        waiting = [
            (scaling, recipe)
            for scaling in layers()
            if (recipe := scaling.bound_recipe) is not None
            and recipe.reduce_amax
            and (scaling.bound_group, recipe.auto_update) not in _active
        ]
        stepped = {id(p) for group in optimizer.param_groups if waiting for p in group["params"]}
        for scaling, recipe in waiting:
            if any(id(parameter) in stepped for parameter in scaling.parameters()):
                activate(recipe, scaling.bound_group)
    _update(everything=False, reduce=True)


register_optimizer_step_post_hook(_after_optimizer_step)
