"""One module's recipe and delayed state, and the plan for each of its calls."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transformer_fp8 import _plan
from transformer_fp8._scaling import arena, history, regions, update
from transformer_fp8._warnings import warn_once
from transformer_fp8.recipe import DelayedScaling, Recipe

DEFAULT_RECIPE = DelayedScaling()
_CALLS_BEFORE_WARNING = 200
_NO_CONTEXT = regions.Setting(enabled=True, calibrating=False, recipe=None, group=None)


class Call(NamedTuple):
    """`fields` is a plan less its last entry. `state` has a record for each operand, or none."""

    fields: tuple[int, ...]
    state: list[Tensor]


FP8_OFF = Call((*_plan.FP8_OFF, _plan.NOT_RECORDING), [])


class Scaling:
    """A plain attribute, not a buffer: `.to(dtype)`, DDP and `to_empty` would spoil a buffer."""

    def __init__(self, products: int, label: str) -> None:
        self.products = products
        self.label = label  # tells layers apart when ranks compare what they hold
        self.recipe: Recipe | None = None
        self.group: str | None = None
        self.fp8_eval = True
        self.gathers_fp8 = False
        self.rows: Tensor | None = None
        self._reset_transients()

    def _reset_transients(self) -> None:
        # What the rows are kept and reduced under: the layer's own choice, or a context's.
        self.bound_recipe: DelayedScaling | None = None
        self.bound_group: str | None = None
        self.pool: arena.Pool | None = None
        self.place = (0, 0)
        self.records: list[Tensor] = []
        self.log = regions.CallLog()
        self.latest_recipe: Recipe | None = None
        self.weight_casts: dict[int, tuple[object, list[Tensor]]] = {}
        self.tallies: list[Tensor] = []  # one for each operand, while somebody watches the casts
        self.calls_since_update = 0
        self._owner: weakref.ref[nn.Module] | None = None

    def __getstate__(self) -> dict[str, Any]:
        names = ("products", "label", "recipe", "group", "fp8_eval", "gathers_fp8")
        rows = None if self.rows is None else self.rows.clone()
        return {name: getattr(self, name) for name in names} | {"rows": rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_transients()

    def attach(self, owner: nn.Module) -> None:
        if self._owner is None:
            update.register(self)
            _unbound.add(self)
        self._owner = weakref.ref(owner)
        self.follow_owner()

    def parameters(self) -> list[nn.Parameter]:
        owner = None if self._owner is None else self._owner()
        return [] if owner is None else list(owner.parameters(recurse=False))

    def configure(self, recipe: Recipe | None, group: str | None, fp8_eval: bool) -> None:
        self.recipe, self.group, self.fp8_eval = recipe, group, fp8_eval
        if isinstance(recipe, DelayedScaling):
            self.bind(recipe, group, None)

    def follow_owner(self) -> None:
        """Allocates ahead of the first call, so that tracing and collectives find the state."""
        if self.bound_recipe is not None:
            self.bind(self.bound_recipe, self.bound_group, None)
        elif isinstance(self.recipe, DelayedScaling):
            self.bind(self.recipe, self.group, None)

    @torch.compiler.disable
    def bind(self, recipe: DelayedScaling, group: str | None, device: torch.device | None) -> None:
        """Moves the state, history included, into the pool for this recipe, group and device."""
        if (recipe, group) != (self.bound_recipe, self.bound_group):
            self.bound_recipe, self.bound_group = recipe, group
            _unbound.discard(self)
            update.layers_changed()
        if device is None:
            device = next((p.device for p in self.parameters()), torch.device("meta"))
            if device.type == "meta" and self.pool is not None:
                device = self.pool.device  # offloaded weights rest on the meta device
        if device.type == "meta" or (pool := arena.pool_for(device, recipe, group)) is self.pool:
            return
        count = self.products * _plan.OPERANDS
        with torch.inference_mode(False):
            old = history.blank_rows(count, 1, device) if self.rows is None else self.rows
            self.rows, self.place = pool.take(count)
            self.rows.copy_(history.resized(old, recipe.amax_history_len))
            starts = range(0, count * self.rows.stride(0), self.rows.stride(0))
            self.records = [arena.window(self.rows, at, _plan.RECORD_SIZE) for at in starts]
        self.pool = pool
        update.layers_changed()

    def load(self, rows: Tensor) -> None:
        # Adopted by some context and never run: the next one may want the whole history.
        if (
            self.rows is not None
            and rows.shape != self.rows.shape
            and not (self.recipe or self.log)
        ):
            self.bound_recipe, self.bound_group, self.pool, self.records = None, None, None, []
            _unbound.add(self)
            update.layers_changed()
        if self.rows is None or self.pool is None:
            self.rows = rows.detach().clone()
        else:
            self.rows.copy_(history.resized(rows, self.rows.shape[1] - _plan.RECORD_SIZE).clone())

    def adopt(self, recipe: Recipe | None, group: str | None) -> None:
        """Binds ahead of a first call that may never come, unless that would cut a history
        short."""
        recipe = recipe or self.recipe or DEFAULT_RECIPE
        if isinstance(recipe, DelayedScaling):
            width = _plan.RECORD_SIZE + recipe.amax_history_len
            if self.rows is None or self.rows.shape[1] <= width:
                self.bind(recipe, group or self.group, None)

    def start_tallies(self, device: torch.device) -> None:
        self.tallies = [
            torch.zeros(_plan.TALLY_SIZE, dtype=torch.float64, device=device)
            for _ in range(self.products * _plan.OPERANDS)
        ]

    def tallies_on(self, device: torch.device) -> list[Tensor]:
        """An offloaded weight is used on another device than it rests on."""
        if self.tallies[0].device != device:
            self.start_tallies(device)
        return self.tallies

    def plan(self, input: Tensor, training: bool) -> Call | None:
        """How this call runs. None means that FP8 is off."""
        compiling = torch.compiler.is_compiling()
        if compiling:
            _prepare_for_tracing()
        setting = regions.current() if compiling else self.log.setting_for_call()
        if setting is None:
            if self.recipe is None or not (training or self.fp8_eval):
                return None
            setting = _NO_CONTEXT
        elif not (setting.enabled or setting.calibrating):
            return None

        recipe = setting.recipe or self.recipe or DEFAULT_RECIPE
        if not compiling:
            self.latest_recipe = recipe
        if not isinstance(recipe, DelayedScaling):
            if setting.calibrating:
                warn_once(f"calibrating=True does nothing for {recipe}, which keeps no history.")
            return Call((*recipe._fields, _plan.NOT_RECORDING), []) if setting.enabled else None

        recording = _plan.TRAINING if torch.is_grad_enabled() else _plan.NOT_RECORDING
        if setting.calibrating:
            recording = _plan.CALIBRATING
        fields = (
            recipe._fields
            if setting.enabled
            else recipe._fields[: _plan.PRECISIONS] + _plan.ALL_HIGH
        )
        if input.is_meta:
            records = input.new_empty(self.products * _plan.OPERANDS, _plan.RECORD_SIZE).float()
            return Call((*fields, recording), list(records))

        # Evaluation and calibration, which one rank may do alone, leave the group as it is.
        group = setting.group or self.group
        if recording != _plan.TRAINING and self.bound_recipe is not None:
            group = self.bound_group
            recipe = recipe if setting.calibrating else self.bound_recipe
        if (
            not self.records
            or self.records[0].device != input.device
            or group != self.bound_group
            or (recipe is not self.bound_recipe and recipe != self.bound_recipe)
        ):
            self.bind(recipe, group, input.device)
        if recording == _plan.TRAINING and not compiling:
            self._count_training_call(recipe, group)
        return Call((*fields, recording), self.records)

    def _count_training_call(self, recipe: DelayedScaling, group: str | None) -> None:
        update.activate(recipe, group)
        self.calls_since_update += 1
        if self.calls_since_update == _CALLS_BEFORE_WARNING:
            warn_once(
                f"a layer made {_CALLS_BEFORE_WARNING} training calls with no scale update. Unless "
                "they all belong to one step, call update_scales() after each step."
            )


_unbound: weakref.WeakSet[Scaling] = weakref.WeakSet()


# torch.compile runs these two while it traces, and leaves them out of the graph.
@torch.compiler.assume_constant_result
def adopt_layers(recipe: Recipe | None, group: str | None, training: bool) -> bool:
    """Gives state to layers that have not run yet: on another rank they may be about to."""
    if isinstance(recipe, DelayedScaling) and group is not None and training:
        update.activate(recipe, group)
    if training or torch.compiler.is_compiling():
        for scaling in list(_unbound):
            if scaling.recipe is None or torch.compiler.is_compiling():
                scaling.adopt(recipe, group)
    return True


@torch.compiler.assume_constant_result
def _prepare_for_tracing() -> bool:
    regions.note_compiled_layer()
    setting = regions.current()
    for scaling in update.layers():
        if setting is not None and scaling.bound_recipe is None:
            scaling.adopt(setting.recipe, setting.group)
        scaling.follow_owner()
        if scaling.bound_recipe is not None and torch.is_grad_enabled():
            update.activate(scaling.bound_recipe, scaling.bound_group)
    return True
