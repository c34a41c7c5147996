"""Which layers a name glob, or the `skip` option, stands for."""

from __future__ import annotations

import glob as globbing
import re
from collections.abc import Callable, Container, Iterable, Sequence
from fnmatch import fnmatchcase
from numbers import Number
from typing import Any

from torch import nn

from transformer_fp8._core.warnings import warn
from transformer_fp8._modules.base import Fp8Module

Skip = str | Iterable[str] | Callable[[str, nn.Module], bool]
Layers = Sequence[tuple[str, nn.Module, str | None]]  # as `selection.linear_layers` gives them

_PEFT_PREFIX = "base_model.model."
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")


def covered(glob: object, layers: Layers, option: str) -> set[int]:
    """A glob covers a layer if it matches the layer's name, its end, or one of its parents'.

    With a leading dot it must match from the start of the name. Returns the layers' ids.
    """
    if not isinstance(glob, str):
        raise TypeError(f"{option} must hold name globs, not {glob!r}")
    pattern = f"{glob}.*" if glob.startswith(".") else f"*.{glob}.*"
    matches = {id(module) for name, module, _ in layers if fnmatchcase(f".{name}.", pattern)}
    if not matches:
        warn(f"{option}={glob!r} matches no linear layer.", stacklevel=4)
    return matches


def skipped(skip: Skip, layers: Layers) -> set[int]:
    if isinstance(skip, nn.Module) or not (callable(skip) or isinstance(skip, Iterable)):
        shown = repr(skip) if isinstance(skip, Number | None) else f"a {type(skip).__name__}"
        raise TypeError(
            f"skip must be name globs or a predicate, not {shown}. For a share of the work, pass "
            "sensitivity(model, **batch).skip(share)."
        )
    if callable(skip):
        return {id(module) for name, module, _ in layers if skip(name, module)}
    found = set()
    for glob in [skip] if isinstance(skip, str) else skip:
        found |= covered(glob, layers, "skip")
    return found


def warn_of_own_recipes(layers: Layers, skipped: Container[int]) -> None:
    """For after they have been restored."""
    for name, module, _ in layers:
        is_ours = id(module) in skipped and isinstance(module, Fp8Module)
        recipe: Any = module.recipe if is_ours else None
        if recipe is not None and not all(recipe._high_products):
            warn(
                f"{name or 'the model'} is in skip, but was built with {recipe}, and keeps that. "
                "Build it with no recipe, and let convert give it one.",
                stacklevel=3,
            )
            return


def without_adapters(name: str) -> str:
    """A layer's name as it was before PEFT wrapped that layer."""
    return _PEFT_WRAPPERS.sub("", name)


def for_only(name: str, names: Iterable[str]) -> str:
    """A glob that covers this layer and no other of `names`.

    If it can, it leaves out the leading dot and what PEFT adds, so that it fits the model both with
    and without adapters.
    """
    short = without_adapters(name).removeprefix(_PEFT_PREFIX)
    if short and not any(other != name and f".{short}." in f".{other}." for other in names):
        return globbing.escape(short)
    return f".{globbing.escape(name)}"
