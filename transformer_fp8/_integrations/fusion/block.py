"""A block's own code, in which each norm is left to the fused branch that follows it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from transformer_fp8._core import torch_internals
from transformer_fp8._core.styles import Style
from transformer_fp8._integrations.fusion import families, flow, norm, placeholders, plans, sharding
from transformer_fp8._integrations.fusion.attention import FusedAttention
from transformer_fp8._integrations.fusion.base import (
    CHANGED,
    Fused,
    Status,
    child,
    is_ordinary,
    is_patched,
    stand_in,
    watcher,
)
from transformer_fp8._integrations.fusion.mlp import FusedMLP
from transformer_fp8._integrations.fusion.placeholders import Normed, Stream

_APART = "sequence parallelism gathers the tokens between them"


class _Branch(NamedTuple):
    part: str  # for `summary`
    norm: str
    reader: str


class _Fusion(NamedTuple):
    forward: Any
    flow: flow.Flow
    branches: tuple[_Branch, ...]


def _capturing_hooks(module: Any) -> list[Any]:
    """`output_hidden_states=True` leaves these for good. They only read, so we can call them."""
    hooks = torch_internals.forward_hooks(module)
    return [hook for hook in hooks if getattr(hook, "__name__", "") == "output_capturing_hook"]


def _deferred(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In the place of a norm."""
    if len(args) == 1 and not kwargs:
        step = norm.as_step(module, placeholders.real(args[0]))
        if step is not None:
            return Normed(module, step, args[0])
    return placeholders.call(module, *args, **kwargs)


def _fused_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In the place of a fused attention or MLP."""
    if isinstance(module, FusedMLP) and kwargs:
        return placeholders.call(module, *args, **kwargs)
    output = module._fp8_run(args, kwargs)
    for hook in _capturing_hooks(module):
        hook(module, args, output)
    return output


class FusedBranches(Fused):
    @classmethod
    def _recognise(cls, module: Any, stock: Any, family: str) -> _Fusion | None:
        row = families.named(family)
        assert row.attention_norm is not None
        assert row.mlp_norm is not None
        branches = (
            _Branch("norm into attention", row.attention_norm, row.attention),
            _Branch("norm into MLP", row.mlp_norm, row.mlp),
        )
        norms = frozenset(branch.norm for branch in branches)
        found = flow.follow(stock.forward, flow.Value.STREAM, norms, frozenset())
        return None if found is None else _Fusion(stock.forward, found, branches)

    def _fp8_branches(self) -> list[_Branch]:
        """Those whose reader has a fused path."""
        readers = [(branch, child(self, branch.reader)) for branch in self._fp8_fusion.branches]
        return [
            branch
            for branch, reader in readers
            if isinstance(reader, (FusedAttention, FusedMLP)) and reader._fp8_fusion is not None
        ]

    def _fp8_watcher(self, branch: _Branch) -> str | None:
        reader = child(self, branch.reader)
        harmless = len(_capturing_hooks(reader)) if isinstance(reader, FusedAttention) else 0
        if torch_internals.is_watched(reader, harmless):
            return f"{branch.reader} has hooks"
        if is_patched(reader):
            return f"the forward of {branch.reader} has been replaced"
        return watcher([(branch.norm, child(self, branch.norm))])

    def _fp8_style(self, branch: _Branch) -> Style | None:
        found = child(self, branch.reader)._fp8_branch()
        return None if isinstance(found, str) else found.style()

    def _fp8_is_apart(self, branch: _Branch) -> bool:
        style = self._fp8_style(branch)
        if style is not None and not style.input_layout.is_replicate():
            return True
        return plans.is_sequence_parallel(child(self, branch.norm))

    def _fp8_defers_norm(self, branch: _Branch) -> bool:
        hooks = self._fp8_watcher(branch)
        if hooks and self._fp8_style(branch) is not None and not self._fp8_is_apart(branch):
            sharding.warn_of_hooks(branch.part, hooks)
        return self._fp8_switch.held(branch.part, hooks is None)

    def _fp8_status(self) -> list[Status]:
        if self._fp8_stock.forward is not self._fp8_fusion.forward:
            return [("block", CHANGED)]
        statuses: list[Status] = []
        for branch in self._fp8_branches():
            if not norm.is_standard(child(self, branch.norm)):
                statuses.append((branch.part, f"{branch.norm} is not a standard norm"))
            elif child(self, branch.reader)._fp8_status()[0][1] is None:
                reason = _APART if self._fp8_is_apart(branch) else self._fp8_watcher(branch)
                statuses.append((branch.part, reason))
        return statuses

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fusion: _Fusion = self._fp8_fusion
        stock = self._fp8_stock.forward
        if not (self._fp8_is_on() and stock is fusion.forward):
            return stock(self, *args, **kwargs)
        replaced = {
            name: functools.partial(placeholders.call, child(self, name))
            for name in fusion.flow.receivers
            if child(self, name) is not None
        }
        for branch in self._fp8_branches():
            if self._fp8_defers_norm(branch):
                replaced[branch.norm] = functools.partial(_deferred, child(self, branch.norm))
                replaced[branch.reader] = functools.partial(_fused_call, child(self, branch.reader))
        # A compiler fuses the skip connection's gradient by itself.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            if args and is_ordinary(args[0]):
                args = (Stream(args[0]), *args[1:])
            elif is_ordinary(kwargs.get(fusion.flow.argument)):
                kwargs[fusion.flow.argument] = Stream(kwargs[fusion.flow.argument])
        output = stock(stand_in(self, replaced), *args, **kwargs)
        if type(output) is tuple:
            return tuple(placeholders.real(item) for item in output)
        return placeholders.real(output)
