"""What modules that hold a product share: their scaling state, and the operator's arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8 import _plan
from transformer_fp8._extension import ops
from transformer_fp8._layers import frozen, frozen_loading
from transformer_fp8._parallel import all_gather
from transformer_fp8._scaling import meta, saving
from transformer_fp8._scaling.layer import Call, Scaling
from transformer_fp8._warnings import warn_once
from transformer_fp8.recipe import Recipe, _check_recipe


class TeModule(nn.Module):
    """Accepts Transformer Engine's `_extra_state` keys. They hold pickles, so are never opened."""

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *report: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *report)
        _, _, unexpected_keys, _ = report
        unexpected_keys[:] = [
            key
            for key in unexpected_keys
            if not (key.startswith(prefix) and key.rpartition(".")[2] == "_extra_state")
        ]


class Fp8Module(TeModule):
    # Class-level defaults: a converted module never ran our __init__.
    fuse_wgrad_accumulation = False
    _flipped = False  # the weight is stored as [in, out]
    _frozen_dtype: torch.dtype | None = None  # what a frozen weight would be widened to
    _scaling: Scaling

    def _weight_names(self) -> list[list[str]]:
        """For each product, the parameters that are stacked to make its weight."""
        return [["weight"]]

    def _finish_building(self, recipe: Recipe | None, name: str | None) -> None:
        self._start_scaling(recipe, name)
        if frozen.building.enabled:
            recipe = recipe or frozen.building.recipe
            frozen.freeze(self, frozen.uses_tiles(recipe), frozen.has_power_of_two(recipe))

    def _start_scaling(self, recipe: Recipe | None, name: str | None) -> None:
        _check_recipe(recipe, "recipe")
        shapes = [tuple(parameter.shape) for parameter in self.parameters(recurse=False)]
        self._scaling = Scaling(len(self._weight_names()), f"{name}{shapes}")
        self._scaling.recipe = recipe
        self._scaling.attach(self)

    @property
    def recipe(self) -> Recipe | None:
        """The layer's own recipe. With one, it runs in FP8 outside any `fp8_autocast`."""
        return self._scaling.recipe

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """A snapshot of the scales and histories. Writing to it changes nothing."""
        return meta.fp8_meta(self._scaling)

    def _product(
        self,
        call: Call,
        weights: list[Tensor],
        biases: list[Tensor],
        is_first_microbatch: bool | None = None,
        index: int = 0,
    ) -> tuple[Any, ...]:
        """The operator arguments for this module's product number `index`."""
        own = slice(index * _plan.OPERANDS, (index + 1) * _plan.OPERANDS)
        state = call.state[own]
        cast: list[Tensor] = []
        if self._frozen_dtype is not None:
            cast = frozen.operands(self, call.fields, weights, index)
        elif isinstance(weights[0], all_gather.GatheredWeight):
            if _plan.grain(call.fields, _plan.WEIGHT) != _plan.TENSOR:
                raise ValueError(
                    f"{self._scaling.latest_recipe} needs weights in high precision, but "
                    "fp8_all_gather=True sends FP8"
                )
            cast = [weights[0].codes, weights[0].record]
        elif self._scaling.gathers_fp8:
            _warn_not_sharded()
        elif is_first_microbatch is not None and not torch.compiler.is_compiling():
            cast = self._cached_cast(call, state, weights, is_first_microbatch, index)
        if self._scaling.tallies and torch.is_grad_enabled():
            state = state + self._scaling.tallies_on(weights[0].device)[own]
        main_grad = _main_grad(weights) if self.fuse_wgrad_accumulation else None
        plan = (*call.fields, int(bool(is_first_microbatch)))
        return plan, weights, biases, state, cast, main_grad

    def _cached_cast(
        self, call: Call, state: list[Tensor], weights: list[Tensor], refresh: bool, index: int
    ) -> list[Tensor]:
        if call.fields[_plan.PRECISIONS] == _plan.HIGH:
            return []
        cache = self._scaling.weight_casts
        stamp = (call.fields, [(w.data_ptr(), w.is_inference() or w._version) for w in weights])
        if refresh or index not in cache or cache[index][0] != stamp:
            parts = [weight.detach() for weight in weights]
            rule = _plan.rule(call.fields, _plan.WEIGHT)
            stored = state[_plan.WEIGHT] if state else None
            cast = ops.cast if call.fields[-1] == _plan.NOT_RECORDING else ops.cast_recording
            with torch.inference_mode(False):
                if grain := _plan.grain(call.fields, _plan.WEIGHT):
                    data, flipped, record, _, flipped_record = ops.cast_blocks(
                        parts, rule[0], grain, transposed=True
                    )
                else:
                    data, flipped, record, _ = cast(parts, rule, stored, transposed=True)
                    flipped_record = record
            cache[index] = (stamp, [data, record, flipped, flipped_record])
        return cache[index][1]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        is_frozen = self._frozen_dtype is not None
        with frozen.keeping_dtypes(self, fn) if is_frozen else contextlib.nullcontext():
            super()._apply(fn, recurse)
        self._scaling.weight_casts.clear()
        self._scaling.follow_owner()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._scaling.attach(self)
        if self._frozen_dtype is not None:
            frozen.restore_class(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._frozen_dtype is not None:
            frozen.warn_if_saving_pretrained()
        if self._scaling.gathers_fp8 and not keep_vars:
            destination[prefix + "weight"] = all_gather.plain(destination[prefix + "weight"])
        saving.write_metadata(self._scaling, destination, prefix[:-1])

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *report: Any
    ) -> None:
        try:
            frozen_loading.prepare_load(self, state_dict, prefix)
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *report)
            self._scaling.follow_owner()
            if self._frozen_dtype is not None:
                frozen.restore_class(self)
            saving.read_metadata(self._scaling, local_metadata, prefix[:-1])
        except ValueError as error:
            report[-1].append(str(error))


@torch.compiler.assume_constant_result
def _warn_not_sharded() -> bool:
    warn_once("fp8_all_gather=True does nothing for a weight that fully_shard does not manage.")
    return True


def _main_grad(weights: list[Tensor]) -> Tensor | None:
    if not (weights[0].requires_grad and torch.is_grad_enabled()):
        return None
    main_grad: Tensor | None = getattr(weights[0], "main_grad", None)
    if main_grad is None:
        raise AttributeError(
            "fuse_wgrad_accumulation=True needs a `main_grad` tensor on the weight"
        )
    return main_grad
