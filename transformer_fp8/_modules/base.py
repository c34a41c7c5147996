"""What modules that hold a product share: precision, delayed state and a store of weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._core import codec
from transformer_fp8._core.attributes import derived
from transformer_fp8._core.devices import working_device
from transformer_fp8._core.specs import ROLES, TALLY_SIZE, CastSpec
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._delayed import meta, saving
from transformer_fp8._delayed.state import DelayedState
from transformer_fp8._modules import main_grad, parents, pickling
from transformer_fp8._precision.layer import Call, LayerPrecision
from transformer_fp8._weights import encoding, freezing
from transformer_fp8._weights.store import PlainStore, store_of
from transformer_fp8.recipe import Recipe, _check_recipe


class TeModule(nn.Module):
    """Accepts Transformer Engine's `_extra_state` keys. They hold pickles, so are never opened."""

    # False while the constructor runs, and in a converted layer, which resets as its stock class.
    _is_built = False

    def _leave_meta_device(self) -> None:
        """As in Transformer Engine, `reset_parameters` gives meta parameters their memory."""
        old = dict(self.named_parameters(recurse=False)) if self._is_built else {}
        if not any(parameter.is_meta for parameter in old.values()):
            return
        # Some may have been given a place already, by tying or by FSDP2's mesh.
        places = [p.device for p in old.values() if not p.is_meta]
        places += [p.device_mesh.device_type for p in old.values() if is_dtensor(p)]  # type: ignore[attr-defined]
        device = places[0] if places else working_device()
        self._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t, recurse=False)
        for name, parameter in self.named_parameters(recurse=False):
            if type(parameter) is nn.Parameter:
                vars(parameter).update(vars(old[name]))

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
    """The base class of the layers that hold a product."""

    # Class-level defaults: a converted module never ran our __init__.
    fuse_wgrad_accumulation = False
    _flipped = False  # the weight is stored as [in, out]
    _grouped = False  # it has a weight for each expert
    _lends_weights = False  # even frozen ones, to a parametrization
    _precision_kind = LayerPrecision
    _precision: LayerPrecision
    _delayed: DelayedState
    _store: PlainStore
    _tallies: list[Tensor]  # one for each tensor that it casts, while somebody watches the casts

    def _weight_names(self) -> list[list[str]]:
        """For each product, the parameters that are stacked to make its weight."""
        return [["weight"]]

    def _frozen_spec(self, recipe: Recipe | None) -> CastSpec:
        return encoding.stored_spec(recipe)

    def _finish_building(self, recipe: Recipe | None, name: str | None) -> None:
        self._start(recipe, name)
        if freezing.building.enabled:
            freezing.check_freezable(self, name or type(self).__name__, None)
            freezing.freeze(self, recipe or freezing.building.recipe, at_construction=True)
        self._is_built = True

    def _start(self, recipe: Recipe | None, name: str | None) -> None:
        _check_recipe(recipe, "recipe")
        shapes = [tuple(parameter.shape) for parameter in self.parameters(recurse=False)]
        self._start_with(DelayedState(len(self._weight_names()), f"{name}{shapes}"))
        self._precision.configure(recipe, None, fp8_eval=True)

    def _start_with(self, state: DelayedState) -> None:
        state.attach(self)
        self._delayed, self._precision = state, self._precision_kind(state)
        self._store, self._tallies = PlainStore(), []
        parents.watch()

    def _stop(self) -> None:
        """Before it gets its stock class back."""
        self._delayed.detach()
        del self._delayed, self._precision, self._store, self._tallies

    @property
    def recipe(self) -> Recipe | None:
        """The layer's own recipe. With one, it runs in FP8 outside any `fp8_autocast`."""
        return self._precision.recipe

    @derived
    def primary_weights_in_fp8(self) -> bool:
        """Whether the weights are frozen."""
        return self._store.rounded

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """A snapshot of the scales and histories. Writing to it changes nothing."""
        precision, state = self._precision, self._delayed
        recipe = precision.latest_recipe or precision.recipe
        return meta.fp8_meta(state, recipe, state.group or precision.group)

    def _start_tallies(self, device: torch.device) -> None:
        self._tallies = [
            torch.zeros(TALLY_SIZE, dtype=torch.float64, device=device)
            for _ in range(self._delayed.products * ROLES)
        ]

    def _product(
        self,
        call: Call,
        weights: list[Tensor],
        biases: list[Tensor],
        is_first_microbatch: bool | None = None,
        index: int = 0,
    ) -> tuple[Any, ...]:
        """The operator arguments for this module's product number `index`."""
        own = slice(index * ROLES, (index + 1) * ROLES)
        parts, cast, hint = self._store.operands(self, call, weights, index, is_first_microbatch)
        tallies = []
        if self._tallies and torch.is_grad_enabled():
            # An offloaded weight is used on another device than it rests on.
            if self._tallies[0].device != parts[0].device:
                self._start_tallies(parts[0].device)
            tallies = self._tallies[own]
        buffer, overwrite = None, bool(is_first_microbatch)
        if self.fuse_wgrad_accumulation and (buffer := main_grad.buffer_of(weights[0])) is not None:
            parts = [main_grad.reporting(parts[0], weights[0])]
            overwrite = overwrite or main_grad.is_overwritten(weights[0])
        return codec.product_arguments(
            call.plan,
            call.recording,
            weights=parts,
            biases=biases,
            records=call.records[own],
            tallies=tallies,
            cast=cast,
            hint=hint,
            main_grad=buffer,
            overwrite_main_grad=overwrite,
        )

    def _operator(self, operator: Any) -> Any:
        """What to call with the arguments of `_product`."""
        if self.fuse_wgrad_accumulation and any(
            main_grad.wants_report(getattr(self, names[0])) for names in self._weight_names()
        ):
            return functools.partial(main_grad.call_eagerly, operator)
        return operator

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if isinstance(param, nn.Parameter):
            param = store_of(self).registering(self, name, param)
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        store_of(self).buffer_registered(self, name)

    def __delattr__(self, name: str) -> None:
        store_of(self).removing(self, name)
        super().__delattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with self._store.converting(self, fn):
            super()._apply(fn, recurse)
        self._delayed.follow_owner()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return pickling.packed(self, super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, fields = pickling.unpacked(state)
        super().__setstate__(attributes)
        pickling.restore(self, fields)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._store.save(self, destination, prefix, keep_vars)
        saving.write_metadata(self._delayed, destination, prefix[:-1])

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *report: Any
    ) -> None:
        try:
            with self._store.loading(self, state_dict, prefix):
                super()._load_from_state_dict(state_dict, prefix, local_metadata, *report)
            self._delayed.follow_owner()
            saving.read_metadata(self._delayed, local_metadata, prefix[:-1])
        except ValueError as error:
            *_, error_messages = report
            error_messages.append(str(error))
