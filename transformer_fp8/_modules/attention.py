"""`DotProductAttention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from transformer_fp8._attention import choice, kernels, operands, scores
from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._attention.choice import AttentionKernel
from transformer_fp8._attention.scores import Scores, Window
from transformer_fp8._attention.shared import find_all_tokens
from transformer_fp8._attention.tokens import (
    FORMATS,
    Mask,
    Tokens,
    mask_type_named,
    take_lengths,
)
from transformer_fp8._core import checks, options
from transformer_fp8._modules import inputs
from transformer_fp8._modules.base import TeModule
from transformer_fp8._parallel.context import ContextParallel, Ranks
from transformer_fp8._parallel.randomness import drawn_apart
from transformer_fp8._parallel.tensor import GetTracker, TensorParallel


class DotProductAttention(TensorParallel, ContextParallel, TeModule):
    """Attention on queries, keys and values that are already projected.

    It runs on PyTorch's fused kernels, and never uses FP8. The default layout is sequence-first,
    and the default mask is causal. Its memory grows with the number of tokens and not with their
    square, unless you pass a square mask or bias. `last_kernel` says which kernel ran.

    Padding may be on either side of a sequence. A padded query, or one that may see no key, gives
    zeros.

    Args:
        num_attention_heads: The number of query heads, over all ranks.
        kv_channels: The width of a head, or the pair `(key_width, value_width)` if these differ.
        num_gqa_groups: The number of key and value heads, for grouped-query attention. It must
            divide `num_attention_heads`, which is also the default.
        attention_dropout: The probability of dropping an attention weight during training.
        qkv_format: The layout of the queries, keys and values. `"sbhd"` is sequence-first,
            `[seq, batch, heads, width]`. `"bshd"` is batch-first, `[batch, seq, heads, width]`.
            `"thd"` is packed, `[tokens, heads, width]`: the sequences lie end to end, as `pack`
            gives them.
        attn_mask_type: Which keys a query may see. `"no_mask"` hides none. `"causal"` hides later
            ones, with the first query lined up with the first key, and `"causal_bottom_right"`
            lines up the last ones instead. `"padding"`, `"padding_causal"` and
            `"padding_causal_bottom_right"` do the same, but require a padding mask or
            `cu_seqlens_q` in each call. `"arbitrary"` hides whatever `attention_mask` marks.
        window_size: A sliding window `(left, right)`: a query sees that many keys behind and ahead
            of its own position, and -1 means no limit. None and `(-1, 0)` mean no window. Under a
            causal mask type, `right` cannot be positive.
        bottom_right_diagonal: How a window is placed when there are more keys than queries, or
            fewer. True or None lines up the last query with the last key, and False the first with
            the first. A causal mask type decides this itself, and a value that contradicts it is
            refused.
        attention_type: `"self"` if the queries and keys are the same tokens, so that one padding
            mask describes both, or `"cross"` if they are not.
        softmax_scale: The factor on the scores. The default is `1 / sqrt(key_width)`.
        softmax_type: Adds a sink: one more score in each softmax, with no value, so that a head can
            attend to nothing. `"vanilla"` has no sink, `"off-by-one"` has a score of 0, and
            `"learnable"` trains a score for each head, in the parameter `softmax_offset`.
        tp_group: The process group for tensor parallelism. Each rank passes only its own heads, so
            the number of ranks must divide `num_gqa_groups`.
        tp_size: The number of ranks in that group. It is needed only if you give the group later,
            with `set_tensor_parallel_group`.
        sequence_parallel: Has no effect here, since the layers around attention gather and split
            the tokens.
        get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`, whose seed then
            enters the attention dropout.
        cp_group: The process group for context parallelism, whose ranks each hold a part of every
            sequence. `distributed.context_indices` says which part.
        cp_global_ranks: The global ranks of `cp_group`. If given, they are only checked.
        cp_stream: Has no effect, since PyTorch's collectives choose their own stream.
        cp_comm_type: Must be `"a2a"` (all-to-all) if `cp_group` has more than one rank. The default
            and Transformer Engine's other kinds are not implemented.
        layer_number: The key under which `InferenceParams` caches this layer's keys and values. By
            default each layer has a key of its own.
        params_dtype: The dtype of `softmax_offset`, which is the only parameter.
        device: Where `softmax_offset` is made.
        name: A label for the layer, which is kept as the attribute `name`.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
    """

    # Class-level defaults: an unpickled module never ran our __init__.
    softmax_type = "vanilla"
    _last_kernel: tuple[str, ...] = ()
    softmax_offset: nn.Parameter | None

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
        softmax_type: str = "vanilla",
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker | None = None,
        cp_group: Any = None,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        layer_number: int | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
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
        checks.check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        scores.check_window(window_size)
        super().__init__()
        self._join(tp_group, tp_size, None, sequence_parallel, get_rng_state_tracker)
        own_heads = self._share("num_attention_heads", num_attention_heads)
        self._share("num_gqa_groups", groups)
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self._widths = widths
        self.attention_dropout, self.attention_type = attention_dropout, attention_type
        self.qkv_format, self.attn_mask_type = qkv_format, mask_type_named(attn_mask_type)
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.softmax_scale = widths[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.layer_number, self.name = layer_number, name
        self.softmax_type = softmax_type
        self.register_parameter("softmax_offset", None)
        if softmax_type == "learnable":
            dtype = options.one_dtype(None, params_dtype)
            self.softmax_offset = nn.Parameter(torch.zeros(own_heads, dtype=dtype, device=device))
            self._mark_split_parameters()
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self._is_built = True

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Sets `softmax_offset` to zero, if the layer has one.

        Args:
            defer_init: If True, the call does nothing.
        """
        if defer_init:
            return
        self._leave_meta_device()
        if self.softmax_type == "learnable" and self.softmax_offset is not None:
            nn.init.zeros_(self.softmax_offset)
            self._mark_split_parameters()

    @property
    def last_kernel(self) -> AttentionKernel | None:
        """The kernel of the latest eager call, and why it was chosen. None before the first.

        A compiled call chooses by the same rules, and is not recorded.
        """
        return AttentionKernel(*self._last_kernel) if self._last_kernel else None

    def _split_axes(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        if self.softmax_type != "learnable":
            return {}
        return {"softmax_offset": (0, (self.num_attention_heads // self.tp_size,))}

    def _check_context(self, ranks: Ranks) -> None:
        self._check_apart(ranks.members, "cp_group")
        if self.num_gqa_groups % (self.tp_size * ranks.size):
            raise ValueError(
                f"num_gqa_groups ({self.num_gqa_groups}) must be a multiple of tp_size "
                f"({self.tp_size}) times the ranks of cp_group ({ranks.size})"
            )

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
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
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        _tokens: Tokens | None = None,
        _position: Callable[[Tensor, Tensor], Any] | None = None,
        **other: Any,
    ) -> Tensor:
        """Attends from each query to the keys that it may see.

        Pass the three operands apart, or `query_layer` with `kv_layer`, or `qkv_layer` alone.

        Args:
            query_layer: The queries, in `qkv_format`, with `num_attention_heads` heads.
            key_layer: The keys, with `num_gqa_groups` heads.
            value_layer: The values, with `num_gqa_groups` heads.
            attention_mask: A boolean tensor in which True hides. A padding mask has shape
                `[batch, 1, 1, seq]`, and is obeyed under every mask type, though under
                `"arbitrary"` it hides only keys. For cross-attention it covers the keys, or it may
                be the pair `(query_mask, key_mask)`. Any other mask must broadcast to
                `[batch, heads, queries, keys]`, and needs the mask type `"arbitrary"`. Packed input
                takes no mask.
            qkv_format: Overrides the layer's own for this call.
            attn_mask_type: Overrides the layer's own for this call.
            window_size: Overrides the layer's own for this call.
            bottom_right_diagonal: Overrides the layer's own for this call.
            core_attention_bias_type: What is added to the scores. `"no_bias"` adds nothing.
                `"pre_scale_bias"` and `"post_scale_bias"` add `core_attention_bias`, before or
                after the scores are scaled. `"alibi"` subtracts the distance between query and key,
                times a slope for each head.
            core_attention_bias: The bias for those two types, which must broadcast to
                `[batch, heads, queries, keys]`.
            alibi_slopes: ALiBi's slopes, of shape `[heads]` or `[batch, heads]`. The default is the
                series from the ALiBi paper.
            checkpoint_core_attention: Saves memory by computing the attention again during the
                backward pass.
            recompute_core_attention: Another name for `checkpoint_core_attention`.
            inference_params: A cache of keys and values, for generation. This call's are added to
                it.
            qkv_layer: The queries, keys and values, stacked in one tensor.
            kv_layer: The keys and values, stacked in one tensor.
            qkv_interleave_dim: The axis on which they are stacked: -3 is just before the heads, and
                -2 just after them.
            **other: The keywords below. Transformer Engine's other keywords are accepted only at
                their defaults.

        Keyword Args:
            cu_seqlens_q: The running total of the query sequences' lengths, as `[batch + 1]`
                integers that start at 0. Packed input needs it. For other input it can replace a
                padding mask, if the padding is at the end.
            cu_seqlens_kv: The same for the keys. In self-attention the default is `cu_seqlens_q`.
            cu_seqlens_q_padded: For packed input with gaps between its sequences, the running total
                that counts the gaps too.
            cu_seqlens_kv_padded: The same for the keys.
            max_seqlen_q: For packed input, the length of the longest query sequence. It is
                optional, but makes attention on a GPU faster.
            max_seqlen_kv: The same for the keys.
            fast_zero_fill: Has no effect, since the output at padding and gaps is always zero.
            pad_between_seqs: Has no effect, since gaps are always taken from the padded lengths.

        Returns:
            A tensor with the queries' leading axes, in which the heads are merged into one last
            axis of `heads * value_width`.
        """
        separate = (query_layer, key_layer, value_layer)
        inputs.refuse_unusual(self, *separate, qkv_layer, kv_layer)
        query, key, value = operands.unstacked(separate, qkv_layer, kv_layer, qkv_interleave_dim)
        lengths = take_lengths(other)
        options.reject_unsupported("DotProductAttention.forward", other)
        format = qkv_format or self.qkv_format
        mask_type = mask_type_named(attn_mask_type or self.attn_mask_type)
        self._check_heads(format, query, key, value)
        cross = self.attention_type == "cross"
        tokens = _tokens or find_all_tokens(
            self._ranks,
            format,
            mask_type,
            attention_mask,
            query,
            key,
            lengths,
            inference_params,
            cross,
        )

        scores.check_window(window_size)
        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        reach = scores.reach_of(
            mask_type,
            window_size or self.window_size,
            bottom_right_diagonal,
            tokens.step is not None,
        )
        scoring = self._scores(
            reach,
            tokens.mask,
            core_attention_bias_type,
            core_attention_bias,
            alibi_slopes,
            query.device,
        )

        if tokens.exchanges:
            of_queries, of_keys = tokens.exchanges
            query, key, value = (
                of_queries.by_heads(query),
                of_keys.by_heads(key),
                of_keys.by_heads(value),
            )
            if _position is not None:
                query, key = _position(query, key)
        if inference_params is None:
            laid_out = operands.laid_out(query, key, value, tokens)
        else:
            layer = id(self) if self.layer_number is None else self.layer_number
            laid_out = operands.with_cache(query, key, value, tokens, inference_params, layer)
        output = self._attend(
            laid_out.autocast(), scoring, checkpoint_core_attention or recompute_core_attention
        )
        if tokens.exchanges:
            output = tokens.exchanges[0].by_tokens(output)
        elif _tokens is None and output.requires_grad and not choice.is_dense(laid_out, scoring):
            # Backward reads the kernel's output, and a caller may write to ours.
            output = output.clone(memory_format=torch.contiguous_format)
        return output.flatten(-2).contiguous()

    def _scores(
        self,
        reach: scores.Reach,
        mask: Tensor | None,
        bias_type: str,
        bias: Tensor | None,
        slopes: Tensor | None,
        device: torch.device,
    ) -> Scores:
        """For the heads that this rank attends with."""
        scores.check_bias(bias_type, bias, slopes)
        if bias_type == "alibi" and slopes is None:
            slopes = scores.standard_slopes(self.num_attention_heads, device)
            slopes = slopes.chunk(self.tp_size)[self._tp_rank]
        sinks: Tensor | None = None
        if self.softmax_type == "learnable":
            sinks = self.softmax_offset
        elif self.softmax_type == "off-by-one":
            sinks = torch.zeros(self.num_attention_heads // self.tp_size, device=device)
        if (ranks := self._ranks) is not None:
            mask, bias = ranks.own_heads(mask, -3), ranks.own_heads(bias, -3)
            slopes, sinks = ranks.own_heads(slopes, -1), ranks.own_heads(sinks, -1)
        dropout = self.attention_dropout if self.training else 0.0
        scale_bias = bias_type == "pre_scale_bias"
        return Scores(reach, mask, bias, scale_bias, slopes, sinks, self.softmax_scale, dropout)

    def _attend(self, laid_out: operands.Operands, scoring: Scores, recompute: bool) -> Tensor:
        def attend(given: operands.Operands) -> Tensor:
            output, kernel = kernels.attend(given, scoring)
            # A compiled, checkpointed region may not change a module.
            if not torch.compiler.is_compiling():
                vars(self)["_last_kernel"] = tuple(kernel)
            return output

        def again(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return attend(laid_out._replace(query=query, key=key, value=value))

        def run() -> Tensor:
            if not recompute:
                return attend(laid_out)
            output: Tensor = torch.utils.checkpoint.checkpoint(
                again, laid_out.query, laid_out.key, laid_out.value, use_reentrant=False
            )
            return output

        if scoring.dropout and (self.tp_size > 1 or self._cp or self.get_rng_state_tracker):
            place = self._tp_rank, self._cp_rank
            return drawn_apart(run, laid_out.query.device, place, self._tracked)
        return run()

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
