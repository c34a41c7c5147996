"""Works out, from Transformer Engine's many arguments, which tokens are real and where they sit."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._attention.cache import InferenceParams, Step, on_device
from transformer_fp8._attention.packing import Segments, check_cumulative, cumulative
from transformer_fp8._core.checks import check_choice
from transformer_fp8._core.torch_internals import assert_on_device
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._parallel.context import Exchange

FORMATS = ("sbhd", "bshd", "thd")
_MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "arbitrary",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
)
Mask = Tensor | tuple[Tensor | None, Tensor | None] | None


def token_axes(format: str) -> int:
    """How many axes come before the heads: the batch and the sequence, or the packed tokens."""
    return 1 if format == "thd" else 2


def mask_type_named(name: str) -> str:
    spelled = str(name).replace(",", "_").replace("causal_padding", "padding_causal")
    check_choice("the attention mask type", spelled, _MASK_TYPES)
    return spelled


class Lengths(NamedTuple):
    """One side's `cu_seqlens`, `cu_seqlens_padded` and `max_seqlen`."""

    cumulative: Tensor | None
    padded: Tensor | None
    longest: int | None


def take_lengths(arguments: dict[str, Any]) -> tuple[Lengths, Lengths]:
    """Removes the six length keywords from `arguments`."""
    patterns = ("cu_seqlens_{}", "cu_seqlens_{}_padded", "max_seqlen_{}")
    queries, keys = (
        Lengths(*[arguments.pop(p.format(side), None) for p in patterns]) for side in ("q", "kv")
    )
    # Hints for Transformer Engine's kernels. Gaps are always honoured here, and always zeroed.
    arguments.pop("fast_zero_fill", None)
    arguments.pop("pad_between_seqs", None)
    return queries, keys


class Side(NamedTuple):
    """The queries' or the keys' tokens."""

    format: str
    grid_keep: Tensor | None  # [batch, tokens]; None if all are real, or if they are packed
    segments: Segments | None = None

    @property
    def keep(self) -> Tensor | None:
        """Shaped like the hidden states' leading axes."""
        if self.segments is not None:
            return None if self.segments.fill_the_tokens else self.segments.keep
        if self.grid_keep is not None and self.format == "sbhd":
            return self.grid_keep.t()
        return self.grid_keep

    def to_grid(self, tensor: Tensor) -> Tensor:
        if self.segments is not None:
            return self.segments.to_grid(tensor)
        return tensor.transpose(0, 1) if self.format == "sbhd" else tensor

    def from_grid(self, grid: Tensor) -> Tensor:
        return self.to_grid(grid) if self.segments is None else self.segments.from_grid(grid)

    def to_rows(self, tensor: Tensor) -> Tensor:
        """Like `to_grid`, but always a view: packed tokens stay in one row."""
        return self.to_grid(tensor) if self.segments is None else tensor[None]

    def from_rows(self, rows: Tensor) -> Tensor:
        return self.to_grid(rows) if self.segments is None else rows.squeeze(0)

    def lengths(self) -> Tensor:
        """Of a side that is padded or packed."""
        if self.segments is not None:
            return self.segments.lengths
        assert self.grid_keep is not None
        return self.grid_keep.sum(1)


class Pairing(enum.Enum):
    """What the host knows of how the keys' padding or packing relates to the queries'."""

    UNRELATED = enum.auto()
    PRESUMED = enum.auto()  # self-attention, but each side has its own mask or lengths
    SAME = enum.auto()
    SAME_TAIL = enum.auto()  # the same, and all padding is at the end


class Tokens(NamedTuple):
    queries: Side
    keys: Side
    mask: Tensor | None = None  # an arbitrary mask
    pairing: Pairing = Pairing.UNRELATED
    step: Step | None = None
    cached_keep: Tensor | None = None
    cache_masked: bool = False  # a mask hides more of the cache than the room not yet filled
    exchanges: tuple[Exchange, ...] = ()  # under context parallelism, the queries' and the keys'


def find_tokens(
    format: str,
    mask_type: str,
    mask: Mask,
    query: Tensor,
    key: Tensor,
    lengths: tuple[Lengths, Lengths],
    cache: InferenceParams | None,
    cross: bool,
) -> Tokens:
    """Only the leading axes of `query` and `key` are read, so hidden states will do."""
    check_choice("qkv_format", format, FORMATS)
    axes = token_axes(format)
    same_tokens = not cross and query.shape[:axes] == key.shape[:axes]
    query_lengths, key_lengths = lengths
    if same_tokens and key_lengths.cumulative is None:
        key_lengths = query_lengths
    if format == "thd":
        if mask is not None:
            raise ValueError(
                "thd input has no padding and takes no attention_mask: pass cu_seqlens_q"
            )
        return _packed(query, key, query_lengths, key_lengths, cache, same_tokens)

    query_shape, key_shape = _batch_and_length(query, format), _batch_and_length(key, format)
    arbitrary, query_mask, key_mask = _sort_mask(mask, mask_type)
    if cache is not None:
        batch, length = query_shape
        step = cache._current(batch, length)
        keep, cached_keep = _cached(step, length, key_mask, query.device)
        side, masked = Side(format, keep), key_mask is not None
        return Tokens(side, side, arbitrary, Pairing.UNRELATED, step, cached_keep, masked)

    if same_tokens and query_mask is None and mask_type != "arbitrary":
        query_mask = key_mask
    query_keep = _keep(query_mask, query_lengths, query_shape)
    key_keep = _keep(key_mask, key_lengths, key_shape)
    if "padding" in mask_type and query_keep is None and key_keep is None:
        raise ValueError(f"the mask type {mask_type!r} needs an attention_mask or cu_seqlens_q")
    pairing = Pairing.UNRELATED
    if query_keep is not None and key_keep is not None and query_shape == key_shape:
        if query_mask is not None and query_mask is key_mask:
            pairing = Pairing.SAME
        elif query_mask is key_mask and query_lengths.cumulative is key_lengths.cumulative:
            pairing = Pairing.SAME_TAIL
        elif same_tokens:
            pairing = Pairing.PRESUMED
    return Tokens(Side(format, query_keep), Side(format, key_keep), arbitrary, pairing)


def _batch_and_length(tensor: Tensor, format: str) -> tuple[int, int]:
    first, second = tensor.shape[:2]
    return (first, second) if format == "bshd" else (second, first)


def _is_padding(mask: object) -> bool:
    return (
        isinstance(mask, Tensor)
        and mask.dtype == torch.bool
        and mask.dim() == 4
        and mask.shape[1:3] == (1, 1)
    )


def _sort_mask(mask: Mask, mask_type: str) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """An arbitrary mask, the queries' padding mask and the keys'."""
    if mask_type == "arbitrary":
        if not isinstance(mask, Tensor):
            raise ValueError(f"the mask type 'arbitrary' needs one attention_mask, not {mask!r}")
        return (None, None, mask) if _is_padding(mask) else (mask, None, None)
    pair = mask if isinstance(mask, tuple | list) else (None, mask)
    if len(pair) == 2 and all(item is None or _is_padding(item) for item in pair):
        return None, pair[0], pair[1]
    found = " and ".join(
        f"{item.dtype} {tuple(item.shape)}" for item in pair if isinstance(item, Tensor)
    )
    if "padding" in mask_type:
        raise ValueError(
            f"a padding mask is boolean [batch, 1, 1, seq] and True at padding, not {found}"
        )
    _warn_ignored(mask_type)
    return None, None, None


@torch.compiler.assume_constant_result
def _warn_ignored(mask_type: str) -> bool:
    warn_once(
        "attention_mask is ignored, as by Transformer Engine's fused kernels: the mask type is "
        f"{mask_type!r} and the mask is not a boolean [batch, 1, 1, seq] padding mask. Use the "
        "mask type 'arbitrary'."
    )
    return True


def _real(mask: Tensor, shape: Any) -> Tensor:
    if mask.shape[0] not in (1, shape[0]) or mask.shape[3] != shape[1]:
        raise ValueError(
            f"a padding mask of shape {tuple(mask.shape)} does not fit "
            f"{shape[0]} sequences of {shape[1]}"
        )
    return ~mask[:, 0, 0].expand(shape)


def _check_no_gaps(padded: Tensor, unpadded: Tensor | None, shape: Any) -> None:
    """Only packed input has gaps. Other input's padded lengths must say that there are none."""
    if padded is unpadded:
        return
    message = (
        "cu_seqlens_q_padded and cu_seqlens_kv_padded need thd input, unless they repeat "
        "cu_seqlens or the input's shape"
    )
    batch, length = shape
    if padded.shape != (batch + 1,):
        raise ValueError(f"{message}. They have shape {tuple(padded.shape)}.")
    repeats = (padded.diff() == length).all()
    if unpadded is not None and unpadded.shape == padded.shape:
        repeats = repeats | (padded == unpadded).all()
    if padded.is_cpu and not torch.compiler.is_compiling() and not repeats:
        raise ValueError(f"{message}. They are {padded.tolist()}.")
    assert_on_device(repeats, message)


def _keep(mask: Tensor | None, lengths: Lengths, shape: Any) -> Tensor | None:
    if lengths.padded is not None:
        _check_no_gaps(lengths.padded, lengths.cumulative, shape)
    if mask is not None:
        return _real(mask, shape)
    if lengths.cumulative is None:
        return None
    check_cumulative(lengths.cumulative)
    return (
        torch.arange(shape[1], device=lengths.cumulative.device)
        < lengths.cumulative.diff()[:, None]
    )


def _first(counts: list[int], length: int, device: torch.device) -> Tensor | None:
    """A `[batch, length]` mask of each row's first `counts` places, or None if that is all."""
    if min(counts) == length:
        return None
    return torch.arange(length, device=device) < on_device(counts, device)[:, None]


def _cached(
    step: Step, length: int, mask: Tensor | None, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Which new tokens are real, and which cached ones. A mask covers the whole sequence so far."""
    total = max(step.totals)
    keep, cached_keep = _first(step.new, length, device), _first(step.totals, total, device)
    if mask is None:
        return keep, cached_keep
    real = _real(mask[..., :total], (len(step.new), total))
    fresh = real.gather(1, positions(step, length, device))
    keep = fresh if keep is None else fresh & keep
    cached_keep = real if cached_keep is None else real & cached_keep
    return keep, cached_keep


def positions(step: Step, length: int, device: torch.device) -> Tensor:
    """Each new token's place in the cache, as `[batch, length]`. Padding gets any valid place."""
    past = on_device(step.past, device)
    return (past[:, None] + torch.arange(length, device=device)).clamp_max(max(step.totals) - 1)


def _packed(
    query: Tensor,
    key: Tensor,
    query_lengths: Lengths,
    key_lengths: Lengths,
    cache: InferenceParams | None,
    same_tokens: bool,
) -> Tokens:
    step = None if cache is None else cache._current()
    if step is not None:
        bounds = cumulative(step.new, query.device)
        query_lengths = key_lengths = Lengths(bounds, query_lengths.padded, max(step.new))

    def side(given: Lengths, tensor: Tensor, name: str) -> Side:
        if given.cumulative is None:
            raise ValueError(f"thd input needs cu_seqlens_{name}")
        segments = Segments(given.cumulative, given.padded, given.longest, len(tensor))
        return Side("thd", None, segments)

    queries = side(query_lengths, query, "q")
    alike = (
        query_lengths.cumulative is key_lengths.cumulative
        and query_lengths.padded is key_lengths.padded
    )
    keys = queries if alike and len(query) == len(key) else side(key_lengths, key, "kv")
    if step is None:
        if keys is queries:
            return Tokens(queries, keys, pairing=Pairing.SAME_TAIL)
        return Tokens(queries, keys, pairing=Pairing.PRESUMED if same_tokens else Pairing.UNRELATED)
    return Tokens(
        queries, keys, step=step, cached_keep=_first(step.totals, max(step.totals), query.device)
    )


def without_padding(hidden: Tensor, keep: Tensor | None) -> Tensor:
    """Zeroes the padding by selection, since multiplying by zero would keep a NaN."""
    return hidden if keep is None else torch.where(keep.unsqueeze(-1), hidden, 0)
