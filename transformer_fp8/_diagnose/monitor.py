"""`Monitor`: what the casts do during training."""

from __future__ import annotations

import statistics
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable

import torch
from torch import nn

from transformer_fp8._core import checks, specs
from transformer_fp8._core.models import plain_name
from transformer_fp8._core.specs import ROLES, Role
from transformer_fp8._modules.base import Fp8Module

OPERAND_NAMES = ("input", "weight", "grad_output")
_CLIPPED_LIMIT = 1e-3
_UNDERFLOW_RISE, _UNDERFLOW_LIMIT = 0.1, 0.5
_AMAX_RISE, _SAMPLES_KEPT, _SAMPLES_NEEDED = 32, 16, 3


def take_tallies(layer: Fp8Module) -> dict[int, dict[str, float]]:
    """Stops tallying. Returns the figures for each operand that was cast, by its position."""
    tallies, layer._tallies = layer._tallies, []
    if not tallies or tallies[0].is_meta:
        return {}
    return {
        position: {
            "amax": row[specs.LARGEST],
            "scale": row[specs.LOWEST_SCALE],
            "clipped": row[specs.CLIPPED] / row[specs.ELEMENTS],
            "underflowed": row[specs.UNDERFLOWED] / row[specs.ELEMENTS],
            "non_finite": row[specs.NON_FINITE] / row[specs.ELEMENTS],
            "recast": row[specs.RECASTS] / row[specs.CASTS],
        }
        for position, row in enumerate(torch.stack(tallies).tolist())
        if row[specs.CASTS]
    }


def _stop(layers: list[Fp8Module]) -> None:
    for layer in layers:
        if isinstance(layer, Fp8Module):
            layer._tallies = []


class Monitor:
    """Watches the casts to FP8 during training, and warns of layers that are in trouble.

    Call `step()` after each training step. The monitor samples the first step, and then every
    `every`-th one. It warns of a tensor that clips, underflows, is not finite or has grown sharply.
    No result changes, and the other steps run just as they would without it. Each rank sees only
    its own tensors.

    It is also a context manager, which closes it on leaving.

    Args:
        model: A model that has at least one FP8 layer.
        every: The number of steps from one sample to the next.
        log: A function that is called as `log(metrics, step)` with each sample.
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
        checks.check_sizes(every=every)
        found = ((plain_name(path), module) for path, module in model.named_modules())
        self._layers = {name: m for name, m in found if isinstance(m, Fp8Module)}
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
        for layer in self._live_layers().values():
            devices = (parameter.device for parameter in layer.parameters(recurse=False))
            layer._start_tallies(next(devices, torch.device("cpu")))

    def _live_layers(self) -> dict[str, Fp8Module]:
        """Less those that have been reverted."""
        return {name: m for name, m in self._layers.items() if isinstance(m, Fp8Module)}

    def step(self) -> dict[str, float]:
        """Ends a training step, and gives its figures if it was sampled.

        The operands are `input`, `weight` and `grad_output`. Their figures are `amax` (the largest
        magnitude), `scale` (the lowest one used), the shares of values that were `clipped`,
        `underflowed` to zero or `non_finite`, and `recast`, the share of casts that delayed
        scaling's guard repeated.

        Returns:
            A flat dict, which is empty if the step was not sampled. Its keys are
            `fp8/<layer>/<operand>/<figure>`, and `fp8/worst/<figure>` for the largest value of each
            figure but `scale`.
        """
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
        """Stops sampling. After this, `step` raises an error."""
        self._closer()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _collect(self, step: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        troubles = []
        for layer, module in self._live_layers().items():
            for position, figures in take_tallies(module).items():
                product, operand = divmod(position, ROLES)
                product_name = f"fc{product + 1}" if module._delayed.products > 1 else ""
                parts = (layer, product_name, OPERAND_NAMES[operand])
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
            more = f", and {len(troubles) - 3} more" if len(troubles) > 3 else ""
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
    if operand != Role.GRAD_OUTPUT:
        if now["non_finite"]:
            found["non_finite"] = "holds non-finite values"
        if len(past) >= _SAMPLES_NEEDED:
            usual = statistics.median(sample["amax"] for sample in past)
            if now["amax"] > _AMAX_RISE * usual > 0:
                found["amax"] = f"has drifted: its amax rose from {usual:.3g} to {now['amax']:.3g}"
    return found
