"""What some kernels cost, and the count of bytes that every price starts from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from torch import Tensor

from transformer_fp8._estimate.cards import LAUNCH_SECONDS, Card
from transformer_fp8._estimate.kernel_figures import STREAMING_SHARE

PRODUCTS, ATTENTION, OTHER = GROUPS = ("products", "attention", "other")
FP32_BYTES = 4


class CannotEstimate(ValueError):
    """One line, which names the value at fault."""


def first_line(error: BaseException) -> str:
    """With the next, if the first only announces it."""
    message = re.sub(r":\n\s*", ": ", str(error).strip())
    return message.partition("\n")[0] or type(error).__name__


class Label(NamedTuple):
    group: str
    name: str


@dataclass(frozen=True)
class Cost:
    launches: int = 0
    bytes: int = 0
    busy_seconds: float = 0
    flops: int = 0
    fp8_flops: int = 0

    @property
    def seconds(self) -> float:
        return self.busy_seconds + self.launches * LAUNCH_SECONDS

    def plus(self, other: Cost, times: int = 1) -> Cost:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Cost(*(own + times * theirs for own, theirs in pairs))


Priced = Iterator[tuple[Label, Cost]]


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*map(astuple, costs), strict=True)))


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def bytes_in(*values: Any) -> int:
    """An axis that is broadcast is read once."""
    count = 0
    for tensor in tensors_in(*values):
        size = tensor.element_size()
        for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
            size *= length if stride else min(length, 1)
        count += size
    return count


def one_pass(moved: int, card: Card, instructions: float = 0, launches: int = 1) -> Cost:
    """Of a kernel of ours."""
    rates = card.rates
    streaming = moved / (STREAMING_SHARE * rates.copy_bytes)
    return Cost(launches, moved, max(streaming, instructions / rates.instructions))


def partial_sums(strips: int, cols: int) -> int:
    """Their bytes: each is written once and read once."""
    return 2 * FP32_BYTES * strips * cols
