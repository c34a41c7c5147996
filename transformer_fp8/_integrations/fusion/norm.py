"""Norms that a model writes out in Python, as one operator."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transformer_fp8._core.extension import ops
from transformer_fp8._core.specs import Norm
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._integrations.fusion import flow, probes
from transformer_fp8._integrations.fusion.base import (
    CHANGED,
    Fused,
    Settings,
    Status,
    is_ordinary,
    is_patched,
    settings_of,
    still_has,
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
    settings: Settings = ()
    promotes: bool = False  # with an FP32 gain, a narrower input gives an FP32 output


def _eps_name(module: nn.Module) -> str | None:
    return next((name for name in _EPS_NAMES if isinstance(vars(module).get(name), float)), None)


def _has_no_effects(forward: Any) -> bool:
    """As far as its own code shows. A probe sees only what it returns."""
    if (function := flow.unwrapped(forward)) is None:
        return False
    operations = {instruction.opname for instruction in dis.get_instructions(function)}
    stores = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"}
    return operations.isdisjoint(stores) and "append" not in function.__code__.co_names


def _output_dtype(own: Any, sample: list[Tensor], gain: torch.dtype) -> torch.dtype | None:
    """For a BF16 input."""
    input, *values = sample
    found = probes.behaviour(own, [input.bfloat16(), *[value.to(gain) for value in values]])
    return None if found is None else found[0].dtype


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
        if not _has_no_effects(stock.forward):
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
            dtype_with = functools.partial(_output_dtype, functools.partial(own, True), samples[0])
            if dtype_with(torch.bfloat16) is not torch.bfloat16:
                return None
            promotes = dtype_with(torch.float32) is not torch.bfloat16
            for kind in itertools.product((False, True), repeat=2):
                expected = (probes.behaviour(functools.partial(ours, kind), x) for x in samples)
                if all(map(probes.agree, found, expected)):
                    centered, zero_centered = kind
                    settings = settings_of(module, eps_name)
                    return _Fusion(
                        stock.forward, eps_name, centered, zero_centered, settings, promotes
                    )
        return None

    def _fp8_is_current(self) -> bool:
        fusion: _Fusion = self._fp8_fusion
        return self._fp8_stock.forward is fusion.forward and still_has(self, fusion.settings)

    def _fp8_status(self) -> list[Status]:
        return [("norm", None if self._fp8_is_current() else CHANGED)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = None
        if self._fp8_is_on() and len(args) == 1 and not kwargs and self._fp8_is_current():
            if is_dtensor(args[0]):
                from transformer_fp8._parallel import dtensor

                output = dtensor.by_token(args[0], _parameters(self), self._fp8_local)
            else:
                output = self._fp8_local(args[0], *_parameters(self))
        return self._fp8_stock.forward(self, *args, **kwargs) if output is None else output

    def _fp8_local(self, input: Any, gain: Any, shift: Any) -> Tensor | None:
        fusion: _Fusion = self._fp8_fusion
        norm = _arguments(self, fusion, input, gain, shift)
        if norm is None or norm.gain.dtype not in (input.dtype, torch.float32):
            return None
        input = input.to(norm.gain.dtype) if fusion.promotes else input
        # Some models norm each head of q and k once the heads have been moved ahead of the tokens.
        if input.dim() == 4 and input.stride(1) < input.stride(2):
            return _run(norm, input.transpose(1, 2)).transpose(1, 2)
        return _run(norm, input)


def _parameters(module: Any) -> tuple[Any, Any]:
    gain, shift = getattr(module, "weight", None), getattr(module, "bias", None)
    return gain, shift if isinstance(shift, Tensor) else None


def _arguments(module: Any, fusion: _Fusion, input: Any, gain: Any, shift: Any) -> Norm | None:
    if not is_ordinary(input):
        return None
    if gain is None:
        gain = input.new_ones(input.shape[-1])
    if is_dtensor(gain) or gain.shape[0] != input.shape[-1] or gain.device != input.device:
        return None
    eps = getattr(module, fusion.eps_name)
    return Norm(gain, shift, fusion.centered, fusion.zero_centered, eps)


def _fusion_of(module: Any) -> _Fusion | None:
    """For a norm that need not be called."""
    if isinstance(module, FusedNorm):
        fusion: _Fusion | None = module._fp8_fusion
        return fusion if fusion and module._fp8_is_current() and not is_patched(module) else None
    for native in (nn.LayerNorm, nn.RMSNorm):
        if (
            type(module) is native
            and native.forward.__code__.co_filename == nn.modules.normalization.__file__
            and len(module.normalized_shape) == 1
            and module.eps is not None
        ):
            return _Fusion(native.forward, "eps", native is nn.LayerNorm, False)
    return None


def is_standard(module: Any) -> bool:
    return _fusion_of(module) is not None


def as_step(module: Any, input: Any) -> Norm | None:
    """The norm as the first step of a branch, or None if the module has to run by itself."""
    fusion = _fusion_of(module)
    norm = None if fusion is None else _arguments(module, fusion, input, *_parameters(module))
    # Without autocast, the products that follow would run in the dtype of the norm's output.
    if norm is None or not (norm.gain.dtype == input.dtype or under_autocast(input)):
        return None
    return norm
