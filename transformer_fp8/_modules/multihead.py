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
    """Projections around `DotProductAttention`, with Transformer Engine's names and layouts.

    Returns the output, then the bias with `return_bias`, then the norm's output with
    `return_layernorm_output`. `set_parallel_mode` divides the heads among the ranks of `tp_group`;
    the other parallel options are `Linear`'s. `softmax_type` adds attention sinks, as in
    `DotProductAttention`.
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
        self.rotary_pos_interleaved, self.qk_norm_before_rope = (
            rotary_pos_interleaved,
            qk_norm_before_rope,
        )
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
            if tensor.dim() != len(core.qkv_format) - 1:
                raise ValueError(
                    f"hidden states of shape {tuple(tensor.shape)} are not in {core.qkv_format} "
                    f"format"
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
        """Other keywords are those of `DotProductAttention.forward`."""
        inputs.refuse_unusual(self, hidden_states, encoder_output)
        cross = self.core_attention.attention_type == "cross"
        if cross != (encoder_output is not None):
            kind = self.core_attention.attention_type
            raise ValueError(
                f"attention_type={kind!r} {'needs' if cross else 'takes no'} encoder_output"
            )
        if cross and inference_params is not None:
            raise NotImplementedError("inference_params is not implemented for cross-attention")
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
            # Or this view would keep the whole projection alive until backward.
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
