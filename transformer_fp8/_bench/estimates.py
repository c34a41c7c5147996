"""What `estimate` makes of the very work that a suite times."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator

import torch

from transformer_fp8._bench.harness import Case, Machine
from transformer_fp8._estimate.cards import Card
from transformer_fp8._estimate.costs import total
from transformer_fp8._estimate.trace import trace

Suite = Callable[[Machine], Iterator[Case]]


def estimates(suite: Suite, machine: Machine, card: Card) -> dict[str, dict[str, float]]:
    """Milliseconds by case and rival, from the suite built again on the meta device."""
    meta = torch.device("meta")
    twin = dataclasses.replace(
        machine, device=meta, dtype=torch.bfloat16, stands_for=machine.device
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.title: _milliseconds(case, card) for case in twin.on_device(suite(twin))}


def _milliseconds(case: Case, card: Card) -> dict[str, float]:
    traced = {}
    for name, rival in case.rivals.items():
        # The kernels of a compiler or of another library have no prices.
        if not rival.foreign and rival.priced_as is None:
            with torch.device("meta"):
                work = rival.build()
            traced[name] = 1e3 * total(trace(work, card).costs.values()).seconds
    stand_ins = {name: traced[r.priced_as] for name, r in case.rivals.items() if r.priced_as}
    return traced | stand_ins
