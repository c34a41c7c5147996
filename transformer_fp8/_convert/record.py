"""The one record that `convert` and `freeze` leave on a module, so that `revert` can undo them."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
from torch import nn

from transformer_fp8._core.models import note_model
from transformer_fp8.recipe import Recipe

_KEY = "_fp8_record"
LEFT_WIDE = "the checkpoint keeps it wide"


class Root:
    """Marks a whole model, and marks its copies too. Weak, so that the model is freed at once."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model: Any = weakref.ref(model) if model is not None else lambda: None
        if model is not None:
            note_model(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return Root, (self.model(),)


@dataclasses.dataclass(frozen=True)
class Record:
    """Pickles hold it. A new field needs a default, and no field may change its meaning."""

    # On a linear layer. One of our own has no `stock` class, and had `earlier_recipe`.
    converted: bool = False
    stock: Any = None
    ours: Any = None
    earlier_recipe: Recipe | None = None
    skipped: bool = False
    left_wide: bool = False  # beside layers that were published in FP8
    origin: tuple[str, str, torch.dtype] | None = None  # the file and key that it was rounded from
    # On a module with a fast path that we turned off: the attribute, and its old value.
    switch: tuple[str, Any] | None = None
    # On a module with a fused path. One with no `family` only shares the class of those that do.
    family: str | None = None
    unfused: Any = None
    fp8_eval: bool = True
    # On the model.
    fuse_asked: bool = False
    root: Root | None = None
    unguarded: Any = None  # unused, but older pickles of frozen models set it


_NOTHING = Record()


def of(module: nn.Module) -> Record:
    attributes = vars(module)
    if _KEY not in attributes and (fields := _take_version_1_markers(attributes)):
        attributes[_KEY] = Record(**fields)
    found: Record = attributes.get(_KEY, _NOTHING)
    return found


def update(module: nn.Module, **changes: Any) -> None:
    new = dataclasses.replace(of(module), **changes)
    vars(module)[_KEY] = new
    if new == _NOTHING:
        clear(module)


def clear(module: nn.Module) -> None:
    vars(module).pop(_KEY, None)


def fusion_was_asked(model: nn.Module) -> bool:
    return any(of(module).fuse_asked for module in model.modules())


def fusion_was_declined(model: nn.Module) -> bool:
    return any(of(module).root for module in model.modules()) and not fusion_was_asked(model)


def _take_version_1_markers(attributes: dict[str, Any]) -> dict[str, Any]:
    names = ("skipped", "switch", "family", "unfused", "fuse_asked")
    fields = {
        name: attributes.pop(f"_fp8_{name}") for name in names if f"_fp8_{name}" in attributes
    }
    if "_fp8_before" in attributes:
        stock, ours, recipe = attributes.pop("_fp8_before")
        fields.update(converted=True, stock=stock, ours=ours, earlier_recipe=recipe)
    return fields
