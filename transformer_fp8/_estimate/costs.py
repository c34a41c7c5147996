"""What some kernels cost, and the count of bytes that every price starts from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from torch import Tensor

from transformer_fp8._estimate.cards import LAUNCH_SECONDS

PRODUCTS, ATTENTION, OTHER = GROUPS = ("products", "attention", "other")


class CannotEstimate(ValueError):
    """One line, which names the value at fault."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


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
