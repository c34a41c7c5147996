"""The options of a parameter group: their checks, and what a checkpoint may change."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from transformer_fp8._core import checks
from transformer_fp8._optim import state

# These say which optimizer this is and how it holds its memory, so no checkpoint changes them.
_OF_THE_JOB = (
    "decoupled_weight_decay",
    "bias_correction",
    "state",
    "remainders",
    "step_in_backward",
    "state_version",
)
_NOT_IMPLEMENTED = ("amsgrad", "capturable", "differentiable")
# Dropped from a loaded group. The first four only say how torch's optimizer computed its steps.
# Transformer Engine's keeps `step` in the group, and we keep it in each parameter's state.
_OF_THE_PAST = ("foreach", "fused", "capturable", "differentiable", "step")


def refuse_unimplemented(options: Mapping[str, Any]) -> None:
    for name in _NOT_IMPLEMENTED:
        if options.get(name):
            raise NotImplementedError(f"{name}={options[name]!r} is not implemented")


def check(group: Mapping[str, Any]) -> None:
    refuse_unimplemented(group)
    checks.check_choice("state", group["state"], state.MOMENT_DTYPES)
    for name in ("remainders", "step_in_backward", "maximize"):
        checks.check_choice(name, group[name], (False, True))
    checks.check_sizes(0, seed=group["seed"])
    if group["seed"] >= 2**63:
        raise ValueError(f"seed must be below 2**63, not {group['seed']}")
    for name in ("lr", "eps", "weight_decay"):
        if not _is_from_zero_to(math.inf, group[name]):
            raise ValueError(f"{name} must be a number of at least 0, not {group[name]!r}")
    betas = group["betas"]
    is_pair = hasattr(betas, "__len__") and len(betas) == 2
    if not (is_pair and all(_is_from_zero_to(1, beta) for beta in betas)):
        raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas!r}")


def _is_from_zero_to(limit: float, value: Any) -> bool:
    is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
    return is_number and bool(0 <= value < limit)


def loaded(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    if (version := saved.get("state_version", state.VERSION)) != state.VERSION:
        raise ValueError(
            f"the optimizer's state is of version {version!r}, and this release reads "
            f"{state.VERSION}. Upgrade transformer_fp8."
        )
    group = {**own, **{key: value for key, value in saved.items() if key not in _OF_THE_PAST}}
    group.update({key: own[key] for key in _OF_THE_JOB})
    check(group)
    return group
