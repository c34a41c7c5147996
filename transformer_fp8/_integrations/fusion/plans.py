"""Tensor-parallel plans, PyTorch's and transformers': which a fused path can stand in for."""

from __future__ import annotations

import types
from typing import Any, NamedTuple

from torch import nn

from transformer_fp8._core import closures, styles, torch_internals
from transformer_fp8._core.styles import Style

_TRANSFORMERS_HOME = "transformers.distributed.tensor_parallel"


class _Wrapper(NamedTuple):
    """transformers wraps the instance's forward, in a function that holds its style."""

    kind: str
    style: Style | None


def _as_style(theirs: Any, mesh: Any) -> Style | None:
    from torch.distributed.tensor import Shard

    kind = type(theirs).__name__
    if kind in ("ColwiseParallel", "RowwiseParallel"):
        layouts = theirs.input_layouts, theirs.output_layouts
        return Style(kind == "ColwiseParallel", mesh, *layouts, theirs.use_local_output)
    if kind == "PackedColwiseParallel" and theirs.use_local_output:
        return Style(True, mesh, theirs.input_layouts[0], Shard(-1), returns_local=True)
    return None


def _read_wrapper(wrapper: Any) -> _Wrapper | None:
    held = closures.variables(wrapper)
    inner, theirs = held.get("original_forward"), held.get("self")
    if (
        isinstance(inner, types.MethodType)
        and inner.__func__ is type(held.get("module")).forward  # type: ignore[union-attr]
        and type(theirs).__module__ == _TRANSFORMERS_HOME
    ):
        return _Wrapper(type(theirs).__name__, _as_style(theirs, held["mesh"]))
    return None


def _wrapper_of(module: Any) -> _Wrapper | None:
    if "forward" not in module.__dict__:
        return None
    forward = module.forward
    if isinstance(forward, types.FunctionType) and forward.__module__ == _TRANSFORMERS_HOME:
        return closures.read(forward, _read_wrapper)
    return None


def style_of(module: Any) -> Style | None:
    if not isinstance(module, nn.Linear):
        return None
    wrapper = _wrapper_of(module)
    style = styles.from_hooks(module) if wrapper is None else wrapper.style
    return style if style is not None and style.mesh.ndim == 1 else None


def is_watched(module: Any) -> bool:
    """By anything but its style."""
    if style_of(module) is None:
        return torch_internals.is_watched(module)
    if _wrapper_of(module) is None:
        return torch_internals.is_watched(module, harmless=1, harmless_before=1)
    return torch_internals.is_watched(module, may_be_wrapped=True)


def is_sequence_parallel(module: Any) -> bool:
    wrapper = _wrapper_of(module)
    if wrapper is None:
        return styles.is_sequence_parallel(module)
    return wrapper.kind == "SequenceParallel"
