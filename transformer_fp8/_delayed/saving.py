"""Delayed state in checkpoints. docs/checkpoints.md gives the format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._core.models import plain_name
from transformer_fp8._core.specs import ROLES
from transformer_fp8._core.torch_internals import state_dict_metadata
from transformer_fp8._delayed import history
from transformer_fp8._delayed.state import DEFAULT_RECIPE, DelayedState
from transformer_fp8.recipe import DelayedScaling

VERSION = 1
_ROWS, _VERSION = "fp8_scaling", "fp8_scaling_version"


def _entry(rows: Tensor) -> dict[str, Tensor]:
    return {_ROWS: rows, _VERSION: torch.tensor(VERSION, device="cpu")}


def _checked(entry: Mapping[str, Any], state: DelayedState, name: str) -> Tensor:
    version = entry.get(_VERSION)
    if isinstance(version, Tensor) and version.numel() == 1:
        version = version.item()
    layer = f"the FP8 scaling state of layer '{name}'"
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{layer} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade transformer_fp8."
        )
    known = isinstance(version, int) and version == VERSION
    fault = history.fault_in(entry.get(_ROWS), state.products * ROLES)
    if fault or not known:
        raise ValueError(f"{layer} is damaged: {fault or f'its version is {version!r}'}")
    rows: Tensor = entry[_ROWS]
    return rows


def write_metadata(state: DelayedState, destination: Any, path: str) -> None:
    metadata = state_dict_metadata(destination)
    if metadata is None or state.rows is None:
        return
    rows = state.rows.clone(memory_format=torch.contiguous_format)
    state.snapshots[id(rows)] = rows
    for key in (path, plain_name(path)):
        own = metadata.setdefault(key, {})
        if _ROWS not in own:
            own.update(_entry(rows))


def read_metadata(state: DelayedState, metadata: Mapping[str, Any], path: str) -> None:
    if _ROWS in metadata or _VERSION in metadata:
        rows = _checked(metadata, state, path)
        # Resuming with DCP takes a state dict, fills it and ScalingState from disk, and hands it
        # back. Its metadata was not filled, and would undo what ScalingState has just loaded.
        if not rows.is_meta and id(rows) not in state.overruled:
            state.load(rows)


class ScalingState:
    """A model's delayed scales and their histories, as something to save beside its weights.

    `torch.save(model.state_dict())` keeps them already, in the state dict's metadata. safetensors
    and PyTorch's distributed checkpoints (DCP) drop that metadata, and need this. DCP takes it as a
    `Stateful`.

    Args:
        model: The model that holds the FP8 layers.
        recipe: The `DelayedScaling` whose `amax_history_len` the state has. It is needed for layers
            that get a recipe with another length than the default from `fp8_autocast`, and have not
            run yet.
    """

    def __init__(self, model: nn.Module, recipe: DelayedScaling | None = None) -> None:
        if recipe is not None and not isinstance(recipe, DelayedScaling):
            raise TypeError(f"recipe must be a DelayedScaling, not {recipe!r}")
        self._model, self._recipe = model, recipe

    def _layers(self) -> dict[str, DelayedState]:
        found: dict[str, DelayedState] = {}
        for path, module in self._model.named_modules():
            state = vars(module).get("_delayed")
            if isinstance(state, DelayedState) and not module._grouped:  # experts store no scale
                name = plain_name(path)
                found[path if name in found else name] = state
        return found

    def _rows(self, state: DelayedState) -> Tensor | None:
        if state.rows is not None:
            rows = state.rows.to("cpu", copy=True).contiguous()
            if self._recipe is None:
                return rows
            return history.resized(rows, self._recipe.amax_history_len)
        recipe = self._recipe or (DEFAULT_RECIPE if state.follows_contexts else state.recipe)
        if recipe is None:
            return None
        count = state.products * ROLES
        return history.blank_rows(count, recipe.amax_history_len, torch.device("cpu"))

    def state_dict(self) -> dict[str, Tensor]:
        """Copies the state of every layer.

        Returns:
            A flat dict of CPU tensors. Its keys and shapes are the same before the first forward
            pass as after it.
        """
        return {
            f"{name}.{key}".lstrip("."): value
            for name, state in self._layers().items()
            if (rows := self._rows(state)) is not None
            for key, value in _entry(rows).items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads all of a saved state or, if there is an error, none of it.

        Args:
            state_dict: What `state_dict` returned. A layer with no entry keeps what it has.

        Raises:
            ValueError: If a key matches no FP8 layer, or an entry is damaged or from a newer
                release.
        """
        layers = self._layers()
        entries: dict[str, dict[str, Any]] = {}
        for key, value in state_dict.items():
            name, _, field = key.rpartition(".")
            if name not in layers or field not in (_ROWS, _VERSION):
                raise ValueError(f"the scaling state's key '{key}' matches no FP8 layer")
            entries.setdefault(name, {})[field] = value
        checked = {name: _checked(entry, layers[name], name) for name, entry in entries.items()}
        for name, rows in checked.items():
            layers[name].load(rows)
            layers[name].overruled.update(layers[name].snapshots)
