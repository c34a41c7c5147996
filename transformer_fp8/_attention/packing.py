"""Sequences laid end to end (the thd format), and the way there and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._layers.options import check_choice


@dataclass(frozen=True, eq=False)
class Packing:
    """Where packed tokens came from. `layer(tokens, **packing.kwargs)` runs a thd layer on them."""

    cu_seqlens: Tensor
    max_seqlen: int
    indices: Tensor  # into the padded tensor's first two axes, flattened
    padded_shape: tuple[int, int]

    @property
    def kwargs(self) -> dict[str, Any]:
        lengths = {"max_seqlen_q": self.max_seqlen, "max_seqlen_kv": self.max_seqlen}
        return {"cu_seqlens_q": self.cu_seqlens, "cu_seqlens_kv": self.cu_seqlens, **lengths}


def pack(padded: Tensor, padding_mask: Tensor, qkv_format: str = "bshd") -> tuple[Tensor, Packing]:
    """Drops the padding from `[batch, seq, ...]`, or from `[seq, batch, ...]` with "sbhd".

    `padding_mask` is boolean, `[batch, seq]` or `[batch, 1, 1, seq]`, and True at padding. This
    waits for the device, so pack once for the whole stack.
    """
    check_choice("qkv_format", qkv_format, ("bshd", "sbhd"))
    if padding_mask.dtype != torch.bool:
        raise TypeError(
            f"padding_mask must be boolean and True at padding, not {padding_mask.dtype}. "
            "For a Hugging Face mask, pass attention_mask == 0."
        )
    if padded.dim() < 2:
        raise ValueError(
            f"a padded tensor has batch and sequence axes, not shape {tuple(padded.shape)}"
        )
    places = torch.arange(padded.shape[0] * padded.shape[1], device=padded.device).view(
        padded.shape[:2]
    )
    places = places if qkv_format == "bshd" else places.t()
    if padding_mask.shape not in (places.shape, (len(places), 1, 1, places.shape[1])):
        raise ValueError(
            f"padding_mask of shape {tuple(padding_mask.shape)} does not fit {qkv_format} input of "
            f"shape {tuple(padded.shape)}"
        )
    real = ~padding_mask.reshape(places.shape).to(padded.device)
    lengths = real.sum(1)
    cu_seqlens = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    packing = Packing(
        cu_seqlens,
        max(lengths.tolist(), default=0),
        places[real],
        (padded.shape[0], padded.shape[1]),
    )
    return padded.flatten(0, 1).index_select(0, packing.indices), packing


def unpack(tokens: Tensor, packing: Packing) -> Tensor:
    """Puts packed tokens back in their places, with zeros for the padding."""
    if len(tokens) != len(packing.indices):
        raise ValueError(f"{len(packing.indices)} tokens were packed, but there are {len(tokens)}")
    padded = tokens.new_zeros(packing.padded_shape[0] * packing.padded_shape[1], *tokens.shape[1:])
    return padded.index_copy(0, packing.indices, tokens).unflatten(0, packing.padded_shape)


def check_cumulative(cu_seqlens: Tensor) -> None:
    if (
        cu_seqlens.dim() != 1
        or len(cu_seqlens) < 2
        or cu_seqlens.dtype not in (torch.int32, torch.int64)
    ):
        raise ValueError(
            f"cu_seqlens must be [batch + 1] integers, not {cu_seqlens.dtype} of shape "
            f"{tuple(cu_seqlens.shape)}"
        )


class Segments:
    """Maps thd tokens to a `[batch, longest]` grid for the attention kernel alone.

    With `longest` given, nothing here waits for the device.
    """

    def __init__(
        self, cu_seqlens: Tensor, padded: Tensor | None, longest: int | None, total: int
    ) -> None:
        check_cumulative(cu_seqlens)
        bounds = (cu_seqlens if padded is None else padded).long()
        if bounds.shape != cu_seqlens.shape:
            raise ValueError(f"padded cu_seqlens has {len(bounds)} entries, not {len(cu_seqlens)}")
        starts, lengths = bounds[:-1], cu_seqlens.diff()
        longest = int(lengths.max()) if longest is None else longest
        fits = (lengths >= 0) & (lengths <= longest) & (lengths <= bounds.diff())
        valid = (fits & (starts >= 0) & (starts + lengths <= total)).all()
        if valid.is_cpu and not torch.compiler.is_compiling() and not valid:
            raise ValueError(
                f"cu_seqlens {cu_seqlens.tolist()} does not describe {total} tokens in sequences "
                f"of at most {longest}"
            )
        torch._assert_async(valid, "cu_seqlens does not fit the tokens or max_seqlen")

        steps, tokens = (
            torch.arange(longest, device=bounds.device),
            torch.arange(total, device=bounds.device),
        )
        self.grid_keep = steps < lengths[:, None]
        self._grid_token = torch.where(self.grid_keep, starts[:, None] + steps, 0)
        self.sample = (torch.searchsorted(starts.contiguous(), tokens, right=True) - 1).clamp_min(0)
        offset = tokens - starts[self.sample]
        self.keep = (offset >= 0) & (offset < lengths[self.sample])
        self.position = torch.where(self.keep, offset, 0)

    def to_grid(self, tokens: Tensor) -> Tensor:
        """Places outside `grid_keep` hold arbitrary tokens."""
        if len(tokens) == 0:
            return tokens.new_zeros(*self.grid_keep.shape, *tokens.shape[1:]) + tokens.sum()
        return tokens.index_select(0, self._grid_token.flatten()).unflatten(0, self.grid_keep.shape)

    def from_grid(self, grid: Tensor) -> Tensor:
        tokens = grid.flatten(0, 1).index_select(0, self.sample * grid.shape[1] + self.position)
        return torch.where(self.keep[:, None], tokens, 0)
