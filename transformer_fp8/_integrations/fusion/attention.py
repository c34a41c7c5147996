"""An attention's own code, around projections that share one cast, and our rotary kernel."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._integrations.fusion import families, flow, placeholders, projections, rotary
from transformer_fp8._integrations.fusion.base import (
    CHANGED,
    Fused,
    Status,
    child,
    stand_in,
)
from transformer_fp8._integrations.fusion.branch import (
    ADAPTED_OUTPUT,
    Branch,
    adapted_output,
    obstacle,
    project,
)


class _Fusion(NamedTuple):
    forward: Any
    forward_with_rotary: Any
    argument: str
    inputs: tuple[str, ...]
    output: str | None


def _projected(module: Any, hidden: Tensor, output: Tensor, input: Any) -> Any:
    return output if input is hidden else module(input)


class FusedAttention(Fused):
    @classmethod
    def _recognise(cls, module: Any, stock: Any, family: str) -> _Fusion | None:
        layout = families.named(family).projections
        replaced = frozenset(name for name in (*layout.inputs, layout.output) if name is not None)
        found = flow.follow(stock.forward, flow.Value.UNREAD, frozenset(), replaced)
        if found is None:
            return None
        # Some branches of a forward, as for cross-attention, name children that this module lacks.
        readers = {name for name in found.receivers if child(module, name) is not None}
        if not readers or not readers <= set(layout.inputs):
            return None
        inputs = tuple(name for name in layout.inputs if name in readers)
        output = layout.output if layout.output and child(module, layout.output) else None
        twin = rotary.with_our_rotary(stock.forward)
        return _Fusion(stock.forward, twin, found.argument, inputs, output)

    def _fp8_branch(self) -> Branch | str:
        """Or why it cannot be fused."""
        found = projections.find(self, self._fp8_fusion.inputs)
        return found if isinstance(found, str) else Branch("attention", found)

    def _fp8_status(self) -> list[Status]:
        fusion: _Fusion = self._fp8_fusion
        if self._fp8_stock.forward is not fusion.forward:
            return [("attention", CHANGED)]
        statuses = [("attention", obstacle(self._fp8_branch()))]
        output = None if fusion.output is None else adapted_output(self, fusion.output)
        if output is not None:
            statuses.append((ADAPTED_OUTPUT, obstacle(output)))
        if rotary.has_rotary(fusion.forward):
            reason = None if fusion.forward_with_rotary else "it is of an unknown kind"
            if rotary.with_our_rotary(fusion.forward) is not fusion.forward_with_rotary:
                reason = CHANGED
            statuses.append(("rotary embedding", reason))
        return statuses

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._fp8_run(args, kwargs)

    def _fp8_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The hidden states may be a placeholder for a norm's output."""
        fusion: _Fusion = self._fp8_fusion
        forward, attention = self._fp8_stock.forward, self
        if self._fp8_is_on() and forward is fusion.forward:
            value = args[0] if args else kwargs.get(fusion.argument)
            replaced = self._fp8_projected(value)
            if replaced:  # the code reads only the shape, which the norm's input has too
                hidden = placeholders.input_of(value)
                args = (hidden, *args[1:]) if args else args
                kwargs = kwargs if args else {**kwargs, fusion.argument: hidden}
            if fusion.output is not None:
                replaced[fusion.output] = functools.partial(
                    project, self, fusion.output, self._fp8_switch
                )
            attention = stand_in(self, replaced)
            # A compiler fuses the stock function by itself.
            if fusion.forward_with_rotary is not None and not torch.compiler.is_compiling():
                forward = fusion.forward_with_rotary
        return placeholders.call(forward, attention, *args, **kwargs)

    def _fp8_projected(self, value: Any) -> dict[str, Any]:
        """Replacements for the input projections, or none if they must run by themselves."""
        branch, input = self._fp8_branch(), placeholders.input_of(value)
        if isinstance(branch, str) or not branch.takes(self._fp8_switch, value):
            return {}
        outputs = branch.run(value)
        return {
            projection.name: functools.partial(_projected, child(self, projection.name), input, out)
            for projection, out in zip(branch.inputs, outputs, strict=True)
        }
