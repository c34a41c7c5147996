"""The cards that a step can be priced on. A new one is a row of `CARDS`."""

from __future__ import annotations

from enum import Enum, auto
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


class Route(Enum):
    """How scales reach the tensor cores, as in csrc/backends/cuda/product_routes.cpp."""

    DIRECT = auto()
    AS_MX = auto()
    SCALED_AFTER = auto()
    MISSING = auto()  # the values are multiplied as BF16


_ADA = dict.fromkeys(Grain, Route.MISSING) | {
    Grain.TENSOR: Route.DIRECT,
    Grain.ROW: Route.SCALED_AFTER,
}
_HOPPER = dict.fromkeys(Grain, Route.DIRECT) | {Grain.MICRO: Route.MISSING}
_BLACKWELL = dict.fromkeys(Grain, Route.AS_MX) | {
    Grain.TENSOR: Route.DIRECT,
    Grain.MICRO: Route.DIRECT,
}


class Card(NamedTuple):
    name: str
    device_name: str  # as CUDA gives it
    memory_gib: int  # that a process can have
    multiprocessors: int
    peaks: Peaks
    routes: dict[Grain, Route]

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
        Card("H100", "NVIDIA H100 80GB HBM3", 79, 132, _H100_PEAKS, _HOPPER),
        Card("H200", "NVIDIA H200", 139, 132, Peaks(1979, 989, 67, 4.8), _HOPPER),
        Card("B200", "NVIDIA B200", 178, 148, Peaks(4500, 2250, 75, 7.7), _BLACKWELL),
        Card("L40S", "NVIDIA L40S", 44, 142, Peaks(733, 362, 91.6, 0.864), _ADA),
        Card(
            "RTX-PRO-6000",
            "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
            94,
            188,
            Peaks(1000, 500, 125, 1.792),
            _BLACKWELL,
        ),
    )
}


def card_called(device_name: str) -> Card | None:
    """The whole name must match: the PCIe and NVL versions of a card are slower."""
    return next((card for card in CARDS.values() if card.device_name == device_name), None)
