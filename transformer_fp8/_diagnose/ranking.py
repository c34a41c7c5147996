"""What `sensitivity` returns, and its choice of layers within a budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from transformer_fp8._core.table import printable, table

SHARES = (0.01, 0.03, 0.05, 0.1, 0.2, 0.5)  # for which the curve is printed
GROUP_COLUMNS = ("layers", "cost", "work")
_GROUPS_SHOWN = 10
_STEPS = 1000
_SUMMING_ERROR = 1e-12  # so that work which adds up to a share counts as within it


class LayerGroup(NamedTuple):
    """Layers that are skipped together or not at all, since one operator runs them.

    Attributes:
        names: The layers, as `convert(skip=...)` takes them.
        cost: Their share of what all the layers' rounding costs.
        work: Their share of all the layers' multiplications.
    """

    names: tuple[str, ...]
    cost: float
    work: float


class Choice(NamedTuple):
    work: float
    cost: float
    members: int  # bit i stands for group i


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """A model's layers, ranked by what their rounding costs. Printing it gives a table.

    Attributes:
        groups: Every group that ran, the one that costs most for its work first. Each has `names`,
            and its shares of the total `cost` and `work`.
        of_loss: Whether the cost is to a loss. If the model returned none, it is to the output.
    """

    groups: list[LayerGroup]
    of_loss: bool

    def skip(self, share: float) -> list[str]:
        """The names of the layers that are most worth keeping in high precision.

        Args:
            share: The most that they may hold of the multiplications, from 0 to 1. Heads and the
                other layers that `convert` leaves alone do not count.

        Returns:
            Names for the `skip` of `convert`, `freeze` or `export`.
        """
        members = self._best(share).members
        chosen = (group for index, group in enumerate(self.groups) if members >> index & 1)
        return [name for group in chosen for name in group.names]

    def removed(self, share: float) -> float:
        """An estimate of the part of the cost that `skip(share)` removes, from 0 to 1.

        It comes from the batch that chose the layers, so expect a little less on other data.

        Args:
            share: As for `skip`.
        """
        return self._best(share).cost

    def _best(self, share: float) -> Choice:
        if isinstance(share, bool) or not isinstance(share, Real):
            raise TypeError(f"share must be a number from 0 to 1, not {share!r}")
        if not 0 <= share <= 1:
            raise ValueError(f"share must be from 0 to 1, as in 0.1 for 10%, not {share!r}")
        choices = best_choices(tuple(self.groups))
        return [each for each in choices if each.work <= share * (1 + _SUMMING_ERROR)][-1]

    def _costliest(self) -> list[tuple[str, str, str]]:
        return [
            (_label(group.names), f"{group.cost:.1%}", f"{group.work:.1%}")
            for group in self.groups[:_GROUPS_SHOWN]
        ]

    def __str__(self) -> str:
        curve = [(f"{s:.0%}", f"{self.removed(s):.0%}", len(self.skip(s))) for s in SHARES]
        parts = [
            table(GROUP_COLUMNS, self._costliest()),
            table(("work skipped", "cost removed", "layers"), curve),
        ]
        if not self.of_loss:
            parts.append("The model returned no loss, so this is the cost to its output.")
        return "\n\n".join(parts)

    __repr__ = __str__


def _label(names: Sequence[str]) -> str:
    """Such as `layers.3.mlp.{gate_proj,up_proj}`."""
    paths = [name.removeprefix(".").split(".") for name in names]
    if len(paths) == 1:
        return printable(".".join(paths[0]) or "(the model)")
    shared = next(i for i, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1)
    rests = ",".join(".".join(path[shared:]) for path in paths)
    return printable(".".join([*paths[0][:shared], f"{{{rests}}}"]))


@functools.lru_cache(maxsize=1)
def best_choices(groups: tuple[LayerGroup, ...]) -> list[Choice]:
    """By rising work, each choice that removes more than any cheaper one.

    Taking groups in their order would do worse: a few small ones can crowd out a whole MLP. Only
    the best choice in each thousandth of the work is kept, which bounds the time.
    """
    choices = [Choice(0.0, 0.0, 0)]
    for index, group in enumerate(groups):
        grown = [
            Choice(work + group.work, cost + group.cost, members | 1 << index)
            for work, cost, members in choices
        ]
        first, *others = sorted(choices + grown, key=lambda each: (_step(each.work), -each.cost))
        choices = [first]
        for choice in others:
            if choice.cost > choices[-1].cost:
                choices.append(choice)
    return choices


def _step(work: float) -> int:
    return math.ceil(work * _STEPS * (1 - _SUMMING_ERROR))
