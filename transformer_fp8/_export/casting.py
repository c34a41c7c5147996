"""A weight's bytes and scales in the form of the export."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core.specs import CastSpec, Grain
from transformer_fp8._export.forms import Form
from transformer_fp8._weights import encoding

EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_FP32_EXPONENT_BITS = 0x7F800000
_E4M3 = torch.finfo(torch.float8_e4m3fn)
# A cast moves any other weight by 2.7%, and widening to BF16 by 0.2%.
_ON_GRID = 0.01


class Stored(NamedTuple):
    """A weight in the frozen format, and the dtype in which its scales are written."""

    codes: Tensor
    scale_inv: Tensor
    grain: Grain
    scale_dtype: torch.dtype = torch.float32

    def values(self) -> Tensor:
        return encoding.decode(self.codes, self.scale_inv)


def are_powers_of_two(scale_inv: Tensor) -> bool:
    return scale_inv.dtype == torch.uint8 or bool((torch.frexp(scale_inv).mantissa == 0.5).all())


def requantise_exactly(scales: list[Tensor]) -> bool:
    """Whether per-tensor scales differ by powers of two, so that one can replace another."""
    return len({torch.frexp(scale).mantissa.item() for scale in scales}) <= 1


def repeated(stored: Stored, form: Form) -> Stored:
    """For a weight that the form holds."""
    if stored.grain is form.grain:
        return stored
    shape = form.scale_shape(stored.codes.shape)
    return stored._replace(scale_inv=stored.scale_inv.expand(shape).contiguous(), grain=form.grain)


def cast(weights: list[Tensor], spec: CastSpec) -> list[Stored]:
    """Per tensor, they share one scale."""
    if spec.grain is not Grain.TENSOR:
        return [Stored(*encoding.encode([weight], spec), spec.grain) for weight in weights]
    codes, scale_inv = encoding.encode(weights, spec)
    parts = codes.split([len(weight) for weight in weights])
    return [Stored(part, scale_inv, spec.grain) for part in parts]


def grid_of(weight: Tensor, spec: CastSpec) -> Stored | None:
    """The cast of a wide weight that it leaves where it is: one that was widened from FP8."""
    (stored,) = cast([weight], spec)
    moved = (stored.values() - weight).norm()
    return stored if moved < _ON_GRID * weight.float().norm() else None


def cast_near(weight: Tensor, scale_inv: Tensor, grain: Grain, seed: str | None = None) -> Stored:
    """With these scales, each times the power of two that fits its values: the grid stays put.

    With a seed it rounds at random, up or down, so that the mean is the value. A weight that was
    on the grid and has moved by less than half a step would otherwise fall back to where it was.
    """
    weight, spec = weight.float(), CastSpec(grain=grain, power_of_two=True)
    if grain is Grain.MICRO:  # powers of two already
        _, scale_inv = encoding.encode([weight], spec)
    else:
        _, factors = encoding.encode([_scaled(weight, scale_inv)], spec)
        scale_inv = scale_inv * factors
    scaled = _scaled(weight, scale_inv)
    if seed is not None:
        scaled = _rounded_at_random(scaled, seed)
    codes = scaled.clamp_(_E4M3.min, _E4M3.max).to(torch.float8_e4m3fn).view(torch.int8)
    return Stored(codes, scale_inv, grain)


def _scaled(weight: Tensor, scale_inv: Tensor) -> Tensor:
    ones = torch.ones_like(weight, dtype=torch.float8_e4m3fn).contiguous().view(torch.int8)
    # An empty MX block has a scale of zero.
    return weight / encoding.decode(ones, scale_inv).clamp_(min=torch.finfo(torch.float32).tiny)


def _rounded_at_random(scaled: Tensor, seed: str) -> Tensor:
    # Drawn on the CPU, so that every device and every run writes the same bytes.
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(seed.encode()))
    chance = torch.rand(scaled.shape, generator=generator, device="cpu", dtype=torch.float32)
    power_below = (scaled.view(torch.int32) & _FP32_EXPONENT_BITS).view(torch.float32)
    step = power_below.clamp_(min=_E4M3.smallest_normal).mul_(_E4M3.eps)
    steps = scaled / step
    below = steps.floor()
    return below.add_(chance.to(scaled.device) < steps.sub_(below)).mul_(step)


def as_written(stored: Stored, form: Form, of_expert: bool) -> tuple[Tensor, Tensor]:
    scale = stored.scale_inv.reshape(form.scale_shape(stored.codes.shape, of_expert))
    if form.exponents:
        scale = scale.to(torch.float8_e8m0fnu)
    elif form.grain is not Grain.MICRO and stored.scale_dtype not in EXPONENT_DTYPES:
        narrow = scale.to(stored.scale_dtype)
        # A weight that was written to since it was opened has scales of our own.
        scale = narrow if torch.equal(narrow.float(), scale) else scale
    return stored.codes.view(torch.float8_e4m3fn), scale
