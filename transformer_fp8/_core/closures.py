"""Reading the closures that a tensor-parallel plan has left on a module, under Dynamo too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from transformer_fp8._core import models

Finding = TypeVar("Finding")


def variables(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def read(function: Any, reader: Callable[[Any], Finding]) -> Finding:
    """`reader(function)`. All functions of one code must have the same reader."""
    if not torch.compiler.is_compiling():
        return reader(function)
    # Dynamo cannot call a function once it has read its closure. So the closure is read outside
    # the trace, and the finding is left in an attribute, which Dynamo can read and guard on.
    _leave_note(function, reader)
    finding: Finding = function._fp8_note
    return finding


def _relatives(function: Any) -> Iterator[Any]:
    """Those that the same code has made for any module of a converted model."""
    for model in models.known_models():
        for module in model.modules():
            hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            for other in (*hooks, vars(module).get("forward")):
                if getattr(other, "__code__", None) is function.__code__:
                    yield other


@torch.compiler.assume_constant_result
def _leave_note(function: Any, reader: Callable[[Any], Any]) -> bool:
    """On its relatives too, or every block would fail the guards of the one before."""
    if not hasattr(function, "_fp8_note") or function._fp8_note != reader(function):
        for each in (function, *_relatives(function)):
            each._fp8_note = reader(each)
    return True
