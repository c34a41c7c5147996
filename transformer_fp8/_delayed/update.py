"""When delayed scales update, and which groups take part."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from transformer_fp8._core import steps
from transformer_fp8._core.models import joining_models
from transformer_fp8._core.torch_internals import live_groups
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._delayed import arena, ownership
from transformer_fp8._delayed.reduction import Reduction
from transformer_fp8._delayed.state import DelayedState, registry


class _Update:
    """One reduction for each group, then one kernel for each run of rows. Laid out once."""

    def __init__(
        self,
        shared: Iterable[DelayedState] = (),
        local: Iterable[DelayedState] = (),
        groups: Iterable[Any] = (),
    ) -> None:
        """`groups` are joined even if none of the `shared` layers belongs to them."""
        members: dict[Any, list[DelayedState]] = {group: [] for group in groups}
        shared = sorted(shared, key=lambda state: state.serial)
        for state in shared:
            if (group := _group_of(state)) is not None:
                members.setdefault(group, []).append(state)
        self._reductions = [
            Reduction(members[group], group)
            for group in sorted(members, key=lambda group: str(group.group_name))
            if _can_reduce(group, members[group])
        ]

        states = [*shared, *local]
        places: dict[arena.Pool, list[arena.Place]] = defaultdict(list)
        for state in states:
            if state.pool is not None:
                places[state.pool].append(state.place)
        self._runs = [
            (pool, pool.rows_at(run)) for pool in places for run in arena.merged(places[pool])
        ]
        self._states = [weakref.ref(state) for state in states]
        self._on_cuda = any(pool.device.type == "cuda" for pool in places)
        self.laid_out_for: object = None
        self.own_groups: weakref.WeakSet[Any] = weakref.WeakSet()  # of the optimizer's own layers

    @torch.no_grad()
    def run(self) -> None:
        states = [state for reference in self._states if (state := reference()) is not None]
        if self._on_cuda and torch.cuda.is_current_stream_capturing():
            _captured.append((self, [state.rows for state in states]))
        for reduction in self._reductions:
            reduction.run()
        for pool, rows in self._runs:
            pool.update(rows)
        for state in states:
            state.calls_since_update, state.calibrated = 0, False


# A CUDA graph writes to this memory at each replay, and we cannot know when the graph is gone.
_captured: list[object] = []
# The planned update of each optimizer. That of `update_scales` has the function itself as its key.
_updates: Any = WeakIdKeyDictionary()


def _group_of(state: DelayedState) -> Any:
    if state.recipe is None or not state.recipe.reduce_amax:
        return None
    group = state.live_group()
    if group is None and state.group is not None:
        warn_once(
            f"the fp8_group named {state.group!r} has been destroyed, so each rank keeps its own "
            "scales. To share them again, pass a live group to convert or fp8_autocast."
        )
    return group


def _can_reduce(group: Any, members: list[DelayedState]) -> bool:
    if group.size() == 1 or group not in live_groups():
        return False
    joining = {id(module) for model in joining_models() for module in model.modules()}
    if any(id(state.owner()) in joining for state in members):
        warn_once(
            "a rank that runs out of data under DistributedDataParallel.join cannot reduce amax, "
            "so each rank keeps its own scales. Training is still correct. To silence this, use "
            "DelayedScaling(reduce_amax=False)."
        )
        return False
    return True


def _layout() -> tuple[object, ...]:
    return registry.layout_version, *map(id, joining_models()), *map(weakref.ref, live_groups())


@torch.compiler.disable
def update_scales() -> None:
    """Updates the scales of every layer that uses `DelayedScaling`.

    An optimizer's step does this for you. Call it only in a loop with no `torch.optim` optimizer,
    or with `auto_update=False`. It reduces amax over the ranks, so all ranks of a group must call
    it together.
    """
    update = _updates.get(update_scales)
    if update is None or update.laid_out_for != _layout():
        states = registry.states()
        ownership.adopt_idle_layers(states)
        registry.used_groups.update(filter(None, map(_group_of, states)))
        update = _updates[update_scales] = _Update(states, groups=registry.used_groups)
        update.laid_out_for = _layout()
    update.run()
    ownership.forget_unclaimed(list(registry.unclaimed))


@torch.compiler.disable
def update_locally(states: Iterable[DelayedState]) -> None:
    _Update(local=states).run()


def follow_optimizers() -> None:
    steps.after_each_step(_after_step)


def _after_step(optimizer: Optimizer) -> None:
    def circumstances() -> tuple[object, ...]:
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        return _layout(), registry.ownership_version, sizes

    ownership.count_step(optimizer)
    update = _updates.get(optimizer)
    if update is None or update.laid_out_for != circumstances():
        update = _updates[optimizer] = _lay_out(optimizer)
        update.laid_out_for = circumstances()
    update.run()
    ownership.forget_unclaimed(update.own_groups)


def _lay_out(optimizer: Optimizer) -> _Update:
    def automatic(states: list[DelayedState]) -> list[DelayedState]:
        return [state for state in states if state.recipe is not None and state.recipe.auto_update]

    shared = ownership.claim(optimizer)
    ownership.adopt_idle_layers(shared)
    own_groups = list(filter(None, map(_group_of, automatic(shared))))
    unclaimed, local = ownership.unclaimed(), ownership.abandoned()
    groups = [group for group, serials in registry.unclaimed.items() if serials]
    for state in automatic(unclaimed):
        (shared if _group_of(state) in groups else local).append(state)
    update = _Update(automatic(shared), automatic(local), groups)
    update.own_groups.update(own_groups)
    return update
