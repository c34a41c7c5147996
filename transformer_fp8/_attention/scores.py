"""What hides or changes a score: masks, windows, biases, sinks and dropout."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core import checks
from transformer_fp8._core.warnings import warn_once

Window = tuple[int, int]
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


class Reach(NamedTuple):
    """How far back and ahead a query sees. -1 is no limit."""

    before: int
    after: int
    bottom_right: bool  # the last query faces the last key, and not the first the first

    @property
    def limited(self) -> bool:
        return self.before >= 0 or self.after >= 0

    @property
    def windowed(self) -> bool:
        return self.before >= 0 or self.after > 0


class Scores(NamedTuple):
    reach: Reach
    mask: Tensor | None
    bias: Tensor | None
    scale_bias: bool
    slopes: Tensor | None  # ALiBi's
    sinks: Tensor | None
    scale: float
    dropout: float


def check_window(window: Any) -> None:
    if window is not None and not (
        isinstance(window, tuple | list)
        and len(window) == 2
        and all(isinstance(n, int) and n >= -1 for n in window)
    ):
        raise ValueError(f"window_size must be (left, right), each -1 or more, not {window!r}")


def reach_of(
    mask_type: str, window: Window | None, bottom_right: bool | None, cached: bool
) -> Reach:
    check_window(window)
    before, after = window or (-1, -1)
    if "causal" not in mask_type:
        if (before, after) == (-1, 0):
            _warn_of_no_window(mask_type)
            after = -1
        return Reach(before, after, cached or bottom_right is not False)
    implied = cached or mask_type.endswith("bottom_right")
    if bottom_right not in (None, implied) and not cached:
        raise ValueError(
            f"bottom_right_diagonal={bottom_right} contradicts the mask type {mask_type!r}"
        )
    if after > 0:
        raise ValueError(
            f"window_size={(before, after)} looks ahead, but the mask type is {mask_type!r}"
        )
    return Reach(before, 0, implied)


@torch.compiler.assume_constant_result
def _warn_of_no_window(mask_type: str) -> bool:
    warn_once(
        "window_size=(-1, 0) means no window, as in Transformer Engine, so under the mask type "
        f"{mask_type!r} each token also sees later ones. To hide them, use a causal mask type."
    )
    return True


def check_bias(kind: str, bias: Tensor | None, slopes: Tensor | None) -> None:
    checks.check_choice("core_attention_bias_type", kind, _BIAS_TYPES)
    if (bias is not None) != kind.endswith("scale_bias"):
        verb = "needs" if bias is None else "takes no"
        raise ValueError(f"core_attention_bias_type={kind!r} {verb} core_attention_bias")
    if kind != "alibi" and slopes is not None:
        raise ValueError(f"core_attention_bias_type={kind!r} takes no alibi_slopes")


def standard_slopes(heads: int, device: torch.device) -> Tensor:
    """The ALiBi paper's slopes: a geometric series, for the largest power of two of the heads.

    The heads beyond that power take slopes from halfway between its terms.
    """
    power = 2 ** (heads.bit_length() - 1)
    steps = torch.cat(
        [
            torch.arange(1, power + 1, device=device),
            torch.arange(heads - power, device=device) + 0.5,
        ]
    )
    return torch.exp2(steps.float() * (-8 / power))
