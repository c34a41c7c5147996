"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._attention.cache import Step
from transformer_fp8._attention.tokens import Side, positions
from transformer_fp8._core import checks
from transformer_fp8._core.extension import ops
from transformer_fp8._core.torch_internals import assert_on_device


def _real(device: torch.device) -> torch.device:
    """Checkpoints often leave the frequencies out, so they are real even in a model on meta."""
    return torch.device("cpu") if device.type == "meta" else device


class RotaryPositionEmbedding(nn.Module):
    """Makes the angles for rotary position embedding (RoPE).

    The attention layers take them as `rotary_pos_emb`. The angles stay in FP32 even if the model is
    cast to another dtype.

    Args:
        dim: The width of an attention head.
        rotary_percent: The share of a head's channels that is rotated, from 0 to 1. The rest pass
            through unchanged.
        seq_len_interpolation_factor: Stretches the context. Positions are divided by this factor,
            or by `max_seq_len / pretrained_max_position_embeddings` if that is larger.
        pretrained_max_position_embeddings: The context length that the model was trained on. Give
            both this and the factor, or neither.
        rotary_base: The base of the frequencies, which Hugging Face calls `rope_theta`.
        interleaved: Pairs each channel with its neighbour. By default, as in Hugging Face's Llama,
            the first half of the rotated channels pairs with the second.
    """

    inv_freq: Tensor
    _given: Tensor | None = None  # transformers' frequencies, if they were assigned

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        checks.check_sizes(dim=dim)
        checks.check_range(0, 1, rotary_percent=rotary_percent)
        if (seq_len_interpolation_factor is None) != (pretrained_max_position_embeddings is None):
            raise ValueError(
                f"seq_len_interpolation_factor={seq_len_interpolation_factor} and "
                f"pretrained_max_position_embeddings={pretrained_max_position_embeddings} "
                "only work together"
            )
        super().__init__()
        self.dim = int(dim * rotary_percent)
        self.rotary_base, self.interleaved = rotary_base, interleaved
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.register_buffer("inv_freq", self._frequencies(_real(torch.get_default_device())))

    def _frequencies(self, device: torch.device) -> Tensor:
        if self._given is not None and not self._given.is_meta:
            return self._given.to(device, copy=True)
        steps = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)
        frequencies: Tensor = 1 / self.rotary_base ** (steps / self.dim)
        return frequencies

    def __setattr__(self, name: str, value: Any) -> None:
        """Models assign transformers' frequencies, which are marked to stay out of checkpoints.

        Nothing would compute them again, so `from_pretrained` would leave them as garbage.
        """
        if name == "inv_freq" and not getattr(value, "persistent", True):
            value = value.detach()
            self._given = value.clone()
        super().__setattr__(name, value)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *report: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *report)
        _, missing_keys, _, _ = report
        is_known = self._given is not None and not self._given.is_meta
        if is_known and prefix + "inv_freq" in missing_keys:
            missing_keys.remove(prefix + "inv_freq")

    def reset_parameters(self) -> None:
        """Computes the frequencies again."""
        self.inv_freq = self._frequencies(_real(self.inv_freq.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follows the device but not the dtype: BF16 frequencies would spoil long positions."""
        device = fn(self.inv_freq).device
        self.inv_freq = (
            self._frequencies(device) if self.inv_freq.is_meta else self.inv_freq.to(device)
        )
        return self

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """Computes the angles for a run of positions.

        Args:
            max_seq_len: The number of positions.
            offset: The first position.

        Returns:
            An FP32 tensor of shape `[max_seq_len, 1, 1, rotated_channels]`.
        """
        places = torch.arange(
            offset, offset + max_seq_len, dtype=torch.float32, device=self.inv_freq.device
        )
        if self.seq_len_interpolation_factor and self.pretrained_max_position_embeddings:
            stretch = max_seq_len / self.pretrained_max_position_embeddings
            places = places / max(self.seq_len_interpolation_factor, stretch)
        angles = places[:, None] * self.inv_freq.float()
        # The two channels of a pair share an angle, and lie side by side or half a width apart.
        by_channel = torch.stack([angles, angles], -1 if self.interleaved else -2).flatten(1)
        return by_channel[:, None, None]


def check_table(table: Tensor, name: str = "rotary_pos_emb") -> None:
    if table.dim() != 4 or table.shape[1:3] != (1, 1):
        raise ValueError(f"{name} must have shape [seq, 1, 1, dim], not {tuple(table.shape)}")


def rotated(
    heads: Tensor,
    table: Tensor,
    side: Side,
    step: Step | None,
    interleaved: bool,
    real: Tensor | None = None,
) -> Tensor:
    """Turns each token of `heads` by the table's row for its position.

    `real` is `[batch, tokens so far]`. Given that, positions count only the real tokens.
    """
    check_table(table)
    segments = side.segments
    table = table[:, 0, 0].to(heads.device) if heads.is_meta else table[:, 0, 0]
    length: int | None = heads.shape[1 if side.format == "bshd" else 0]
    if segments is not None:
        length = segments.longest
    if length is None:
        assert_on_device(
            (side.lengths() <= len(table)).all(), "rotary_pos_emb covers too few positions"
        )
        length = len(table)
    if (needed := length if step is None else max(step.totals)) > len(table):
        raise ValueError(f"rotary_pos_emb covers {len(table)} positions, but {needed} are needed")

    places = None if step is None else positions(step, length, table.device)
    if real is not None and segments is None:
        counted = (real.cumsum(1) - 1).clamp_min(0)
        places = counted if places is None else counted.gather(1, places)
    angles = table[None, :length] if places is None else table[places]
    output: Tensor
    if segments is None:
        output = ops.rotary.default(heads, side.from_grid(angles), interleaved)
    else:
        angles = angles[0 if step is None else segments.sample, segments.position]
        output = ops.rotary.default(heads[None], angles[None], interleaved).squeeze(0)
    return output
