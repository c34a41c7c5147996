"""Rotary position embedding as a function, with Transformer Engine's arguments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_fp8 import RotaryPositionEmbedding
from transformer_fp8._attention.packing import Segments
from transformer_fp8._attention.rotary import check_table
from transformer_fp8._attention.tokens import FORMATS
from transformer_fp8._core import checks
from transformer_fp8._core.extension import ops
from transformer_fp8._core.torch_internals import assert_on_device

__all__ = ["RotaryPositionEmbedding", "apply_fused_qkv_rotary_pos_emb", "apply_rotary_pos_emb"]


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotates each token's heads by the angles of its position, computing in FP32.

    Args:
        t: The heads, in `tensor_format`. Channels past the angles' width stay as they are.
        freqs: The angles, of shape `[positions, 1, 1, width]`, as `RotaryPositionEmbedding` makes
            them.
        tensor_format: `"sbhd"` for `[seq, batch, heads, width]`, `"bshd"` for
            `[batch, seq, heads, width]`, or `"thd"` for packed `[tokens, heads, width]`.
        start_positions: A tensor with the position of each sequence's first token. The default is 0
            for all.
        interleaved: Pairs each channel with its neighbour, instead of with its match in the other
            half. The angles must have been made with `interleaved=True` too.
        fused: Has no effect, since the fused kernel is the only one.
        cu_seqlens: The running total of the sequences' lengths, counting all ranks' tokens. `"thd"`
            needs it, and the other formats refuse it.
        cp_size: The number of ranks among which context parallelism divides each sequence.
        cp_rank: Which of those ranks this is.

    Returns:
        A tensor with the shape and dtype of `t`.
    """
    checks.check_choice("tensor_format", tensor_format, FORMATS)
    checks.check_sizes(cp_size=cp_size)
    checks.check_range(0, cp_size - 1, cp_rank=cp_rank)
    check_table(freqs, "freqs")
    if t.dim() != len(tensor_format):
        raise ValueError(f"t of shape {tuple(t.shape)} is not in {tensor_format} format")
    if (tensor_format == "thd") != (cu_seqlens is not None):
        verb = "needs" if cu_seqlens is None else "takes no"
        raise ValueError(f"tensor_format={tensor_format!r} {verb} cu_seqlens")

    if cu_seqlens is None:
        batch, length = t.shape[:2] if tensor_format == "bshd" else (t.shape[1], t.shape[0])
        if cp_size > 1 and length % 2:
            raise ValueError(f"cp_size={cp_size} needs an even number of tokens, not {length}")
        if length * cp_size > len(freqs):
            raise ValueError(
                f"freqs covers {len(freqs)} positions, but {length * cp_size} are needed"
            )
        positions = _in_whole(torch.arange(length, device=t.device), length, cp_size, cp_rank)
        positions = positions + _starts(start_positions, batch, t.device)[:, None]
        positions = positions if tensor_format == "bshd" else positions.t()
    else:
        segments = Segments(cu_seqlens // cp_size, None, None, len(t))
        lengths = segments.lengths[segments.sample]
        positions = _in_whole(segments.position, lengths, cp_size, cp_rank)
        starts = _starts(start_positions, segments.count, t.device).expand(segments.count)
        positions = (positions + starts[segments.sample])[None]
    if start_positions is not None or cu_seqlens is not None:
        in_range = (positions >= 0) & (positions < len(freqs))
        assert_on_device(in_range.all(), "freqs covers too few positions")

    rows = t[None] if tensor_format == "thd" else t
    turned = _turned(rows, freqs[positions, 0, 0], interleaved)
    return turned[0] if tensor_format == "thd" else turned


def _turned(rows: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    turned: Tensor
    if interleaved:
        # The kernel takes one angle for two neighbours.
        assert_on_device(
            (angles[..., ::2] == angles[..., 1::2]).all(),
            "interleaved=True needs freqs from RotaryPositionEmbedding(interleaved=True)",
        )
        turned = ops.rotary.default(rows, angles, True)
    else:
        wide = angles.to(torch.promote_types(rows.dtype, torch.float32))
        turned = ops.rotary_by_tables.default(rows, wide.cos(), wide.sin(), False)
    return turned


def _in_whole(places: Tensor, length: Tensor | int, cp_size: int, cp_rank: int) -> Tensor:
    """Of a sequence's 2 * cp_size chunks, a rank holds one from the front and one from the back."""
    if cp_size == 1:
        return places
    chunk = length // 2
    early, late = cp_rank * chunk, (2 * cp_size - 2 - cp_rank) * chunk
    return places + torch.where(places < chunk, early, late)


def _starts(start_positions: Tensor | None, sequences: int, device: torch.device) -> Tensor:
    """The cache gives an entry for each of its rows, which may be more than the batch has."""
    if start_positions is None:
        return torch.zeros(1, dtype=torch.int64, device=device)
    if start_positions.dim() != 1 or len(start_positions) < sequences:
        raise ValueError(
            f"start_positions of shape {tuple(start_positions.shape)} does not cover {sequences} "
            "sequences"
        )
    return start_positions[:sequences].to(device)


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits a joint projection into queries, keys and values, and rotates the first two.

    Args:
        qkv: A tensor in `tensor_format`, with one head for each key. Its last axis holds that key's
            queries, then the key, then the value.
        q_freqs: The queries' angles, as `RotaryPositionEmbedding` makes them.
        k_freqs: The keys' angles.
        qkv_split_arg_list: The widths of the three parts of the last axis. The first is a multiple
            of the second.
        tensor_format: `"sbhd"` for `[seq, batch, heads, width]`, `"bshd"` for
            `[batch, seq, heads, width]`, or `"thd"` for packed `[tokens, heads, width]`.
        start_positions: A tensor with the position of each sequence's first token. The default is 0
            for all.
        interleaved: Pairs each channel with its neighbour, instead of with its match in the other
            half. The angles must have been made with `interleaved=True` too.
        cu_seqlens: The running total of the sequences' lengths, counting all ranks' tokens. `"thd"`
            needs it, and the other formats refuse it.
        cp_size: The number of ranks among which context parallelism divides each sequence.
        cp_rank: Which of those ranks this is.

    Returns:
        The rotated queries, the rotated keys, and the values.
    """
    query, key, value = qkv.split(list(qkv_split_arg_list), -1)
    query = torch.unflatten(query, -1, (-1, key.shape[-1])).flatten(-3, -2)
    query, key = (
        apply_rotary_pos_emb(
            heads,
            freqs,
            tensor_format,
            start_positions,
            interleaved,
            cu_seqlens=cu_seqlens,
            cp_size=cp_size,
            cp_rank=cp_rank,
        )
        for heads, freqs in ((query, q_freqs), (key, k_freqs))
    )
    return query, key, value
