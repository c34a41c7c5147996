"""Sequences laid end to end (the thd format), and the way there and back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._attention.cache import on_device
from transformer_fp8._core.checks import check_choice
from transformer_fp8._core.torch_internals import assert_on_device, version


@dataclass(frozen=True, eq=False)
class Packing:
    """Where packed tokens came from, as `pack` returns it.

    Attributes:
        cu_seqlens: The running total of the sequences' lengths, starting at 0.
        max_seqlen: The length of the longest sequence.
        indices: Each token's place in the padded tensor's first two axes, once those are flattened.
        padded_shape: The sizes of those two axes.
    """

    cu_seqlens: Tensor
    max_seqlen: int
    indices: Tensor
    padded_shape: tuple[int, int]

    @property
    def kwargs(self) -> dict[str, Any]:
        """The lengths as keywords for a packed layer, as in `layer(tokens, **packing.kwargs)`."""
        lengths = {"max_seqlen_q": self.max_seqlen, "max_seqlen_kv": self.max_seqlen}
        return {"cu_seqlens_q": self.cu_seqlens, "cu_seqlens_kv": self.cu_seqlens, **lengths}


def pack(padded: Tensor, padding_mask: Tensor, qkv_format: str = "bshd") -> tuple[Tensor, Packing]:
    """Drops a batch's padding and lays its sequences end to end, in the layout `"thd"`.

    This waits for the device, so pack once for a whole stack of layers.

    Args:
        padded: A tensor of shape `[batch, seq, ...]`, or `[seq, batch, ...]`.
        padding_mask: A boolean tensor of shape `[batch, seq]` or `[batch, 1, 1, seq]`, which is
            True at padding. For a Hugging Face mask, pass `attention_mask == 0`.
        qkv_format: `"bshd"` if `padded` is batch-first, or `"sbhd"` if it is sequence-first.

    Returns:
        The real tokens, of shape `[tokens, ...]`, and a `Packing` for the layers and for `unpack`.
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
    padded_shape = padded.shape[0], padded.shape[1]
    places = torch.arange(math.prod(padded_shape), device=padded.device).view(padded_shape)
    places = places if qkv_format == "bshd" else places.t()
    if padding_mask.shape not in (places.shape, (len(places), 1, 1, places.shape[1])):
        raise ValueError(
            f"padding_mask of shape {tuple(padding_mask.shape)} does not fit {qkv_format} input of "
            f"shape {tuple(padded.shape)}"
        )
    real = ~padding_mask.reshape(places.shape).to(padded.device)
    lengths = real.sum(1)
    on_host = lengths.tolist()
    packing = Packing(
        cumulative(on_host, padded.device),
        max(on_host, default=0),
        places[real],
        padded_shape,
    )
    return padded.flatten(0, 1).index_select(0, packing.indices), packing


def unpack(tokens: Tensor, packing: Packing) -> Tensor:
    """Puts packed tokens back in their places, with zeros for the padding.

    Args:
        tokens: A tensor with a row for each token that was packed.
        packing: The `Packing` that `pack` returned.

    Returns:
        A tensor whose first two axes are those of the tensor that was packed.
    """
    if len(tokens) != len(packing.indices):
        raise ValueError(f"{len(packing.indices)} tokens were packed, but there are {len(tokens)}")
    padded = tokens.new_zeros(packing.padded_shape[0] * packing.padded_shape[1], *tokens.shape[1:])
    return torch.unflatten(padded.index_copy(0, packing.indices, tokens), 0, packing.padded_shape)


def cumulative(lengths: list[int], device: torch.device) -> Tensor:
    """`cu_seqlens` that remember their lengths, so that nobody need wait to read them back."""
    lengths_on_device = on_device([0, *lengths], device)
    if torch.compiler.is_compiling():
        return lengths_on_device.cumsum(0, dtype=torch.int32)
    # A tensor made in inference mode has no version, so a write to it would go unnoticed.
    with torch.inference_mode(False):
        cu_seqlens = lengths_on_device.cumsum(0, dtype=torch.int32)
    vars(cu_seqlens)["_lengths"] = lengths, version(cu_seqlens)
    return cu_seqlens


def _remembered(cu_seqlens: Tensor) -> list[int] | None:
    """None once the tensor has been written to."""
    match vars(cu_seqlens).get("_lengths"):
        case (list() as lengths, then):
            return lengths if then == version(cu_seqlens) else None
    return None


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
    """Where each sequence lies among thd tokens. Making one never waits for the device."""

    def __init__(
        self, cu_seqlens: Tensor, padded: Tensor | None, longest: int | None, total: int
    ) -> None:
        check_cumulative(cu_seqlens)
        edges = (cu_seqlens if padded is None else padded).long()
        if edges.shape != cu_seqlens.shape:
            raise ValueError(f"padded cu_seqlens has {len(edges)} entries, not {len(cu_seqlens)}")
        self.count, self.has_gaps = len(cu_seqlens) - 1, padded is not None
        self.starts, self.lengths = edges[:-1], cu_seqlens.diff()
        self.cu_seqlens = cu_seqlens

        readable = cu_seqlens.is_cpu and not torch.compiler.is_compiling()
        self._on_host: list[int] | None = None
        if not torch.compiler.is_compiling():
            self._on_host = self.lengths.tolist() if readable else _remembered(cu_seqlens)
        self.longest = longest  # None if only the device knows
        if longest is None and self._on_host is not None:
            self.longest = max(self._on_host)
        self.length_limit = total if self.longest is None else self.longest
        self.fill_the_tokens = (
            self._on_host is not None and not self.has_gaps and sum(self._on_host) == total
        )

        starts, lengths = self.starts, self.lengths
        fits = (lengths >= 0) & (lengths <= self.length_limit) & (lengths <= edges.diff())
        valid = (fits & (starts >= 0) & (starts + lengths <= total)).all()
        if readable and not valid:
            raise ValueError(
                f"cu_seqlens {cu_seqlens.tolist()} does not describe {total} tokens in sequences "
                f"of at most {self.length_limit}"
            )
        assert_on_device(valid, "cu_seqlens does not fit the tokens or max_seqlen")

        tokens = torch.arange(total, device=edges.device)
        self.sample = (torch.searchsorted(starts.contiguous(), tokens, right=True) - 1).clamp_min(0)
        offset = tokens - starts[self.sample]
        self.keep = (offset >= 0) & (offset < lengths[self.sample])
        self.position = torch.where(self.keep, offset, 0)

    def spans(self) -> Tensor:
        """Each sequence's row, start and length, on the host. Waits unless they are known."""
        starts, lengths = self.starts, self.lengths
        if self._on_host is not None and not (self.has_gaps or lengths.is_cpu):
            lengths = torch.tensor(self._on_host, device="cpu")
            starts = lengths.cumsum(0) - lengths
        spans = torch.stack([torch.zeros_like(starts), starts, lengths.long()], 1)
        return spans if spans.is_meta else spans.cpu()

    # A [sequences, longest] grid is for the cache and for a bias, which have that size themselves.

    def _steps(self) -> Tensor:
        longest = int(self.lengths.max()) if self.longest is None else self.longest
        return torch.arange(longest, device=self.lengths.device)

    def grid_keep(self) -> Tensor:
        return self._steps() < self.lengths[:, None]

    def to_grid(self, tokens: Tensor) -> Tensor:
        """Places outside `grid_keep` hold arbitrary tokens."""
        places = (self.starts[:, None] + self._steps()).clamp_max(len(tokens) - 1)
        if len(tokens) == 0:
            return tokens.new_zeros(*places.shape, *tokens.shape[1:]) + tokens.sum()
        return torch.unflatten(tokens.index_select(0, places.flatten()), 0, places.shape)

    def from_grid(self, grid: Tensor) -> Tensor:
        tokens = grid.flatten(0, 1).index_select(0, self.sample * grid.shape[1] + self.position)
        return torch.where(self.keep[:, None, None], tokens, 0)
