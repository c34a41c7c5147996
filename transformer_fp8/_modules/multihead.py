"""`MultiheadAttention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._attention.rotary import rotated
from transformer_fp8._attention.scores import Window
from transformer_fp8._attention.shared import find_all_tokens, of_own_keys, of_own_queries
from transformer_fp8._attention.tokens import (
    Mask,
    Tokens,
    mask_type_named,
    take_lengths,
    token_axes,
    without_padding,
)
from transformer_fp8._core import checks, options
from transformer_fp8._core.attributes import kept_at
from transformer_fp8._core.extension import ops
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._modules import inputs
from transformer_fp8._modules.attention import DotProductAttention
from transformer_fp8._modules.base import TeModule
from transformer_fp8._modules.fused import LayerNormLinear, te_init
from transformer_fp8._modules.linear import InitMethod, Linear
from transformer_fp8._modules.norm import NORMS
from transformer_fp8._modules.shortcuts import Skip, is_private
from transformer_fp8._parallel.context import ContextParallel
from transformer_fp8._parallel.tensor import GetTracker, TensorParallel
from transformer_fp8.recipe import Recipe


class _L2Normalization(TeModule):
    """x / sqrt(sum(x^2) + eps), which is an RMSNorm with a fixed gain."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, input: Tensor) -> Any:
        width = input.shape[-1]
        gain = input.new_full(
            (width,), width**-0.5, dtype=torch.promote_types(input.dtype, torch.float32)
        )
        return ops.norm.default(input, gain, None, False, False, self.eps / width)


class MultiheadAttention(TensorParallel, ContextParallel, TeModule):
    """Attention with its input and output projections, and optionally a norm in front.

    The projections can run in FP8, and the attention between them is a `DotProductAttention` in
    high precision. The default layout is sequence-first, `[seq, batch, hidden]`, and the default
    mask is causal. The parameters have Transformer Engine's names and layouts.

    Args:
        hidden_size: The width of the input and of the output.
        num_attention_heads: The number of query heads, over all ranks.
        kv_channels: The width of a head. The default is `hidden_size / num_attention_heads`, which
            must then be a whole number.
        attention_dropout: The probability of dropping an attention weight during training.
        layernorm_epsilon: The small number that the norm of `input_layernorm` adds before it takes
            the square root.
        num_gqa_groups: The number of key and value heads, for grouped-query attention. It must
            divide `num_attention_heads`, which is also the default.
        attention_type: `"self"` takes the keys and values from the input, and `"cross"` takes them
            from `encoder_output`.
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
        qkv_format: The layout of the input and the output. `"sbhd"` is sequence-first,
            `[seq, batch, hidden]`. `"bshd"` is batch-first, `[batch, seq, hidden]`. `"thd"` is
            packed, `[tokens, hidden]`: the sequences lie end to end, as `pack` gives them.
        bias: Whether the projections have biases, which start at zero.
        input_layernorm: Normalises `hidden_states` before it is projected.
        normalization: The kind of that norm, `"LayerNorm"` or `"RMSNorm"`.
        zero_centered_gamma: Makes the norm multiply by `1 + weight` instead of by `weight`, which
            then starts at zero.
        return_bias: Returns the output projection's bias beside the output instead of adding it.
        return_layernorm_output: Also returns the norm's output. It needs `input_layernorm=True`.
        fuse_qkv_params: Stores the query, key and value weights as one parameter, instead of as
            `query_weight`, `key_weight` and `value_weight`.
        qkv_weight_interleaved: The order of that one parameter's rows. True goes group by group:
            the group's query heads, its key head, and its value head. False puts all queries first,
            then all keys, then all values. It matters only with `fuse_qkv_params`.
        rotary_pos_interleaved: Makes the rotary embedding pair each channel with its neighbour,
            instead of with its match in the other half. It must agree with `interleaved` of the
            `RotaryPositionEmbedding`.
        qk_norm_type: A norm for each head of the queries and keys: `"RMSNorm"`, `"LayerNorm"`,
            `"L2Normalization"` (which has no parameters) or None.
        qk_norm_eps: The small number that this norm adds before it takes the square root.
        qk_norm_before_rope: Applies this norm before the rotary embedding instead of after it.
        softmax_type: Adds a sink: one more score in each softmax, with no value, so that a head can
            attend to nothing. `"vanilla"` has no sink, `"off-by-one"` has a score of 0, and
            `"learnable"` trains a score for each head, in the parameter `softmax_offset`.
        init_method: A function that fills the query, key and value weights in place. The default
            draws from a normal distribution with a standard deviation of 0.023.
        output_layer_init_method: The same for the output projection's weight, with the same
            default.
        fuse_wgrad_accumulation: Adds each weight's gradient straight into `weight.main_grad`, a
            tensor that you must attach, instead of into `weight.grad`. It needs
            `fuse_qkv_params=True`.
        tp_group: The process group for tensor parallelism, whose ranks each hold a part of the
            weights.
        tp_size: The number of ranks in that group. It is needed only if you give the group later,
            with `set_tensor_parallel_group`.
        set_parallel_mode: Divides the heads among the ranks of `tp_group`. It must be True if there
            is more than one.
        sequence_parallel: Gives each rank of `tp_group` only its own slice of the first axis of the
            input and of the output.
        get_rng_state_tracker: A function that returns a `CudaRNGStatesTracker`. Each rank then
            draws its own part of the weights from the tracker, whose seed also enters the attention
            dropout.
        cp_group: The process group for context parallelism, whose ranks each hold a part of every
            sequence. `distributed.context_indices` says which part.
        cp_global_ranks: The global ranks of `cp_group`. If given, they are only checked.
        cp_stream: Has no effect, since PyTorch's collectives choose their own stream.
        cp_comm_type: Must be `"a2a"` (all-to-all) if `cp_group` has more than one rank. The default
            and Transformer Engine's other kinds are not implemented.
        layer_number: The key under which `InferenceParams` caches this layer's keys and values. By
            default each layer has a key of its own.
        seq_length: Has no effect. It is accepted for Transformer Engine's programs.
        micro_batch_size: Has no effect. It is accepted for Transformer Engine's programs.
        params_dtype: The parameters' dtype. The default is PyTorch's default dtype.
        device: Where the parameters are made. The default is PyTorch's default device.
        recipe: The layer's own FP8 recipe. Without one, it uses FP8 only inside `fp8_autocast`.
        name: A label for the layer, which is kept as the attribute `name`.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
    """

    attn_mask_type = kept_at("core_attention.attn_mask_type", str)
    window_size = kept_at("core_attention.window_size", tuple, list)
    bottom_right_diagonal = kept_at("core_attention.bottom_right_diagonal", bool)
    qkv_format = kept_at("core_attention.qkv_format", str)

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        *,
        num_gqa_groups: int | None = None,
        attention_type: str = "self",
        attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        qkv_format: str = "sbhd",
        bias: bool = True,
        input_layernorm: bool = False,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        get_rng_state_tracker: GetTracker | None = None,
        cp_group: Any = None,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        layer_number: int | None = None,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
        recipe: Recipe | None = None,
        name: str | None = None,
        **unsupported: Any,
    ) -> None:
        options.reject_unsupported("MultiheadAttention", unsupported)
        checks.check_sizes(hidden_size=hidden_size, num_attention_heads=num_attention_heads)
        checks.check_choice("qk_norm_type", qk_norm_type, (None, "L2Normalization", *NORMS))
        checks.check_choice("normalization", normalization, NORMS)
        if kv_channels is None and hidden_size % num_attention_heads:
            raise ValueError(
                f"hidden_size ({hidden_size}) must be a multiple of num_attention_heads "
                f"({num_attention_heads}), or pass kv_channels"
            )
        if return_layernorm_output and not input_layernorm:
            raise ValueError("return_layernorm_output=True needs input_layernorm=True")
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation=True needs fuse_qkv_params=True")
        super().__init__()
        self._join_as_pair(
            tp_group, tp_size, set_parallel_mode, sequence_parallel, get_rng_state_tracker
        )
        if self.sequence_parallel and qkv_format == "bshd":
            warn_once(
                "sequence_parallel=True splits the first axis, as in Transformer Engine, and in "
                "bshd that is the batch. Give each rank whole sequences, or use sbhd or thd."
            )
        self.hidden_size, self.name = hidden_size, name
        self.head_dim = hidden_size // num_attention_heads if kv_channels is None else kv_channels
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope
        core = DotProductAttention(
            num_attention_heads,
            self.head_dim,
            num_gqa_groups,
            attention_dropout,
            qkv_format=qkv_format,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            attention_type=attention_type,
            softmax_type=softmax_type,
            layer_number=layer_number,
            params_dtype=params_dtype,
            device=device,
            **self._passed_on(),
        )

        factory: dict[str, Any] = {"params_dtype": params_dtype, "device": device}
        common = {
            **factory,
            **self._passed_on(),
            "bias": bias,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "recipe": recipe,
        }
        norm = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }

        def projection(
            rows: dict[str, int], normed: bool, split: bool = not fuse_qkv_params
        ) -> Any:
            kind, extra = (LayerNormLinear, norm) if normed else (Linear, {})
            arguments: Any = {**common, **extra, "init_method": init_method or te_init}
            return kind(
                hidden_size,
                sum(rows.values()),
                parameters_split=rows if split else None,
                parallel_mode=self.parallel_mode,
                _sections=() if split or self.qkv_weight_interleaved else tuple(rows.values()),
                **arguments,
            )

        query = {"query": num_attention_heads * self.head_dim}
        key_value = dict.fromkeys(("key", "value"), core.num_gqa_groups * self.head_dim)
        if attention_type == "self":
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            self.add_module(self._first, projection(query | key_value, input_layernorm))
        else:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            self.add_module(
                self._first,
                projection(query, input_layernorm, input_layernorm and not fuse_qkv_params),
            )
            self.key_value = projection(key_value, False)
        self.core_attention = core
        self.proj = Linear(
            query["query"],
            hidden_size,
            init_method=output_layer_init_method or te_init,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            **common,
        )

        def head_norm() -> nn.Module | None:
            if qk_norm_type in NORMS:
                # Each rank applies it to its own heads, so its gradient is summed as for tokens.
                ranks: Any = {
                    "tp_group": tp_group,
                    "tp_size": self.tp_size,
                    "sequence_parallel": self.tp_size > 1,
                }
                return NORMS[qk_norm_type](self.head_dim, qk_norm_eps, **factory, **ranks)
            return None if qk_norm_type is None else _L2Normalization(qk_norm_eps)

        self.q_norm, self.k_norm = head_norm(), head_norm()
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def _find_tokens(
        self,
        hidden_states: Tensor,
        source: Tensor,
        mask: Mask,
        mask_type: str | None,
        cache: InferenceParams | None,
        lengths: Any,
    ) -> Tokens:
        core = self.core_attention
        for tensor in (hidden_states, source):
            if tensor.dim() != token_axes(core.qkv_format) + 1:
                raise ValueError(
                    f"hidden states of shape {tuple(tensor.shape)} are not in "
                    f"{core.qkv_format} format"
                )
        mask_type = mask_type_named(mask_type or core.attn_mask_type)
        cross = core.attention_type == "cross"
        query, key = self._all_tokens(hidden_states), self._all_tokens(source)
        return find_all_tokens(
            core._ranks, core.qkv_format, mask_type, mask, query, key, lengths, cache, cross
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        *,
        is_first_microbatch: bool | None = None,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        _tokens: Tokens | None = None,
        _before: Tokens | None = None,
        _skip: Skip | None = None,
        _adds_bias: bool = False,
        **core_options: Any,
    ) -> Any:
        """Projects the input, attends, and projects the result.

        Args:
            hidden_states: The input, in `qkv_format`. By default that is `[seq, batch, hidden]`.
            attention_mask: A boolean tensor in which True hides. A padding mask has shape
                `[batch, 1, 1, seq]`, and is obeyed under every mask type, though under
                `"arbitrary"` it hides only keys. For cross-attention it covers the keys, or it may
                be the pair `(query_mask, key_mask)`. Any other mask must broadcast to
                `[batch, heads, queries, keys]`, and needs the mask type `"arbitrary"`. Packed input
                takes no mask.
            encoder_output: The source of the keys and values, in the same layout. Cross-attention
                needs it, and self-attention refuses it.
            attn_mask_type: Overrides the layer's own for this call.
            is_first_microbatch: For gradient accumulation. True casts the weights to FP8 and keeps
                the result, at two bytes for each weight, and False reuses it. None casts on every
                call. With `fuse_wgrad_accumulation`, True also overwrites `main_grad` instead of
                adding to it.
            inference_params: A cache of keys and values, for generation. This call's are added to
                it. Cross-attention refuses it.
            rotary_pos_emb: The angles from a `RotaryPositionEmbedding`, by which queries and keys
                are rotated, or a pair with separate angles for each. With a cache they must cover
                the whole sequence so far.
            **core_options: The keywords below. Transformer Engine's other keywords are accepted
                only at their defaults.

        Keyword Args:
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
            The output alone, or a tuple of the output, then the bias with `return_bias`, then the
            norm's output with `return_layernorm_output`.
        """
        inputs.refuse_unusual(self, hidden_states, encoder_output)
        cross = self.core_attention.attention_type == "cross"
        if cross != (encoder_output is not None):
            kind = self.core_attention.attention_type
            raise ValueError(
                f"attention_type={kind!r} {'needs' if cross else 'takes no'} encoder_output"
            )
        if cross and inference_params is not None:
            raise NotImplementedError("inference_params is not implemented for cross-attention")
        own_format = self.core_attention.qkv_format
        if (asked := core_options.get("qkv_format")) not in (None, own_format):
            raise ValueError(
                f"qkv_format={asked!r} cannot be chosen for one call: the layer was built with "
                f"{own_format!r}"
            )
        tokens = _tokens
        if tokens is None:
            source = hidden_states if encoder_output is None else encoder_output
            lengths = take_lengths(core_options)
            tokens = self._find_tokens(
                hidden_states, source, attention_mask, attn_mask_type, inference_params, lengths
            )
        keep = of_own_queries(tokens, tokens.queries.keep)
        if _tokens is None:
            hidden_states = without_padding(hidden_states, self._own_tokens(keep))

        first = self._project(hidden_states, is_first_microbatch, keep, _skip)
        first, *normed = first if self.return_layernorm_output else (first,)
        if cross:
            # Under a default device, torch 2.11 cannot compile the method Tensor.unflatten.
            query = torch.unflatten(first, -1, (-1, self.head_dim))
            key_keep = of_own_keys(tokens, tokens.keys.keep)
            key, value = self._split(
                self.key_value(encoder_output, is_first_microbatch, _keep=key_keep), (1, 1)
            )
        elif isinstance(first, list):
            query, key, value = (torch.unflatten(part, -1, (-1, self.head_dim)) for part in first)
        else:
            group = self.core_attention.num_attention_heads // self.core_attention.num_gqa_groups
            query, key, value = self._split(first, (group, 1, 1))

        positioned = self.q_norm is not None or rotary_pos_emb is not None
        if positioned and tokens.exchanges:
            # After the exchange, when the tokens are all here and in order.
            core_options["_position"] = lambda q, k: self._position(
                q, k, rotary_pos_emb, tokens, _before
            )
        elif positioned:
            query, key = self._position(query, key, rotary_pos_emb, tokens, _before)
            # Left as a view, the value would keep the whole projection alive until backward.
            value = value.contiguous()
        context = self.core_attention(
            query,
            key,
            value,
            attn_mask_type=attn_mask_type,
            inference_params=inference_params,
            _tokens=tokens,
            **core_options,
        )
        shortcut = {"_adds_bias": True} if _adds_bias and is_private(self.proj, Linear) else {}
        output = self.proj(context, is_first_microbatch, _keep=keep, **shortcut)
        outputs = (*(output if self.return_bias else (output,)), *normed)
        return outputs if len(outputs) > 1 else outputs[0]

    def _project(
        self, hidden: Tensor, is_first: bool | None, keep: Tensor | None, skip: Skip | None
    ) -> Any:
        """The first projection. If it gives q, k and v apart, their gradients are read in place."""
        layer, core = getattr(self, self._first), self.core_attention
        if not is_private(layer, LayerNormLinear):
            return layer(hidden, is_first, _keep=keep)
        widths: tuple[int, ...] = ()
        if core.attention_type == "self" and not self.qkv_weight_interleaved:
            width = self.head_dim * core.num_attention_heads // self.tp_size
            key_width = self.head_dim * core.num_gqa_groups // self.tp_size
            widths = (width, key_width, key_width)
        return layer(hidden, is_first, _keep=keep, _skip=skip, _split=widths)

    def _split(self, projected: Tensor, heads_per_group: tuple[int, ...]) -> list[Tensor]:
        groups = self.core_attention.num_gqa_groups // self.tp_size
        if self.qkv_weight_interleaved:
            grouped = torch.unflatten(projected, -1, (groups, sum(heads_per_group), self.head_dim))
            return [part.flatten(-3, -2) for part in grouped.split(list(heads_per_group), -2)]
        heads = torch.unflatten(projected, -1, (groups * sum(heads_per_group), self.head_dim))
        return list(heads.split([groups * count for count in heads_per_group], -2))

    def _position(
        self, query: Tensor, key: Tensor, table: Any, tokens: Tokens, before: Tokens | None
    ) -> list[Tensor]:
        """Rotary embedding and QK norm, in the chosen order.

        `before` describes a decoder's self-attention, whose cached tokens precede these queries.
        """
        tables = table if isinstance(table, tuple | list) else (table, table)
        steps = [tokens.step, tokens.step]
        reals: list[Tensor | None] = [None, None]
        if self.core_attention.attention_type == "cross":
            # Padding on the left would shift the two sequences against each other.
            reals = [tokens.queries.grid_keep, tokens.keys.grid_keep]
            if before is not None and before.step is not None:
                steps[0], reals[0] = before.step, before.cached_keep
        results = []
        sides = (tokens.queries, tokens.keys)
        for heads, norm, angles, side, step, real in zip(
            (query, key), (self.q_norm, self.k_norm), tables, sides, steps, reals, strict=True
        ):
            if norm is not None and self.qk_norm_before_rope:
                heads = norm(heads)
            if angles is not None:
                heads = rotated(heads, angles, side, step, self.rotary_pos_interleaved, real)
            if norm is not None and not self.qk_norm_before_rope:
                heads = norm(heads)
            results.append(heads)
        return results
