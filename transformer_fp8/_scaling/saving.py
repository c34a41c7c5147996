"""Delayed state in checkpoints. docs/checkpoints.md gives the format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._plan import OPERANDS
from transformer_fp8._scaling import history
from transformer_fp8._scaling.layer import DEFAULT_RECIPE, Scaling
from transformer_fp8.recipe import DelayedScaling

VERSION = 1
_ROWS, _VERSION = "fp8_scaling", "fp8_scaling_version"
_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "module")


def plain_name(path: str) -> str:
    """A module's path without the wrappers of DDP, FSDP, checkpointing and torch.compile."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _entry(rows: Tensor) -> dict[str, Tensor]:
    # The rows alias the live state, as weights do. A standard resume hands a model its own
    # metadata back, and a copy would undo what ScalingState had just loaded.
    return {_ROWS: rows, _VERSION: torch.tensor(VERSION, device="cpu")}


def _checked(entry: Mapping[str, Any], scaling: Scaling, name: str) -> Tensor:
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
    fault = history.fault_in(entry.get(_ROWS), scaling.products * OPERANDS)
    if fault or not known:
        raise ValueError(f"{layer} is damaged: {fault or f'its version is {version!r}'}")
    rows: Tensor = entry[_ROWS]
    return rows


def write_metadata(scaling: Scaling, destination: Any, path: str) -> None:
    metadata = getattr(destination, "_metadata", None)
    if metadata is None or scaling.rows is None:
        return
    for key in (path, plain_name(path)):
        own = metadata.setdefault(key, {})
        if _ROWS not in own:
            own.update(_entry(scaling.rows))


def read_metadata(scaling: Scaling, metadata: Mapping[str, Any], path: str) -> None:
    if _ROWS in metadata or _VERSION in metadata:
        rows = _checked(metadata, scaling, path)
        if not rows.is_meta:
            scaling.load(rows)


class ScalingState:
    """A model's delayed state, for formats that drop a state dict's metadata (DCP, safetensors).

    It is a DCP `Stateful`. Layers that get their recipe from `fp8_autocast` and have not run yet
    need `recipe` to know their history's length, unless it is the default.
    """

    def __init__(self, model: nn.Module, recipe: DelayedScaling | None = None) -> None:
        if recipe is not None and not isinstance(recipe, DelayedScaling):
            raise TypeError(f"recipe must be a DelayedScaling, not {recipe!r}")
        self._model, self._recipe = model, recipe

    def _layers(self) -> dict[str, Scaling]:
        found: dict[str, Scaling] = {}
        for path, module in self._model.named_modules():
            if isinstance(scaling := vars(module).get("_scaling"), Scaling):
                name = plain_name(path)
                found[path if name in found else name] = scaling
        return found

    def state_dict(self) -> dict[str, Tensor]:
        """Flat, fixed-shape CPU tensors, present before the first forward pass."""
        state: dict[str, Tensor] = {}
        for name, scaling in self._layers().items():
            recipe = self._recipe or scaling.recipe or DEFAULT_RECIPE
            if scaling.rows is not None:
                rows = scaling.rows.to("cpu", copy=True).contiguous()
                if self._recipe is not None:
                    rows = history.resized(rows, self._recipe.amax_history_len)
            elif isinstance(recipe, DelayedScaling):
                count = scaling.products * OPERANDS
                rows = history.blank_rows(count, recipe.amax_history_len, torch.device("cpu"))
            else:
                continue
            state |= {f"{name}.{key}".lstrip("."): value for key, value in _entry(rows).items()}
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads all of it or, on an error, none. A layer with no entry keeps what it has."""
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
