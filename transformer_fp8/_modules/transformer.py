"""`TransformerLayer`. It only wires its children."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._attention.scores import Window
from transformer_fp8._attention.shared import of_own_queries
from transformer_fp8._attention.tokens import Mask, Tokens, take_lengths
from transformer_fp8._core import checks, options
from transformer_fp8._core.attributes import kept_at
from transformer_fp8._core.extension import ops
from transformer_fp8._modules import inputs
from transformer_fp8._modules.base import TeModule
from transformer_fp8._modules.fused import LayerNormMLP
from transformer_fp8._modules.linear import InitMethod
from transformer_fp8._modules.multihead import MultiheadAttention
from transformer_fp8._modules.norm import NORMS
from transformer_fp8._modules.shortcuts import Skip, is_private
from transformer_fp8._parallel.context import ContextParallel
from transformer_fp8._parallel.randomness import drawn_apart
from transformer_fp8._parallel.tensor import GetTracker, TensorParallel
from transformer_fp8.recipe import Recipe

# Transformer Engine has these on by default, but reads them only under ub_tp_comm_overlap.
_OVERLAP_DETAILS = ("ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad", "ub_bulk_wgrad")


def _shortcuts(child: nn.Module, kind: type[nn.Module], skip: Skip) -> dict[str, Any]:
    return {"_skip": skip, "_adds_bias": True} if is_private(child, kind) else {}


class TransformerLayer(TensorParallel, ContextParallel, TeModule):
    """Attention and an MLP, each on a residual branch. `layer_type="decoder"` adds cross-attention.

    GPT and Llama blocks are "encoder" layers with a causal mask. Norms come first unless
    `output_layernorm`; with `apply_residual_connection_post_layernorm` too, it is BERT's layer.
    Padded positions reach no scale, real token or gradient, and come out as zeros.
    `softmax_type` adds attention sinks, as in `DotProductAttention`.
    `set_parallel_mode` divides the heads and the MLP's width among the ranks of `tp_group`; the
    other parallel options are `Linear`'s.
    """

    self_attn_mask_type = kept_at("self_attention.core_attention.attn_mask_type", str)
    window_size = kept_at("self_attention.core_attention.window_size", tuple, list)
    bottom_right_diagonal = kept_at("self_attention.core_attention.bottom_right_diagonal", bool)
    enc_dec_attn_mask_type = kept_at("inter_attention.core_attention.attn_mask_type", str)
    enc_dec_window_size = kept_at("inter_attention.core_attention.window_size", tuple, list)
    enc_dec_bottom_right_diagonal = kept_at(
        "inter_attention.core_attention.bottom_right_diagonal", bool
    )
    attn_input_format = kept_at("self_attention.core_attention.qkv_format", str)

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        *,
        layer_type: str = "encoder",
        kv_channels: int | None = None,
        attn_input_format: str = "sbhd",
        self_attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: Window | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        drop_path_rate: float = 0.0,
        bias: bool = True,
        activation: str = "gelu",
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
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
        options.reject_unsupported(
            "TransformerLayer", {k: v for k, v in unsupported.items() if k not in _OVERLAP_DETAILS}
        )
        checks.check_choice("layer_type", layer_type, ("encoder", "decoder"))
        checks.check_range(0, 1, hidden_dropout=hidden_dropout, drop_path_rate=drop_path_rate)
        post = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (post or output_layernorm or layer_type == "decoder"):
            raise ValueError(
                "parallel_attention_mlp=True needs layer_type='encoder', and excludes "
                "output_layernorm "
                "and apply_residual_connection_post_layernorm"
            )
        super().__init__()
        self._join_as_pair(
            tp_group, tp_size, set_parallel_mode, sequence_parallel, get_rng_state_tracker
        )
        self.layer_type, self.layer_number, self.name = layer_type, layer_number, name
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.apply_residual_connection_post_layernorm = post
        self.output_layernorm, self.parallel_attention_mlp = (
            output_layernorm,
            parallel_attention_mlp,
        )

        norm: dict[str, Any] = {
            "zero_centered_gamma": zero_centered_gamma,
            "params_dtype": params_dtype,
            "device": device,
        }
        common: dict[str, Any] = {
            **norm,
            **self._passed_on(),
            "set_parallel_mode": set_parallel_mode,
            "normalization": normalization,
            "bias": bias,
            # Two branches that share one residual step each add their own bias.
            "return_bias": not parallel_attention_mlp,
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "recipe": recipe,
        }

        def attention(normed: bool, **specific: Any) -> MultiheadAttention:
            return MultiheadAttention(
                hidden_size,
                num_attention_heads,
                kv_channels,
                attention_dropout,
                layernorm_epsilon,
                num_gqa_groups=num_gqa_groups,
                qkv_format=attn_input_format,
                input_layernorm=normed,
                return_layernorm_output=post and normed,
                fuse_qkv_params=fuse_qkv_params,
                qkv_weight_interleaved=qkv_weight_interleaved,
                rotary_pos_interleaved=rotary_pos_interleaved,
                qk_norm_type=qk_norm_type,
                qk_norm_eps=qk_norm_eps,
                qk_norm_before_rope=qk_norm_before_rope,
                softmax_type=softmax_type,
                layer_number=layer_number,
                **common,
                **specific,
            )

        self.self_attention = attention(
            not output_layernorm,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
        )
        if layer_type == "decoder":
            self.inter_attention = attention(
                True,
                attention_type="cross",
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            return_layernorm_output=post,
            **common,
        )
        if output_layernorm:
            self.layernorm = NORMS[normalization](
                hidden_size,
                layernorm_epsilon,
                tp_group=tp_group,
                tp_size=self.tp_size,
                sequence_parallel=self.sequence_parallel,
                **norm,
            )
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        self_attn_mask_type: str | None = None,
        *,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        **core_options: Any,
    ) -> Tensor:
        """Other keywords are those of `DotProductAttention.forward`. In a decoder, the `kv` lengths
        describe `encoder_output`."""
        inputs.refuse_unusual(self, hidden_states, encoder_output)
        decoder = self.layer_type == "decoder"
        if decoder != (encoder_output is not None):
            raise ValueError(
                f"layer_type={self.layer_type!r} {'needs' if decoder else 'takes no'} "
                f"encoder_output"
            )
        lengths = take_lengths(core_options)
        own_lengths = (lengths[0], lengths[0]) if decoder else lengths
        tokens = self.self_attention._find_tokens(
            hidden_states,
            hidden_states,
            attention_mask,
            self_attn_mask_type,
            inference_params,
            own_lengths,
        )
        keep = of_own_queries(tokens, tokens.queries.keep)
        own_keep = self._own_tokens(keep)
        skip = Skip(_without_padding(hidden_states, own_keep))

        attended = self.self_attention(
            skip.tensor,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            is_first_microbatch=is_first_microbatch,
            inference_params=inference_params,
            rotary_pos_emb=rotary_pos_emb,
            _tokens=tokens,
            **_shortcuts(self.self_attention, MultiheadAttention, skip),
            **core_options,
        )
        if self.parallel_attention_mlp:
            both = attended + self._feed_forward(skip, is_first_microbatch, keep)
            return self._add((both, None), skip.tensor, tokens, own_keep)
        skip = Skip(self._add(attended, skip.tensor, tokens, own_keep))

        if encoder_output is not None:
            cross = self.inter_attention._find_tokens(
                skip.tensor,
                encoder_output,
                enc_dec_attn_mask,
                enc_dec_attn_mask_type,
                None,
                lengths,
            )
            attended = self.inter_attention(
                skip.tensor,
                encoder_output=encoder_output,
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                is_first_microbatch=is_first_microbatch,
                rotary_pos_emb=rotary_pos_emb,
                _before=tokens,
                _tokens=cross if keep is None else cross._replace(queries=tokens.queries),
                **_shortcuts(self.inter_attention, MultiheadAttention, skip),
                **core_options,
            )
            skip = Skip(self._add(attended, skip.tensor, tokens, own_keep))

        fed = self._feed_forward(skip, is_first_microbatch, keep)
        hidden = self._add(fed, skip.tensor, tokens, own_keep)
        return self.layernorm(hidden, _keep=own_keep) if self.output_layernorm else hidden

    def _feed_forward(self, skip: Skip, is_first: bool | None, keep: Tensor | None) -> Any:
        mlp = self.layernorm_mlp
        return mlp(skip.tensor, is_first, _keep=keep, **_shortcuts(mlp, LayerNormMLP, skip))

    def _add(
        self, outputs: tuple[Any, ...], skip: Tensor, tokens: Tokens, keep: Tensor | None
    ) -> Tensor:
        """`outputs` is a branch, its bias and perhaps the norm's output, which replaces `skip`."""
        branch, bias, *normed = outputs
        dropout, drop_path = (
            (self.hidden_dropout, self.drop_path_rate) if self.training else (0.0, 0.0)
        )
        side, sample, samples = tokens.queries, None, 0
        if drop_path and side.segments is not None:
            sample = self._own_tokens(of_own_queries(tokens, side.segments.sample))
            samples = side.segments.count
        elif drop_path:
            samples = len(side.to_grid(branch))
            sample = side.from_grid(torch.arange(samples, device=branch.device)[:, None])
        total: Tensor = ops.residual.default(
            branch,
            normed[0] if normed else skip,
            bias,
            dropout,
            drop_path,
            sample,
            samples,
            keep,
            self._own_mask(branch, dropout) if dropout else None,
        )
        return total

    def _own_mask(self, branch: Tensor, dropout: float) -> Tensor | None:
        """Ranks with different tokens need different dropout, but the same drop-path."""
        if not (self.sequence_parallel or self._cp):
            return None
        mask = torch.empty(branch.shape, dtype=torch.bool, device=branch.device)
        place = self._tp_rank if self.sequence_parallel else 0, self._cp_rank
        return drawn_apart(lambda: mask.bernoulli_(1 - dropout), mask.device, place)


def _without_padding(hidden: Tensor, keep: Tensor | None) -> Tensor:
    """On the residual's kernel, since a GPU cannot vectorise a `where` that broadcasts."""
    if keep is None:
        return hidden
    zeroed: Tensor = ops.residual.default(hidden, None, None, 0.0, 0.0, None, 0, keep)
    return zeroed
