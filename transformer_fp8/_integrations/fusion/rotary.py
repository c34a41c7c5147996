"""Our rotary kernel in the place of the function that an attention's code calls."""

from __future__ import annotations

import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core.extension import ops
from transformer_fp8._core.torch_internals import is_watched
from transformer_fp8._integrations.fusion import families, probes
from transformer_fp8._integrations.fusion.base import is_ordinary, under_autocast

_PROBE_WIDTH = 8


class _Layout(NamedTuple):
    """How a function is called: with some tensors to turn, then cos and sin, then options."""

    tensors: int
    options: dict[str, int]
    dimensions: str  # of each tensor: batch, heads, sequence and channels

    def to_bshd(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self.dimensions == "bhsd" else self.batched(x)

    def from_bshd(self, x: Tensor) -> Tensor:
        if self.dimensions == "shd":
            return x.squeeze(0)
        return x.transpose(1, 2) if self.dimensions == "bhsd" else x

    def batched(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0) if self.dimensions == "shd" else x


_LAYOUTS = (_Layout(2, {}, "bhsd"), _Layout(1, {"unsqueeze_dim": 2}, "bshd"), _Layout(2, {}, "shd"))


class _Form(NamedTuple):
    layout: _Layout
    interleaved: bool  # a channel turns with its neighbour, and not with one half a head away
    spread: bool  # only the first half of each table counts, with an entry for each pair
    partial: bool = False  # tables may be narrower than a head
    keeps_dtype: bool = False  # even if the tables have another

    def turn(self, *args: Tensor) -> Any:
        *tensors, cos, sin = args
        layout = self.layout
        tables = [layout.batched(table) for table in (cos, sin)]
        if self.spread:
            tables = [x[..., : x.shape[-1] // 2].repeat_interleave(2, -1) for x in tables]
        turned = [
            layout.from_bshd(ops.rotary_by_tables(layout.to_bshd(x), *tables, self.interleaved))
            for x in tensors
        ]
        return tuple(turned) if len(turned) > 1 else turned[0]

    def takes(self, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        layout = self.layout
        if len(args) != layout.tensors + 2 or options != layout.options:
            return False
        *tensors, cos, sin = args
        if not all(map(is_ordinary, args)) or cos.requires_grad or sin.requires_grad:
            return False
        if cos.shape != sin.shape or cos.dtype != sin.dtype:
            return False
        return all(self._fits(x, cos) for x in tensors)

    def _fits(self, x: Tensor, table: Tensor) -> bool:
        if x.dim() != len(self.layout.dimensions) or table.dim() != x.dim() - 1:
            return False
        batch, tokens, _, width = self.layout.to_bshd(x).shape
        tables, positions, turning = self.layout.batched(table).shape
        return (
            tables in (1, batch)
            and positions == tokens
            and turning % 2 == 0
            and (turning == width or (self.partial and 0 < turning < width))
            and (x.dtype == table.dtype or self.keeps_dtype or under_autocast(x))
        )


def _sample(layout: _Layout, turning: int) -> tuple[list[Tensor], list[Tensor]]:
    batch = 1 if layout.dimensions == "shd" else 2
    tensors = [probes.random(batch, 5, 3 + i, _PROBE_WIDTH) for i in range(layout.tensors)]
    tables = [probes.random(batch, 5, turning).squeeze(0) for _ in range(2)]
    return [layout.from_bshd(x) for x in tensors], tables


def _does(function: Callable[..., Any], form: _Form, turning: int) -> bool:
    tensors, tables = _sample(form.layout, turning)
    found = probes.behaviour(lambda *x: function(*x, *tables, **form.layout.options), tensors)
    return probes.agree(found, probes.behaviour(lambda *x: form.turn(*x, *tables), tensors))


def _keeps_dtype(function: Callable[..., Any], layout: _Layout) -> bool:
    tensors, tables = _sample(layout, _PROBE_WIDTH)
    narrow = [x.bfloat16() for x in tensors]
    found = probes.behaviour(lambda *x: function(*x, *tables, **layout.options), narrow)
    return found is not None and found[0].dtype == torch.bfloat16


def _form_of(function: Callable[..., Any]) -> _Form | None:
    pairings = ((False, False), (True, False), (True, True))
    with probes.isolated():
        for layout, pairing in itertools.product(_LAYOUTS, pairings):
            form = _Form(layout, *pairing)
            if _does(function, form, _PROBE_WIDTH):
                partial = _does(function, form, _PROBE_WIDTH // 2)
                return form._replace(partial=partial, keeps_dtype=_keeps_dtype(function, layout))
    return None


class _Globals(dict[str, Any]):
    """A module's globals as they are at each look-up, but for our own entries."""

    def __init__(self, original: dict[str, Any], **replaced: Any) -> None:
        # The interpreter reads names such as `__builtins__` without asking `__missing__`.
        super().__init__({k: v for k, v in original.items() if k.startswith("__")}, **replaced)
        self._original = original

    def __missing__(self, name: str) -> Any:
        return self._original[name]


def _with_globals(function: Any, scope: dict[str, Any]) -> Any:
    """A copy of the function, inside copies of its decorators. None if one hides its inside."""
    closure, inner = function.__closure__, getattr(function, "__wrapped__", None)
    if inner is not None:
        holds_inner = [cell.cell_contents is inner for cell in closure or ()]
        if not any(holds_inner) or (new_inner := _with_globals(inner, scope)) is None:
            return None
        cells = zip(closure, holds_inner, strict=True)
        closure = tuple(types.CellType(new_inner) if holds else cell for cell, holds in cells)
        scope = function.__globals__
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _called_in(forward: Any) -> tuple[dict[str, Any], str | None]:
    inner = inspect.unwrap(forward)
    called = (name for name in families.ROTARY_FUNCTIONS if name in inner.__code__.co_names)
    return inner.__globals__, next((name for name in called if name in inner.__globals__), None)


def has_rotary(forward: Any) -> bool:
    return _called_in(forward)[1] is not None


def with_our_rotary(forward: Any) -> Any:
    """A twin of an attention's forward that calls our kernel, or None. No module is patched."""
    scope, name = _called_in(forward)
    if name is None:
        return None
    # It may call any of these, such as `rotate_half`.
    functions = [item for item in scope.items() if inspect.isfunction(item[1])]
    return _twin(forward, name, (*functions, (name, scope[name])))


@functools.cache
def _twin(forward: Any, name: str, probed_with: tuple[tuple[str, Any], ...]) -> Any:
    scope, _ = _called_in(forward)
    if (form := _form_of(probes.unhooked(scope[name]))) is None:
        return None

    def rotary(*args: Any, **kwargs: Any) -> Any:
        is_unchanged = all(scope.get(key) is value for key, value in probed_with)
        if is_unchanged and not is_watched(scope[name]) and form.takes(args, kwargs):
            return form.turn(*args)
        return scope[name](*args, **kwargs)

    return _with_globals(forward, _Globals(scope, **{name: rotary}))
