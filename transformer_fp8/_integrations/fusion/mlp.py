"""An MLP as one operator, whose activation is computed inside a cast."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from transformer_fp8._core.activations import IN_PYTORCH
from transformer_fp8._integrations.fusion import families, flow, placeholders, probes, projections
from transformer_fp8._integrations.fusion.base import (
    CHANGED,
    Fused,
    Settings,
    Status,
    child,
    settings_of,
    still_has,
)
from transformer_fp8._integrations.fusion.branch import Branch, obstacle
from transformer_fp8._integrations.fusion.families import MlpLayout

_PROBE_WIDTH = 16


class _Fusion(NamedTuple):
    layout: MlpLayout
    activation: str
    method: Any
    # The activation, and the modules between this one and its layers: path, object, forward.
    bypassed: tuple[tuple[str, Any, Any], ...]
    activation_settings: Settings


def _paths(layout: MlpLayout) -> list[str]:
    paths = (*layout.inputs, layout.activation, layout.output, layout.dropout, layout.residual_norm)
    return [path for path in paths if path is not None]


def _holders(layout: MlpLayout) -> list[str]:
    return sorted({path.rpartition(".")[0] for path in _paths(layout)} - {""})


def _only_calls(method: Any, children: set[str]) -> bool:
    """A flag that it read could change after the probe, and a probe does not see side effects."""
    function = flow.unwrapped(method)
    if function is None or function.__closure__:
        return False
    return set(function.__code__.co_names) <= children | {"chunk"}


def _as_specified(layout: MlpLayout, activation: str, parts: dict[str, Any], x: Tensor) -> Any:
    hidden = [parts[path](x) for path in layout.inputs]
    if layout.gated and len(hidden) == 1:
        hidden = hidden[0].chunk(2, -1)
    activated = IN_PYTORCH[activation](hidden[0])
    output = parts[layout.output](activated * hidden[1] if layout.gated else activated)
    return _finished(layout, parts.__getitem__, output, x)


def _finished(layout: MlpLayout, find: Callable[[str], Any], output: Tensor, input: Tensor) -> Any:
    if layout.dropout is not None:
        output = find(layout.dropout)(output)
    if layout.residual_norm is not None:
        output = find(layout.residual_norm)(output + input)
    return output


def _probed_activation(module: Any, stock: Any, method: Any, layout: MlpLayout) -> str | None:
    """Runs the module's code around small layers of ours, and its own activation."""

    def linear(outputs: int) -> Callable[[Tensor], Tensor]:
        weight = probes.random(outputs, _PROBE_WIDTH) / _PROBE_WIDTH**0.5
        return lambda x: F.linear(x, weight)

    with probes.isolated():
        is_packed = layout.gated and len(layout.inputs) == 1
        parts = {path: linear(_PROBE_WIDTH) for path in _paths(layout)}
        parts[layout.inputs[0]] = linear(2 * _PROBE_WIDTH if is_packed else _PROBE_WIDTH)
        activation = child(module, layout.activation)
        modes = [
            parts | {layout.activation: probes.in_mode(activation, mode)} for mode in (True, False)
        ]
        owns = [functools.partial(method, probes.copy_with(module, stock, mode)) for mode in modes]
        inputs = [magnitude * probes.random(2, 3, _PROBE_WIDTH) for magnitude in probes.MAGNITUDES]
        found = [probes.behaviour(own, [input]) for own in owns for input in inputs]
        for name in IN_PYTORCH:
            specified = functools.partial(_as_specified, layout, name, parts)
            expected = (probes.behaviour(specified, [input]) for _ in owns for input in inputs)
            if all(map(probes.agree, found, expected)):
                return name
    return None


class _FusedMlpMethod(Fused):
    _fp8_method: ClassVar[str]
    _fp8_layouts: ClassVar[tuple[MlpLayout, ...]]

    @classmethod
    def _layout_of(cls, module: Any) -> MlpLayout | None:
        if not hasattr(type(module), cls._fp8_method):
            return None
        for layout in cls._fp8_layouts:
            if all(callable(child(module, path)) for path in _paths(layout)):
                return layout
        return None

    @classmethod
    def _recognise(cls, module: Any, stock: Any, family: str) -> _Fusion | None:
        if (layout := cls._layout_of(module)) is None:
            return None
        method = getattr(stock, cls._fp8_method)
        names = {name for path in _paths(layout) for name in path.split(".")}
        methods = [method, *(type(child(module, path)).forward for path in _holders(layout))]
        activation = child(module, layout.activation)
        if not (all(_only_calls(x, names) for x in methods) and probes.is_stateless(activation)):
            return None
        if (name := _probed_activation(module, stock, method, layout)) is None:
            return None
        bypassed = [(path, child(module, path)) for path in (*_holders(layout), layout.activation)]
        stamps = tuple(
            (path, part, getattr(type(part), "forward", None)) for path, part in bypassed
        )
        return _Fusion(layout, name, method, stamps, settings_of(activation))

    def _fp8_branch(self) -> Branch | str:
        """Or why it cannot be fused."""
        fusion: _Fusion = self._fp8_fusion
        if getattr(self._fp8_stock, self._fp8_method) is not fusion.method:
            return CHANGED
        for path, part, forward in fusion.bypassed:
            if child(self, path) is not part or getattr(type(part), "forward", None) is not forward:
                return f"{path} has changed since convert"
        if not still_has(child(self, fusion.layout.activation), fusion.activation_settings):
            return CHANGED
        first = projections.find(self, fusion.layout.inputs)
        if isinstance(first, str):
            return first
        if len(first) == 2 and first[0].width() != first[1].width():
            return "its gate is broadcast"
        last = projections.find(self, [fusion.layout.output])
        if isinstance(last, str):
            return last
        others = [(path, part) for path, part, _ in fusion.bypassed]
        return Branch("MLP", first, last, fusion.activation, fusion.layout.gated, others)

    def _fp8_status(self) -> list[Status]:
        return [("MLP", obstacle(self._fp8_branch()))]

    def _fp8_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The input may be a placeholder for a norm's output."""
        if self._fp8_is_on() and len(args) == 1 and not kwargs:
            output = self._fp8_fused(args[0])
            if output is not None:
                return output
        stock = getattr(self._fp8_stock, self._fp8_method)
        return stock(self, *[placeholders.real(value) for value in args], **kwargs)

    def _fp8_fused(self, value: Any) -> Any:
        branch = self._fp8_branch()
        if isinstance(branch, str) or not branch.takes(self._fp8_switch, value):
            return None
        (output,) = branch.run(value)
        layout, input = self._fp8_fusion.layout, placeholders.input_of(value)
        return _finished(layout, lambda path: child(self, path), output, input)


class FusedMLP(_FusedMlpMethod):
    _fp8_method, _fp8_layouts = "forward", families.MLPS

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._fp8_run(args, kwargs)


class FusedFeedForward(_FusedMlpMethod):
    _fp8_method, _fp8_layouts = "feed_forward_chunk", (families.FEED_FORWARD,)

    # transformers counts this method's parameters.
    def feed_forward_chunk(self, attention_output: Tensor) -> Any:
        return self._fp8_run((attention_output,), {})
