"""A whole estimate as plain data, which `--json` prints as it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformer_fp8._estimate import kernel_figures
from transformer_fp8._estimate.aten_prices import ATEN_SHARE
from transformer_fp8._estimate.attention_prices import FLASH, FLASH_BACKWARD
from transformer_fp8._estimate.cards import LAUNCH_SECONDS, Card
from transformer_fp8._estimate.costs import GROUPS, PRODUCTS, Cost, total
from transformer_fp8._estimate.product_prices import WIDENING
from transformer_fp8._estimate.small_layers import LayerShapes
from transformer_fp8._estimate.step import Estimator, Step
from transformer_fp8._estimate.subjects import Job, Subject
from transformer_fp8.recipe import Recipe

Report = dict[str, Any]

STOCK = "stock BF16"
# The rest is for fragmentation, workspaces and the buffers of collectives.
_USABLE_SHARE = 0.9
# About what eager PyTorch's host takes to issue a kernel.
_HOST_SECONDS = 15e-6
# On Hopper, cuDNN has been reported at 1.7 to 2.3 times the speed of PyTorch's own flash kernel.
_HOPPER_CARDS = ("H100", "H200")
_HOPPER_FLASH_SLOWDOWN = 2


def estimate(subject: Subject, job: Job, recipes: Mapping[str, Recipe], card: Card) -> Report:
    estimator, shapes = Estimator(subject, card, job), LayerShapes()
    steps = {STOCK: estimator.step(None, shapes.watch)}
    steps |= {name: estimator.step(recipe) for name, recipe in recipes.items()}
    stock_seconds = total(steps[STOCK].costs.values()).seconds
    return {
        "model": subject.name,
        "parameters": sum(parameter.numel() for parameter in subject.stock.parameters()),
        **job._replace(tokens=subject.tokens, batch=subject.batch)._asdict(),
        "card": card.name,
        "card_bytes": card.memory_gib * 2**30,
        "rates": rates_of(card),
        "results": [_result(name, step, stock_seconds, card) for name, step in steps.items()],
        "layers": shapes.speeds(recipes, card),
        "assumptions": _assumptions(subject, job, card),
        "notes": [*subject.notes, *_cautions(steps, card)],
    }


def rates_of(card: Card) -> dict[str, float]:
    return {
        **card.rates._asdict(),
        "aten_share_of_copy": ATEN_SHARE,
        "our_share_of_copy": kernel_figures.STREAMING_SHARE,
        "launch_seconds": LAUNCH_SECONDS,
    }


def _figures(cost: Cost) -> dict[str, Any]:
    return {"estimated_ms": 1e3 * cost.seconds, "bytes": cost.bytes, "launches": cost.launches}


def _result(name: str, step: Step, stock_seconds: float, card: Card) -> dict[str, Any]:
    whole = total(step.costs.values())
    groups = {
        group: total(cost for label, cost in step.costs.items() if label.group == group)
        for group in GROUPS
    }
    dearest_first = sorted(step.costs.items(), key=lambda item: -item[1].seconds)
    return {
        "name": name,
        **_figures(whole),
        "estimated_speed": stock_seconds / whole.seconds,
        "product_flops": groups[PRODUCTS].flops,
        "fp8_flops": whole.fp8_flops,
        "groups": {group: _figures(cost) for group, cost in groups.items()},
        "operators": [label._asdict() | _figures(cost) for label, cost in dearest_first],
        "peak_bytes": sum(step.memory),
        "memory": step.memory._asdict(),
        "fits": sum(step.memory) <= _USABLE_SHARE * card.memory_gib * 2**30,
    }


def _assumptions(subject: Subject, job: Job, card: Card) -> list[str]:
    if not subject.has_optimizer:
        state = "A step is forward and backward, with BF16 weights and gradients and no optimizer."
    else:
        state = (
            "A step is forward, backward and fused AdamW. A weight that trains has an FP32 copy, "
            "gradient and two moments, all held at the peak. "
        )
        if job.ranks == 1:
            state += "The BF16 weights are held as well."
        else:
            state += (
                f"These and frozen weights are sharded over {job.ranks} ranks. Two blocks, and "
                "the weights outside the blocks, are gathered in BF16."
            )
    if job.optimizer is not None:
        kept = "is freed as soon as it has been applied" if job.step_in_backward else "is held"
        state += (
            f" That is stock. The recipes have optim.AdamW(state={job.optimizer!r}): a weight has "
            f"no copy, and its gradient has its dtype and {kept}."
        )
    return [
        state,
        f"A step fits if it takes at most {_USABLE_SHARE:.0%} of the card's {card.memory_gib} GiB.",
        "The times leave out communication, the host, cache hits between kernels, and casts that "
        "are repeated because a stored scale was stale.",
    ]


def _flash_seconds(steps: Mapping[str, Step]) -> float:
    labels = (FLASH, FLASH_BACKWARD)
    return max(sum(step.costs.get(k, Cost()).seconds for k in labels) for step in steps.values())


def _cautions(steps: Mapping[str, Step], card: Card) -> list[str]:
    lines = []
    if card.name != "H100":
        lines.append(f"The {card.name}'s rates are the H100's, scaled by their published peaks.")
    if widened := [name for name, step in steps.items() if WIDENING in step.costs]:
        lines.append(
            f"The {card.name} has no FP8 product for {' or '.join(widened)} scales, so it "
            "multiplies in BF16. Expect more than the time shown."
        )
    if card.name in _HOPPER_CARDS and (flash := _flash_seconds(steps)):
        lines.append(
            f"Flash attention is priced at cuDNN's rate, which on the {card.name} takes "
            "FlashAttention 3. With PyTorch's own kernel, expect about "
            f"{1e3 * flash * (_HOPPER_FLASH_SLOWDOWN - 1):.3g} est. ms more."
        )
    wholes = {name: total(step.costs.values()) for name, step in steps.items()}
    if short := [name for name, c in wholes.items() if c.seconds < c.launches * _HOST_SECONDS]:
        lines.append(
            f"Kernels average under {1e6 * _HOST_SECONDS:.0f} us for {', '.join(short)}, so the "
            "host will probably set the pace. Try a larger batch."
        )
    return lines
