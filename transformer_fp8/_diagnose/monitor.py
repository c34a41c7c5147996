"""`Monitor`: what the casts do during training."""

from __future__ import annotations

import statistics
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable

import torch
from torch import nn

from transformer_fp8 import _plan
from transformer_fp8._layers import options
from transformer_fp8._layers.base import Fp8Module
from transformer_fp8._scaling.layer import Scaling
from transformer_fp8._scaling.saving import plain_name

OPERAND_NAMES = ("input", "weight", "grad_output")
_CLIPPED_LIMIT = 1e-3
_UNDERFLOW_RISE, _UNDERFLOW_LIMIT = 0.1, 0.5
_AMAX_RISE, _SAMPLES_KEPT, _SAMPLES_NEEDED = 32, 16, 3


def take_tallies(scaling: Scaling) -> dict[int, dict[str, float]]:
    """Stops tallying. Returns the figures for each operand that was cast, by its position."""
    tallies, scaling.tallies = scaling.tallies, []
    if not tallies or tallies[0].is_meta:
        return {}
    return {
        position: {
            "amax": row[_plan.LARGEST],
            "scale": row[_plan.LOWEST_SCALE],
            "clipped": row[_plan.CLIPPED] / row[_plan.ELEMENTS],
            "underflowed": row[_plan.UNDERFLOWED] / row[_plan.ELEMENTS],
            "non_finite": row[_plan.NON_FINITE] / row[_plan.ELEMENTS],
            "recast": row[_plan.RECASTS] / row[_plan.CASTS],
        }
        for position, row in enumerate(torch.stack(tallies).tolist())
        if row[_plan.CASTS]
    }


def _stop(layers: list[Scaling]) -> None:
    for scaling in layers:
        scaling.tallies = []


class Monitor:
    """Samples every cast of the first training step, and then of every `every`-th one.

    Call `step()` after each step. On a sampled one it returns a flat dict, also passed to
    `log(metrics, step)`, and warns of a layer that clips, underflows or grows. Each rank sees its
    own tensors. No result changes, and other steps run just as without a monitor.
    """

    def __init__(
        self,
        model: nn.Module,
        every: int = 100,
        log: Callable[[dict[str, float], int], object] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Monitor takes an nn.Module, not {model!r}")
        if log is not None and not callable(log):
            raise TypeError(f"log must be a function of the metrics and the step, not {log!r}")
        options.check_sizes(every=every)
        found = ((plain_name(path), module) for path, module in model.named_modules())
        self._layers = {name: m._scaling for name, m in found if isinstance(m, Fp8Module)}
        if not self._layers:
            raise ValueError(f"this {type(model).__name__} has no FP8 layer: convert it first")
        self._every, self._log, self._steps = every, log, 0
        self._past: dict[str, deque[dict[str, float]]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES_KEPT)
        )
        self._warned: set[tuple[str, str]] = set()
        self._closer = weakref.finalize(self, _stop, list(self._layers.values()))
        self._arm()

    def _arm(self) -> None:
        for scaling in self._layers.values():
            scaling.start_tallies(
                next((p.device for p in scaling.parameters()), torch.device("cpu"))
            )

    def step(self) -> dict[str, float]:
        """Keys are `fp8/<layer>/<operand>/<figure>`, and `fp8/worst/<figure>` over all layers."""
        if not self._closer.alive:
            raise RuntimeError("this Monitor is closed")
        step, self._steps = self._steps, self._steps + 1
        metrics = self._collect(step) if step % self._every == 0 else {}
        if self._steps % self._every == 0:
            self._arm()
        if metrics and self._log is not None:
            self._log(metrics, step)
        return metrics

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collect(self, step: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        troubles = []
        for layer, scaling in self._layers.items():
            for position, figures in take_tallies(scaling).items():
                product, operand = divmod(position, _plan.OPERANDS)
                parts = (layer, f"fc{product + 1}" * (scaling.products > 1), OPERAND_NAMES[operand])
                tensor = "/".join(filter(None, parts))
                for name, value in figures.items():
                    metrics[f"fp8/{tensor}/{name}"] = value
                    if name != "scale":
                        worst = f"fp8/worst/{name}"
                        metrics[worst] = max(value, metrics.get(worst, 0.0))
                for kind, text in _drift(figures, self._past[tensor], operand).items():
                    if (tensor, kind) not in self._warned:
                        self._warned.add((tensor, kind))
                        troubles.append(f"{tensor!r} {text}")
                self._past[tensor].append(figures)
        if troubles:
            more = f", and {len(troubles) - 3} more" * (len(troubles) > 3)
            warnings.warn(
                f"transformer_fp8: at step {step}, {'; '.join(troubles[:3])}{more}. "
                "transformer_fp8.compare names the cause and a remedy.",
                RuntimeWarning,
                stacklevel=3,
            )
        return metrics


def _drift(now: dict[str, float], past: deque[dict[str, float]], operand: int) -> dict[str, str]:
    found = {}
    if now["clipped"] > _CLIPPED_LIMIT:
        found["clipped"] = f"has {now['clipped']:.1%} of its values clipped"
    best = min((sample["underflowed"] for sample in past), default=1.0)
    if now["underflowed"] > min(_UNDERFLOW_LIMIT, best + _UNDERFLOW_RISE):
        found["underflowed"] = f"has {now['underflowed']:.0%} of its values underflowed"
    # A gradient's size follows the loss scale, and GradScaler overflows it on purpose.
    if operand != _plan.GRAD_OUTPUT:
        if now["non_finite"]:
            found["non_finite"] = "holds non-finite values"
        if len(past) >= _SAMPLES_NEEDED:
            usual = statistics.median(sample["amax"] for sample in past)
            if now["amax"] > _AMAX_RISE * usual > 0:
                found["amax"] = f"has drifted: its amax rose from {usual:.3g} to {now['amax']:.3g}"
    return found
