"""A layer's own recipe, and how each of its calls runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core import codec, torch_internals
from transformer_fp8._core.specs import RECORD_SIZE, ROLES, CastSpec, Plan, Precision, Recording
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._delayed import update
from transformer_fp8._delayed.state import DEFAULT_RECIPE, DelayedState
from transformer_fp8._precision import recomputation, regions, tracing
from transformer_fp8.recipe import DelayedScaling, Recipe

_NO_CONTEXT = regions.Setting(enabled=True, calibrating=False, recipe=None, group=None)


class Call(NamedTuple):
    recipe: Recipe | None
    plan: Plan
    recording: Recording
    records: list[Tensor]  # of delayed state: one for each tensor that the layer casts, or none


_ALL_HIGH = Plan(CastSpec(), CastSpec(), CastSpec(), Precision.HIGH, Precision.HIGH, Precision.HIGH)
FP8_OFF = Call(None, codec.encoded(_ALL_HIGH), Recording.OFF, [])


class LayerPrecision:
    def __init__(self, state: DelayedState) -> None:
        self.state = state
        self.recipe: Recipe | None = None
        self.group: str | None = None
        self.fp8_eval = True
        self.latest_recipe: Recipe | None = None
        self.log = recomputation.CallLog()

    def configure(self, recipe: Recipe | None, group: str | None, fp8_eval: bool) -> None:
        self.recipe, self.group, self.fp8_eval = recipe, group, fp8_eval
        self.state.follows_contexts = recipe is None
        self.state.pin_group(group)
        # Ahead of the first call, so that tracing and collectives find the state.
        if isinstance(recipe, DelayedScaling):
            self._bind(recipe, group, None)
        elif self.state.recipe is not None:
            self.state.unbind()

    @torch.compiler.disable
    def _bind(self, recipe: DelayedScaling, group: str | None, device: torch.device | None) -> None:
        update.follow_optimizers()
        self.state.bind(recipe, group, device)
        self.state.provisional = False

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Calls made inside leave no trace."""
        log, latest_recipe, self.log = self.log, self.latest_recipe, recomputation.CallLog()
        try:
            with self.state.preserved():
                yield
        finally:
            self.log, self.latest_recipe = log, latest_recipe

    def is_off(self, training: bool) -> bool:
        setting = regions.current()
        if setting is None:
            return self.recipe is None or not (training or self.fp8_eval)
        return not (setting.enabled or setting.calibrating)

    def call(self, input: Tensor, training: bool) -> Call | None:
        """How this call runs. None means that FP8 is off."""
        compiling = torch.compiler.is_compiling()
        if (setting := self._setting(training, compiling)) is None:
            return None
        recipe = setting.recipe or self.recipe or DEFAULT_RECIPE
        if not compiling:
            self.latest_recipe = recipe
        return self._call(recipe, setting, input, compiling)

    def _setting(self, training: bool, compiling: bool) -> regions.Setting | None:
        if compiling:
            tracing.prepare_layer(None if self.recipe is None else self.recipe._plan.encoded)
        setting = regions.current() if compiling else self.log.setting_for_call(regions.innermost())
        if setting is None:
            return _NO_CONTEXT if self.recipe is not None and (training or self.fp8_eval) else None
        return setting if setting.enabled or setting.calibrating else None

    def _call(
        self, recipe: Recipe, setting: regions.Setting, input: Tensor, compiling: bool
    ) -> Call | None:
        if isinstance(recipe, DelayedScaling):
            return self._delayed_call(recipe, setting, input, compiling)
        if setting.calibrating:
            warn_once(f"calibrating=True does nothing for {recipe}, which keeps no history.")
        return Call(recipe, recipe._plan, Recording.OFF, []) if setting.enabled else None

    def _delayed_call(
        self, recipe: DelayedScaling, setting: regions.Setting, input: Tensor, compiling: bool
    ) -> Call:
        state = self.state
        plan = recipe._plan if setting.enabled else recipe._calibration_plan
        recording = Recording.TRAINING if torch.is_grad_enabled() else Recording.OFF
        if setting.calibrating:
            recording = Recording.CALIBRATING
        if input.is_meta or (not compiling and torch_internals.making_fake_tensors()):
            records = input.new_empty(state.products * ROLES, RECORD_SIZE, dtype=torch.float32)
            return Call(recipe, plan, recording, list(records))

        # Evaluation and calibration, which one rank may do alone, leave the group as it is.
        kept, group = recipe, setting.group or self.group
        if recording is not Recording.TRAINING and state.recipe is not None:
            kept = recipe if setting.calibrating else state.recipe
            group = state.group
        if (
            not state.records
            or state.records[0].device != input.device
            or group != state.group
            or (kept is not state.recipe and kept != state.recipe)
        ):
            self._bind(kept, group, input.device)
        if not compiling:
            if recording is Recording.TRAINING:
                state.count_training_call()
            elif recording is Recording.CALIBRATING:
                state.calibrated = True
        return Call(recipe, plan, recording, state.records)


class ExpertPrecision(LayerPrecision):
    """Experts measure every scale, under every recipe. So they take no part in any update."""

    def __init__(self, state: DelayedState) -> None:
        super().__init__(state)
        state.detach()

    def configure(self, recipe: Recipe | None, group: str | None, fp8_eval: bool) -> None:
        self.recipe, self.group, self.fp8_eval = recipe, group, fp8_eval

    def _call(
        self, recipe: Recipe, setting: regions.Setting, input: Tensor, compiling: bool
    ) -> Call | None:
        if not setting.enabled:
            return None
        return Call(recipe, recipe._row_experts_plan, Recording.OFF, [])
