"""Which layers a name glob, or the `skip` option, stands for."""

from __future__ import annotations

import glob as globbing
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from transformer_fp8._core.warnings import warn

Skip = str | Iterable[str] | Callable[[str, nn.Module], bool]
Layers = Sequence[tuple[str, nn.Module, str | None]]  # as `selection.linear_layers` gives them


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
        raise TypeError(f"skip must be name globs or a predicate, not {skip!r:.80}")
    if callable(skip):
        return {id(module) for name, module, _ in layers if skip(name, module)}
    found = set()
    for glob in [skip] if isinstance(skip, str) else skip:
        found |= covered(glob, layers, "skip")
    return found


def for_only(name: str, names: Iterable[str]) -> str:
    """A glob that covers this layer and no other of `names`.

    It has no leading dot unless it needs one, so it still fits once PEFT has wrapped the model.
    """
    is_part_of_another = any(other != name and f".{name}." in f".{other}." for other in names)
    return ("." if is_part_of_another or not name else "") + globbing.escape(name)
