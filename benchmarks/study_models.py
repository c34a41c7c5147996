"""The models of the convergence study."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor, nn

import transformer_fp8 as te

HIDDEN, FFN, HEADS = 128, 384, 4
OUTLIER, SPIKE, SPIKE_EVERY = 10_000, 64, 20


def small_llama(seed: int) -> Any:
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        rms_norm_eps=1e-5,
    )
    return transformers.LlamaForCausalLM(config)


def small_mixture(seed: int) -> Any:
    """Eight experts, of which a token takes two. Its loss includes the router's balance."""
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        vocab_size=256,
        hidden_size=HIDDEN,
        intermediate_size=FFN // 2,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        num_local_experts=8,
        num_experts_per_tok=2,
        output_router_logits=True,
    )
    return transformers.MixtralForCausalLM(config)


class FusedBlock(nn.Module):
    """A `TransformerLayer` in the place of one of Hugging Face's blocks, with its weights."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.layer = te.TransformerLayer(
            HIDDEN,
            FFN,
            HEADS,
            hidden_dropout=0,
            attention_dropout=0,
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            attn_input_format="bshd",
        )
        self.angles = te.RotaryPositionEmbedding(HIDDEN // HEADS)
        attention, mlp, qkv = block.self_attn, block.mlp, "self_attention.layernorm_qkv"
        self.layer.load_state_dict(
            {
                f"{qkv}.layer_norm_weight": block.input_layernorm.weight,
                f"{qkv}.query_weight": attention.q_proj.weight,
                f"{qkv}.key_weight": attention.k_proj.weight,
                f"{qkv}.value_weight": attention.v_proj.weight,
                "self_attention.proj.weight": attention.o_proj.weight,
                "layernorm_mlp.layer_norm_weight": block.post_attention_layernorm.weight,
                "layernorm_mlp.fc1_weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
                "layernorm_mlp.fc2_weight": mlp.down_proj.weight,
            }
        )

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        return self.layer(hidden, rotary_pos_emb=self.angles(hidden.shape[1]).to(hidden.device))


def use_transformer_layers(model: Any) -> None:
    model.model.layers = nn.ModuleList(FusedBlock(block) for block in model.model.layers)


class Stressed(nn.Module):
    """Computes what `inner` does, but hands it badly scaled operands.

    Two input channels are huge and their weights tiny, and now and then the whole input spikes.
    Exact arithmetic is unaffected, so any gap to the baseline is FP8's own.
    """

    def __init__(self, inner: nn.Linear) -> None:
        super().__init__()
        self.inner, self.steps = inner, 0

    def forward(self, input: Tensor) -> Any:
        self.steps += self.training
        spike = SPIKE if self.training and self.steps % SPIKE_EVERY == 0 else 1
        gain = input.new_ones(input.shape[-1])
        gain[[3, 77]] = OUTLIER
        weight = {"weight": self.inner.weight / gain}
        return torch.func.functional_call(self.inner, weight, input * gain * spike) / spike


def add_stress(model: Any) -> None:
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Stressed(child))
