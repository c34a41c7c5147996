"""What a tensor-parallel style does around a layer, read from the hooks that PyTorch left on it.

The style itself is not kept anywhere, so this relies on private names. A hook that is not
recognised is somebody else's, and gets called.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import nn

from transformer_fp8._core import closures

_HOOKS_HOME = "torch.distributed.tensor._api"
_STYLES_HOME = "torch.distributed.tensor.parallel.style"


class Style(NamedTuple):
    """A linear layer's. A column-wise one splits its outputs, and a row-wise one its inputs."""

    is_columnwise: bool
    mesh: Any
    input_layout: Any  # what a plain tensor is taken for
    output_layout: Any
    returns_local: bool  # a plain tensor, and not a DTensor


class _Hook(NamedTuple):
    method: str  # of a stock style
    mesh: Any
    settings: tuple[Any, ...]


def _read_hook(hook: Any) -> _Hook | None:
    held = closures.variables(hook)
    call = held.get("input_fn", held.get("output_fn"))
    if isinstance(call, functools.partial) and call.func.__module__ == _STYLES_HOME:
        return _Hook(call.func.__qualname__, held["device_mesh"], call.args)
    return None


def _calling(hooks: Any, method: str) -> _Hook | None:
    for hook in hooks.values():
        if getattr(hook, "__module__", None) == _HOOKS_HOME:
            found = closures.read(hook, _read_hook)
            if found is not None and found.method == method:
                return found
    return None


def from_hooks(module: nn.Module) -> Style | None:
    """That of `ColwiseParallel` or `RowwiseParallel`: one hook before the call, and one after."""
    if not module._forward_pre_hooks:
        return None
    for kind in ("ColwiseParallel", "RowwiseParallel"):
        before = _calling(module._forward_pre_hooks, f"{kind}._prepare_input_fn")
        after = _calling(module._forward_hooks, f"{kind}._prepare_output_fn")
        if before is not None and after is not None:
            (input_layout,), _ = before.settings
            (output_layout,), returns_local = after.settings
            is_columnwise = kind == "ColwiseParallel"
            return Style(is_columnwise, before.mesh, input_layout, output_layout, returns_local)
    return None


def is_sequence_parallel(module: nn.Module) -> bool:
    return _calling(module._forward_pre_hooks, "SequenceParallel._prepare_input_fn") is not None
