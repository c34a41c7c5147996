"""Norms that a model writes out in Python, as one operator."""

from __future__ import annotations

import functools
import itertools
import types
from typing import Any, NamedTuple

from torch import Tensor, nn

from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import Norm
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._integrations.fusion import probes
from transformer_fp8._integrations.fusion.base import (
    CHANGED,
    Fused,
    Status,
    is_ordinary,
    under_autocast,
)

_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
_PROBE_EPS, _PROBE_WIDTH = 1e-3, 32
_PROBE_SHAPES = ((3,), (2, 3), (2, 3, 2))


class _Fusion(NamedTuple):
    forward: Any
    eps_name: str
    centered: bool
    zero_centered: bool


def _eps_name(module: nn.Module) -> str | None:
    return next((name for name in _EPS_NAMES if isinstance(vars(module).get(name), float)), None)


def _run(norm: Norm, input: Tensor) -> Tensor:
    output: Tensor = ops.norm.default(input, *norm)
    return output


class FusedNorm(Fused):
    @staticmethod
    def _could_be(module: nn.Module) -> bool:
        """PyTorch's own norms are one kernel already."""
        forward = type(module).forward
        return (
            _eps_name(module) is not None
            and isinstance(forward, types.FunctionType)
            and not forward.__module__.startswith(("torch.", "transformer_fp8."))
            and not list(module.children())
            and not list(module.buffers())
            and {name for name, _ in module.named_parameters()} <= {"weight", "bias"}
        )

    @classmethod
    def _recognise(cls, module: Any, stock: Any, family: str) -> _Fusion | None:
        eps_name = _eps_name(module)
        shapes = {
            name: parameter.shape
            for name in ("weight", "bias")
            if isinstance(parameter := getattr(module, name, None), Tensor)
        }
        if eps_name is None or any(len(shape) != 1 for shape in shapes.values()):
            return None
        (width,) = shapes.get("weight", (_PROBE_WIDTH,))

        def own(training: bool, input: Tensor, *values: Tensor) -> Any:
            replaced = dict(zip(shapes, values, strict=True))
            settings = {eps_name: _PROBE_EPS, "training": training}
            return stock.forward(probes.copy_with(module, stock, replaced | settings), input)

        def ours(kind: tuple[bool, ...], input: Tensor, *values: Tensor) -> Any:
            given = dict(zip(shapes, values, strict=True))
            gain = given.get("weight", input.new_ones(width))
            return ops.norm.default(input, gain, given.get("bias"), *kind, _PROBE_EPS)

        with probes.isolated():
            samples = [
                [
                    size * (probes.random(*shape, width) + 0.5),
                    *[probes.random(width) for _ in shapes],
                ]
                for size, shape in zip(probes.MAGNITUDES, _PROBE_SHAPES, strict=True)
            ]
            found = [
                probes.behaviour(functools.partial(own, training), sample)
                for training, sample in zip((True, False, True), samples, strict=True)
            ]
            for kind in itertools.product((False, True), repeat=2):
                expected = (probes.behaviour(functools.partial(ours, kind), x) for x in samples)
                if all(map(probes.agree, found, expected)):
                    return _Fusion(stock.forward, eps_name, *kind)
        return None

    def _fp8_status(self) -> list[Status]:
        return [("norm", None if self._fp8_stock.forward is self._fp8_fusion.forward else CHANGED)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_on = self._fp8_is_on() and len(args) == 1 and not kwargs
        norm = as_step(self, args[0]) if is_on else None
        if norm is None:
            return self._fp8_stock.forward(self, *args, **kwargs)
        (input,) = args
        # Some models norm each head of q and k once the heads have been moved ahead of the tokens.
        if input.dim() == 4 and input.stride(1) < input.stride(2):
            return _run(norm, input.transpose(1, 2)).transpose(1, 2)
        return _run(norm, input)


def _fusion_of(module: Any) -> _Fusion | None:
    if isinstance(module, FusedNorm):
        fusion: _Fusion | None = module._fp8_fusion
        return fusion if fusion and module._fp8_stock.forward is fusion.forward else None
    for native in (nn.LayerNorm, nn.RMSNorm):
        if type(module) is native and len(module.normalized_shape) == 1 and module.eps is not None:
            return _Fusion(native.forward, "eps", native is nn.LayerNorm, False)
    return None


def is_standard(module: Any) -> bool:
    return _fusion_of(module) is not None


def as_step(module: Any, input: Any) -> Norm | None:
    """What the module would do to this input, or None if it has to do that itself."""
    fusion = _fusion_of(module)
    if fusion is None or not is_ordinary(input):
        return None
    gain, shift = getattr(module, "weight", None), getattr(module, "bias", None)
    if gain is None:
        gain = input.new_ones(input.shape[-1])
    # With mixed dtypes, each model has its own idea of the output's.
    if is_dtensor(gain) or not (gain.dtype == input.dtype or under_autocast(input)):
        return None
    if gain.shape[0] != input.shape[-1] or gain.device != input.device:
        return None
    shift = shift if isinstance(shift, Tensor) else None
    eps = getattr(module, fusion.eps_name)
    return Norm(gain, shift, fusion.centered, fusion.zero_centered, eps)
