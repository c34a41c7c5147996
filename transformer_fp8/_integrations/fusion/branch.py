"""Projections, with the norm ahead of them and the activation between them, as one operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from transformer_fp8._core import codec
from transformer_fp8._core.models import model_of
from transformer_fp8._core.specs import Adapter, Norm
from transformer_fp8._core.styles import Style
from transformer_fp8._core.torch_internals import is_dtensor, is_fsdp2
from transformer_fp8._integrations.fusion import placeholders, plans, projections, sharding
from transformer_fp8._integrations.fusion.base import child, is_ordinary, watcher
from transformer_fp8._integrations.fusion.placeholders import Normed, Stream
from transformer_fp8._integrations.fusion.projections import Projection
from transformer_fp8._modules.linear import listed
from transformer_fp8._precision.layer import FP8_OFF
from transformer_fp8._precision.switch import Switch


class _Tensors(NamedTuple):
    """A projection's, as this rank multiplies them."""

    layer: Any
    weight: Tensor
    bias: Tensor | None
    adapters: list[Adapter]


class Branch(NamedTuple):
    part: str  # for `summary`
    inputs: Sequence[Projection] = ()  # they read the hidden states
    outputs: Sequence[Projection] = ()  # the one that writes them, if it is fused too
    activation: str | None = None
    gated: bool = False
    others: Sequence[tuple[str, Any]] = ()  # the other modules that are bypassed

    def _layers(self) -> list[Projection]:
        return [*self.inputs, *self.outputs]

    def _bypassed(self) -> list[tuple[str, Any]]:
        return [*self.others, *projections.bypassed(self._layers())]

    def style(self) -> Style | None:
        """That of its first projection."""
        return self._layers()[0].style

    def _watcher(self) -> str | None:
        if self.style() is None:
            return watcher(self._bypassed())
        return watcher(self._bypassed(), plans.is_watched)

    def obstacle(self) -> str | None:
        """Between calls, when FSDP2's weights are DTensors too."""
        layers = self._layers()
        reason = sharding.unknown(layers)
        if reason is not None and any(map(is_fsdp2, model_of(layers[0].layer).modules())):
            reason = None
        return reason or sharding.misfit(self.inputs, self.outputs) or self._watcher()

    def takes(self, switch: Switch, value: Any) -> bool:
        """`value` may be a placeholder for a norm's output."""
        hooks, input = self._watcher(), placeholders.input_of(value)
        is_unwatched = switch.held(self.part, hooks is None)
        if not any(x.style is not None or is_dtensor(x.layer.weight) for x in self._layers()):
            return is_unwatched and is_ordinary(input)
        # A child that is an FSDP2 unit gathers its weights only when it is called.
        if any(is_fsdp2(module) for _, module in self._bypassed()):
            return False
        reason = sharding.unknown(self._layers()) or sharding.misfit(self.inputs, self.outputs)
        if reason is not None:
            sharding.warn_of_plan(self.part, reason)
            return False
        if hooks is not None:
            sharding.warn_of_hooks(self.part, hooks)
        style: Any = self.style()
        if self.inputs and is_dtensor(input) and input.device_mesh == style.mesh:
            input = input.to_local()
        return is_unwatched and is_ordinary(input)

    def run(self, value: Any) -> list[Tensor]:
        if (style := self.style()) is not None:
            return self._on_shards(value, style)
        tensors = [
            _Tensors(x.layer, x.layer.weight, x.layer.bias, x.adapters()) for x in self._layers()
        ]
        if not isinstance(value, Normed):
            return self._operator(value, None, tensors)
        passes_input = isinstance(value.source, Stream)
        outputs = self._operator(value.input, value.norm, tensors, passes_input)
        if isinstance(value.source, Stream):
            value.source.tensor = outputs.pop()
        return outputs

    def _on_shards(self, value: Any, style: Style) -> list[Tensor]:
        """A norm's backward pass is linear, so its results can be summed in place of its input.

        The skip connection goes round it, or its gradient would count once for each rank.
        """
        from transformer_fp8._parallel import boundaries

        input, norm = placeholders.input_of(value), None
        copies: dict[Any, Tensor | None] = {}
        if style.input_layout.is_replicate() and not is_dtensor(input):
            copies["input"] = input
            if isinstance(value, Normed):
                norm = value.norm
                copies["gain"], copies["shift"] = norm.gain, norm.shift
        elif style.is_columnwise:
            input = boundaries.whole_input(style, placeholders.real(value))
        layers: list[Any] = self._layers()
        for found in layers:
            for index, adapter in enumerate(found.adapters()):
                whole = adapter.down if found.style.is_columnwise else adapter.up
                copies[found.name, index] = whole
        summed = boundaries.summing_gradients(style.mesh, copies)

        if norm is not None:
            norm = norm._replace(gain=summed["gain"], shift=summed["shift"])
        tensors = []
        for found in layers:
            weight, bias = boundaries.parameters(found.style, found.layer.weight, found.layer.bias)
            adapters = [
                boundaries.adapter(found.style, adapter, summed[found.name, index])
                for index, adapter in enumerate(found.adapters())
            ]
            tensors.append(_Tensors(found.layer, weight, bias, adapters))
        outputs = self._operator(summed.get("input", input), norm, tensors)
        last: Any = self.outputs or self.inputs
        return [
            boundaries.output(found.style, output, found.width())
            for found, output in zip(last, outputs, strict=True)
        ]

    def _operator(
        self, input: Tensor, norm: Norm | None, tensors: list[_Tensors], passes_input: bool = False
    ) -> list[Tensor]:
        products = []
        for layer, weight, bias, adapters in tensors:
            call = layer._precision.call(input, layer.training) or FP8_OFF
            products.append((layer._product(call, [weight], listed(bias)), adapters))
        steps = codec.Steps()
        if norm is not None:
            steps.norm(norm, passes_input=passes_input)
        if self.activation is None:
            steps.projections(products)
        else:
            steps.projections(products[: len(self.inputs)])
            steps.activation(self.activation, gated=self.gated)
            steps.projections(products[len(self.inputs) :])
        return steps.run(input)


ADAPTED_OUTPUT = "adapted output projection"


def adapted_output(owner: Any, name: str) -> Branch | str | None:
    """Or why it cannot be fused. None if it has no adapters."""
    if not hasattr(child(owner, name), "base_layer"):
        return None
    found = projections.find(owner, [name])
    return found if isinstance(found, str) else Branch(ADAPTED_OUTPUT, outputs=found)


def obstacle(branch: Branch | str) -> str | None:
    return branch if isinstance(branch, str) else branch.obstacle()


def project(owner: Any, name: str, switch: Switch, /, *args: Any, **kwargs: Any) -> Any:
    """Calls an attention's last projection, in one operator if it has adapters."""
    # The child may be any module: Moshi's is also given the index of a codebook.
    branch = adapted_output(owner, name) if len(args) == 1 and not kwargs else None
    if isinstance(branch, Branch) and branch.outputs[0].branches and branch.takes(switch, args[0]):
        return branch.run(args[0])[0]
    return child(owner, name)(*args, **kwargs)
