"""The cards that a step can be priced on. A new one is a row of `CARDS`."""

from __future__ import annotations

from typing import NamedTuple

from transformer_fp8._core.specs import Grain

LAUNCH_SECONDS = 2e-6


class Rates(NamedTuple):
    """What a card sustains, each second."""

    fp8_flops: float
    bf16_flops: float
    fp32_flops: float
    attention_flops: float  # on very long sequences
    copy_bytes: float
    instructions: float
    strided_elements: float  # where ATen cannot vectorise
    transposed_bytes: float  # in ATen's copy of a transposed byte matrix


class Peaks(NamedTuple):
    """As published: dense TFLOP/s, and TB/s."""

    fp8: float
    bf16: float
    fp32: float
    bandwidth: float


# docs/estimate.md gives the basis of each.
_H100_RATES = Rates(1300e12, 680e12, 45e12, 540e12, 3.0e12, 20e12, 350e9, 170e9)
_H100_PEAKS = Peaks(1979, 989, 67, 3.35)

# By architecture: the grains that have an FP8 product, and its share of the per-tensor rate.
# Transformer Engine's block scales reach 1.40x BF16 on Hopper, where delayed ones reach 1.69x.
_ADA = {Grain.TENSOR: 1.0, Grain.ROW: 1.0}
_HOPPER = _ADA | {Grain.BLOCK: 0.8, Grain.TILE: 0.8}
_BLACKWELL = dict.fromkeys(Grain, 1.0)


class Card(NamedTuple):
    name: str
    device_name: str  # as CUDA gives it
    memory_gib: int  # that a process can have
    peaks: Peaks
    fp8_shares: dict[Grain, float]

    @property
    def rates(self) -> Rates:
        """Every card is taken to reach the share of its peaks that an H100 does."""
        ratio = Peaks(*(own / base for own, base in zip(self.peaks, _H100_PEAKS, strict=True)))
        return Rates(
            fp8_flops=_H100_RATES.fp8_flops * ratio.fp8,
            bf16_flops=_H100_RATES.bf16_flops * ratio.bf16,
            fp32_flops=_H100_RATES.fp32_flops * ratio.fp32,
            attention_flops=_H100_RATES.attention_flops * ratio.bf16,
            copy_bytes=_H100_RATES.copy_bytes * ratio.bandwidth,
            instructions=_H100_RATES.instructions * ratio.fp32,
            strided_elements=_H100_RATES.strided_elements * ratio.fp32,
            transposed_bytes=_H100_RATES.transposed_bytes * ratio.fp32,
        )


CARDS = {
    card.name: card
    for card in (
        Card("H100", "NVIDIA H100 80GB HBM3", 79, _H100_PEAKS, _HOPPER),
        Card("H200", "NVIDIA H200", 139, Peaks(1979, 989, 67, 4.8), _HOPPER),
        Card("B200", "NVIDIA B200", 178, Peaks(4500, 2250, 75, 7.7), _BLACKWELL),
        Card("L40S", "NVIDIA L40S", 44, Peaks(733, 362, 91.6, 0.864), _ADA),
    )
}


def card_called(device_name: str) -> Card | None:
    """The whole name must match: the PCIe and NVL versions of a card are slower."""
    return next((card for card in CARDS.values() if card.device_name == device_name), None)
