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
from transformer_fp8._core.warnings import warn_once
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
    """A transformer block: attention and an MLP, each on a residual branch.

    The default layout is sequence-first, `[seq, batch, hidden]`. For batch-first input, pass
    `attn_input_format="bshd"`. The linear layers can run in FP8, and attention stays in high
    precision.

    The defaults give a GPT block, with a causal mask, a norm at the start of each branch, and
    dropout of 0.1. For a Llama block, add `normalization="RMSNorm"`, `activation="swiglu"` and
    `bias=False`, set both dropouts to 0, and call it with `rotary_pos_emb`. For a BERT block, set
    `output_layernorm`, `apply_residual_connection_post_layernorm` and
    `self_attn_mask_type="padding"`.

    Padded positions affect no FP8 scale, real token or gradient, and come out as zeros.

    Args:
        hidden_size: The width of the input and of the output.
        ffn_hidden_size: The width inside the MLP, after the activation.
        num_attention_heads: The number of query heads, over all ranks.
        num_gqa_groups: The number of key and value heads, for grouped-query attention. It must
            divide `num_attention_heads`, which is also the default.
        layernorm_epsilon: The small number that each norm adds before it takes the square root.
        hidden_dropout: The probability of dropping an element of a branch's output during training,
            before the residual is added.
        attention_dropout: The probability of dropping an attention weight during training.
        layer_type: `"encoder"` has self-attention only, as in GPT, Llama and BERT. `"decoder"` adds
            cross-attention to `encoder_output` after it.
        kv_channels: The width of a head. The default is `hidden_size / num_attention_heads`, which
            must then be a whole number.
        attn_input_format: The layout of the input and the output. `"sbhd"` is sequence-first,
            `[seq, batch, hidden]`. `"bshd"` is batch-first, `[batch, seq, hidden]`. `"thd"` is
            packed, `[tokens, hidden]`: the sequences lie end to end, as `pack` gives them.
        self_attn_mask_type: Which keys a query may see. `"no_mask"` hides none. `"causal"` hides
            later ones, with the first query lined up with the first key, and
            `"causal_bottom_right"` lines up the last ones instead. `"padding"`, `"padding_causal"`
            and `"padding_causal_bottom_right"` do the same, but require a padding mask or
            `cu_seqlens_q` in each call. `"arbitrary"` hides whatever `attention_mask` marks.
        window_size: A sliding window `(left, right)`: a query sees that many keys behind and ahead
            of its own position, and -1 means no limit. None and `(-1, 0)` mean no window. Under a
            causal mask type, `right` cannot be positive.
        bottom_right_diagonal: How a window is placed when there are more keys than queries, or
            fewer. True or None lines up the last query with the last key, and False the first with
            the first. A causal mask type decides this itself, and a value that contradicts it is
            refused.
        enc_dec_attn_mask_type: The mask type of a decoder's cross-attention, with the same choices
            as `self_attn_mask_type`.
        enc_dec_window_size: Like `window_size`, for a decoder's cross-attention.
        enc_dec_bottom_right_diagonal: Like `bottom_right_diagonal`, for a decoder's
            cross-attention.
        apply_residual_connection_post_layernorm: Takes each branch's residual from the output of
            its norm, instead of from the norm's input.
        output_layernorm: Moves the norm in front of self-attention to the end of the block.
        parallel_attention_mlp: Gives attention and the MLP the same input and sums their outputs,
            instead of running one after the other. It excludes the two options above, and
            `layer_type="decoder"`.
        drop_path_rate: The probability of dropping a whole branch for a whole sequence during
            training, which is also called stochastic depth.
        bias: Whether the linear layers have biases, which start at zero.
        activation: The MLP's activation. It is one of `"gelu"` (the tanh approximation),
            `"gelu_exact"`, `"qgelu"` (`x * sigmoid(1.702 * x)`), `"silu"`, `"relu"`, `"srelu"`
            (squared ReLU) and `"sigmoid"`. Their gated forms, in the same order, are `"geglu"`,
            `"geglu_exact"`, `"qgeglu"`, `"swiglu"`, `"reglu"`, `"sreglu"` and `"glu"`.
        normalization: The kind of the block's norms, `"LayerNorm"` or `"RMSNorm"`.
        zero_centered_gamma: Makes those norms multiply by `1 + weight` instead of by `weight`,
            which then starts at zero.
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
        init_method: A function that fills the query, key and value weights and the MLP's first
            weight in place. The default draws from a normal distribution with a standard deviation
            of 0.023.
        output_layer_init_method: The same for the last weight of each branch, with the same
            default.
        fuse_wgrad_accumulation: Adds each weight's gradient straight into `weight.main_grad`, a
            tensor that you must attach, instead of into `weight.grad`. It needs
            `fuse_qkv_params=True`.
        tp_group: The process group for tensor parallelism, whose ranks each hold a part of the
            weights.
        tp_size: The number of ranks in that group. It is needed only if you give the group later,
            with `set_tensor_parallel_group`.
        set_parallel_mode: Divides the heads and `ffn_hidden_size` among the ranks of `tp_group`. It
            must be True if there is more than one.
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
            `ub_overlap_ag`, `ub_overlap_rs`, `ub_bulk_dgrad` and `ub_bulk_wgrad` take any value and
            have no effect, since they only tune `ub_tp_comm_overlap`, which is refused.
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
                "output_layernorm and apply_residual_connection_post_layernorm"
            )
        super().__init__()
        self._join_as_pair(
            tp_group, tp_size, set_parallel_mode, sequence_parallel, get_rng_state_tracker
        )
        self.layer_type, self.layer_number, self.name = layer_type, layer_number, name
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.apply_residual_connection_post_layernorm = post
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp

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
        """Runs the block.

        Args:
            hidden_states: The input, in `attn_input_format`. By default that is
                `[seq, batch, hidden]`.
            attention_mask: The mask of self-attention. It is a boolean tensor in which True hides.
                A padding mask has shape `[batch, 1, 1, seq]`, and is obeyed under every mask type,
                though under `"arbitrary"` it hides only keys. Any other mask must broadcast to
                `[batch, heads, queries, keys]`, and needs the mask type `"arbitrary"`. Packed input
                takes no mask.
            self_attn_mask_type: Overrides the layer's own for this call.
            window_size: Overrides the layer's own for this call.
            bottom_right_diagonal: Overrides the layer's own for this call.
            encoder_output: What cross-attention attends to, in the same layout. A decoder needs it.
                An encoder refuses it, and warns that the `enc_dec_` options do nothing.
            enc_dec_attn_mask: The mask of cross-attention. As a padding mask it covers
                `encoder_output`, or it may be the pair `(query_mask, key_mask)`.
            enc_dec_attn_mask_type: Overrides the layer's own for this call.
            enc_dec_window_size: Overrides the layer's own for this call.
            enc_dec_bottom_right_diagonal: Overrides the layer's own for this call.
            is_first_microbatch: For gradient accumulation. True casts the weights to FP8 and keeps
                the result, at two bytes for each weight, and False reuses it. None casts on every
                call. With `fuse_wgrad_accumulation`, True also overwrites `main_grad` instead of
                adding to it.
            inference_params: A cache of self-attention's keys and values, for generation. This
                call's are added to it.
            rotary_pos_emb: The angles from a `RotaryPositionEmbedding`, by which queries and keys
                are rotated, or a pair with separate angles for each. With a cache they must cover
                the whole sequence so far.
            **core_options: The keywords below. Transformer Engine's other keywords are accepted
                only at their defaults. In a decoder they reach both attentions, and the `kv`
                lengths describe `encoder_output`.

        Keyword Args:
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
            A tensor with the shape of `hidden_states`.
        """
        inputs.refuse_unusual(self, hidden_states, encoder_output)
        decoder = self.layer_type == "decoder"
        if decoder != (encoder_output is not None):
            verb = "needs" if decoder else "takes no"
            raise ValueError(f"layer_type={self.layer_type!r} {verb} encoder_output")
        if not decoder:
            _warn_of_unused(
                enc_dec_attn_mask=enc_dec_attn_mask,
                enc_dec_attn_mask_type=enc_dec_attn_mask_type,
                enc_dec_window_size=enc_dec_window_size,
                enc_dec_bottom_right_diagonal=enc_dec_bottom_right_diagonal,
            )
        lengths = take_lengths(core_options)
        query_lengths, _ = lengths
        own_lengths = (query_lengths, query_lengths) if decoder else lengths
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


def _warn_of_unused(**cross_options: Any) -> None:
    """Not an error, since programs pass the same keywords to both kinds of layer."""
    for name, value in cross_options.items():
        if value is not None and not torch.compiler.is_compiling():
            warn_once(f"{name} does nothing in an encoder, which has no cross-attention.")


def _without_padding(hidden: Tensor, keep: Tensor | None) -> Tensor:
    """Zeroes the padding with the residual's kernel: a GPU cannot vectorise a broadcast `where`."""
    if keep is None:
        return hidden
    zeroed: Tensor = ops.residual.default(hidden, None, None, 0.0, 0.0, None, 0, keep)
    return zeroed
