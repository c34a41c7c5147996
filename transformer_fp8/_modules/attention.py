"""`DotProductAttention`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._attention.packing import in_buckets
from transformer_fp8._attention.shared import find_all_tokens
from transformer_fp8._attention.tokens import (
    FORMATS,
    Mask,
    Tokens,
    mask_type_named,
    take_lengths,
)
from transformer_fp8._core import checks, options
from transformer_fp8._core.extension import ops
from transformer_fp8._modules import inputs
from transformer_fp8._modules.base import TeModule
from transformer_fp8._parallel.context import ContextParallel, Ranks
from transformer_fp8._parallel.tensor import GetTracker, TensorParallel

Window = tuple[int, int]
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def _check_window(window: Any) -> None:
    if window is not None and not (
        isinstance(window, tuple | list)
        and len(window) == 2
        and all(isinstance(n, int) and n >= -1 for n in window)
    ):
        raise ValueError(f"window_size must be (left, right), each -1 or more, not {window!r}")


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """The ALiBi paper's: a geometric series, filled in from the next one if heads is no power of
    2."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.cat(
        [
            torch.arange(1, power + 1, device=device),
            torch.arange(heads - power, device=device) + 0.5,
        ]
    )
    return torch.exp2(steps.float() * (-8 / power))


class DotProductAttention(TensorParallel, ContextParallel, TeModule):
    """Transformer Engine's attention, over PyTorch's fused kernels, always in high precision.

    In a mask, True excludes. Padding may be on either side; padded queries, and queries that may
    see nothing, give zeros. The output merges the heads.
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        *,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker | None = None,
        cp_group: Any = None,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        layer_number: int | None = None,
        name: str | None = None,
        **unsupported: Any,
    ) -> None:
        options.reject_unsupported("DotProductAttention", unsupported)
        widths = tuple(kv_channels) if isinstance(kv_channels, tuple | list) else (kv_channels,) * 2
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        checks.check_sizes(
            num_attention_heads=num_attention_heads, num_gqa_groups=groups, kv_channels=min(widths)
        )
        if num_attention_heads % groups:
            raise ValueError(
                f"num_attention_heads ({num_attention_heads}) must be a multiple of "
                f"num_gqa_groups ({groups})"
            )
        checks.check_range(0, 1, attention_dropout=attention_dropout)
        checks.check_choice("qkv_format", qkv_format, FORMATS)
        checks.check_choice("attention_type", attention_type, ("self", "cross"))
        _check_window(window_size)
        super().__init__()
        self._join(tp_group, tp_size, None, sequence_parallel, get_rng_state_tracker)
        self._share("num_attention_heads", num_attention_heads)
        self._share("num_gqa_groups", groups)
        self.num_attention_heads, self.num_gqa_groups, self._widths = (
            num_attention_heads,
            groups,
            widths,
        )
        self.attention_dropout, self.attention_type = attention_dropout, attention_type
        self.qkv_format, self.attn_mask_type = qkv_format, mask_type_named(attn_mask_type)
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.softmax_scale = widths[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.layer_number, self.name = layer_number, name
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def _check_context(self, ranks: Ranks) -> None:
        if self.num_gqa_groups % (self.tp_size * ranks.size):
            raise ValueError(
                f"num_gqa_groups ({self.num_gqa_groups}) must be a multiple of tp_size "
                f"({self.tp_size}) times the ranks of cp_group ({ranks.size})"
            )

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        *,
        attn_mask_type: str | None = None,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        checkpoint_core_attention: bool = False,
        recompute_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        _tokens: Tokens | None = None,
        _position: Callable[[Tensor, Tensor], Any] | None = None,
        **other: Any,
    ) -> Tensor:
        """Also takes `cu_seqlens_q`, `cu_seqlens_q_padded`, `max_seqlen_q` and their `kv` twins."""
        inputs.refuse_unusual(self, query_layer, key_layer, value_layer)
        lengths = take_lengths(other)
        options.reject_unsupported("DotProductAttention.forward", other)
        format, mask_type = (
            qkv_format or self.qkv_format,
            mask_type_named(attn_mask_type or self.attn_mask_type),
        )
        self._check_heads(format, query_layer, key_layer, value_layer)
        cross = self.attention_type == "cross"
        tokens = _tokens or find_all_tokens(
            self._ranks,
            format,
            mask_type,
            attention_mask,
            query_layer,
            key_layer,
            lengths,
            inference_params,
            cross,
        )
        reach = self._reach(mask_type, window_size, bottom_right_diagonal, tokens.step is not None)
        bias = self._bias(
            core_attention_bias_type, core_attention_bias, alibi_slopes, query_layer.device
        )
        dropout = self.attention_dropout if self.training else 0.0
        if tokens.exchanges:
            r = self._ranks
            query_layer = tokens.exchanges[0].by_heads(query_layer)
            key_layer, value_layer = [
                tokens.exchanges[1].by_heads(t) for t in (key_layer, value_layer)
            ]
            if _position is not None:
                query_layer, key_layer = _position(query_layer, key_layer)
            bias = r.own_heads(bias[0], -3), bias[1], r.own_heads(bias[2], -1)
            tokens = tokens._replace(mask=r.own_heads(tokens.mask, -3))

        def on_grid(query: Tensor, key: Tensor, value: Tensor, *keeps: Tensor | None) -> Any:
            masks = (*keeps, tokens.same_tail, tokens.mask)
            return ops.attention.default(
                query, key, value, *masks, *reach, *bias, self.softmax_scale, dropout
            ).flatten(2)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            queries, keys = tokens.queries, tokens.keys
            alike = (
                tokens.step is None
                and core_attention_bias is None
                and (alibi_slopes is None or alibi_slopes.dim() == 1)
            )
            if (
                alike
                and queries.segments
                and keys.segments
                and any(queries.segments.lengths or ())
                and keys.segments.lengths
            ):
                return in_buckets(on_grid, queries.segments, keys.segments, query, key, value)
            key, value, key_keep = keys.to_grid(key), keys.to_grid(value), keys.grid_keep
            if inference_params is not None and tokens.step is not None:
                layer = id(self) if self.layer_number is None else self.layer_number
                key, value = inference_params._append(layer, tokens.step, key, value)
                key_keep = tokens.cached_keep
            return queries.from_grid(
                on_grid(queries.to_grid(query), key, value, queries.grid_keep, key_keep)
            ).contiguous()

        own = dropout and not self.sequence_parallel
        with self._own_randomness() if own else contextlib.nullcontext():
            if not (checkpoint_core_attention or recompute_core_attention):
                output = attend(query_layer, key_layer, value_layer)
            else:
                output = torch.utils.checkpoint.checkpoint(
                    attend, query_layer, key_layer, value_layer, use_reentrant=False
                )
        if tokens.exchanges:
            output = (
                tokens.exchanges[0]
                .by_tokens(torch.unflatten(output, -1, (-1, self._widths[1])))
                .flatten(-2)
            )
        return output

    def _check_heads(self, format: str, *tensors: Tensor) -> None:
        checks.check_choice("qkv_format", format, FORMATS)
        key_width, value_width = self._widths
        expected = (
            (self.num_attention_heads // self.tp_size, key_width),
            (self.num_gqa_groups // self.tp_size, key_width),
            (self.num_gqa_groups // self.tp_size, value_width),
        )
        for name, tensor, tail in zip(("query", "key", "value"), tensors, expected, strict=True):
            if tensor.dim() != len(format) or tensor.shape[-2:] != tail:
                raise ValueError(
                    f"{name}_layer must be {format} and end in {tail}, not {tuple(tensor.shape)}"
                )

    def _reach(
        self, mask_type: str, window: Window | None, bottom_right: bool | None, cached: bool
    ) -> tuple[int, int, bool]:
        """How far back and ahead a query sees, and whether the last query faces the last key."""
        _check_window(window)
        before, after = window or self.window_size or (-1, -1)
        wanted = self.bottom_right_diagonal if bottom_right is None else bottom_right
        if "causal" not in mask_type:
            return before, after, cached or wanted is not False
        implied = cached or mask_type.endswith("bottom_right")
        if wanted not in (None, implied) and not cached:
            raise ValueError(
                f"bottom_right_diagonal={wanted} contradicts the mask type {mask_type!r}"
            )
        if after > 0:
            raise ValueError(
                f"window_size={(before, after)} looks ahead, but the mask type is {mask_type!r}"
            )
        return before, 0, implied

    def _bias(
        self, kind: str, bias: Tensor | None, slopes: Tensor | None, device: torch.device
    ) -> tuple[Tensor | None, bool, Tensor | None]:
        checks.check_choice("core_attention_bias_type", kind, _BIAS_TYPES)
        if (bias is not None) != kind.endswith("scale_bias"):
            verb = "needs" if bias is None else "takes no"
            raise ValueError(f"core_attention_bias_type={kind!r} {verb} core_attention_bias")
        if kind != "alibi" and slopes is not None:
            raise ValueError(f"core_attention_bias_type={kind!r} takes no alibi_slopes")
        if kind == "alibi" and slopes is None:
            slopes = _alibi_slopes(self.num_attention_heads, device).chunk(self.tp_size)[
                self._tp_rank
            ]
        return bias, kind == "pre_scale_bias", slopes
