"""The table of model families. A row only names children: what they do is checked, not assumed."""

from __future__ import annotations

from typing import NamedTuple


class MlpLayout(NamedTuple):
    """Paths from the module that holds the MLP."""

    inputs: tuple[str, ...]  # the gate first
    activation: str
    output: str
    gated: bool  # with one input projection, its first half is the gate
    dropout: str | None = None  # after the output
    residual_norm: str | None = None  # of the output plus the input


class AttentionLayout(NamedTuple):
    inputs: tuple[str, ...]  # the projections of the hidden states
    output: str | None


class Family(NamedTuple):
    """A kind of block. Any block that fits the row is fused, whichever model it comes from."""

    name: str  # pickles hold it
    models: str  # the packages of transformers that are known to fit
    attention: str
    projections: AttentionLayout
    # The norms ahead of the two branches. Those after a branch are fused on their own.
    attention_norm: str | None = None
    mlp_norm: str | None = None
    mlp: str = "mlp"


# Tried on any module, in a known block or not.
MLPS = (
    MlpLayout(("gate_proj", "up_proj"), "act_fn", "down_proj", gated=True),
    MlpLayout(("gate_up_proj",), "activation_fn", "down_proj", gated=True),
    MlpLayout(("gate_proj", "up_proj"), "activation_fn", "down_proj", gated=True),
    MlpLayout(("w1", "w3"), "act_fn", "w2", gated=True),
    MlpLayout(("input_linear",), "activation", "output_linear", gated=True),
    MlpLayout(("dense_h_to_4h",), "act", "dense_4h_to_h", gated=False),
    MlpLayout(("fc_in",), "act", "fc_out", gated=False, dropout="dropout"),
    MlpLayout(("c_fc",), "gelu", "c_proj", gated=False, dropout="dropout"),
    MlpLayout(("up_proj",), "act_fn", "down_proj", gated=False),
    MlpLayout(("c_fc",), "act", "c_proj", gated=False, dropout="dropout"),
    MlpLayout(("fc1",), "activation_fn", "fc2", gated=False),
    MlpLayout(("fc1",), "act", "fc2", gated=False),
    MlpLayout(("linear_fc1",), "act_fn", "linear_fc2", gated=False),
)
# BERT's MLP is a method of the block, `feed_forward_chunk`.
FEED_FORWARD = MlpLayout(
    ("intermediate.dense",),
    "intermediate.intermediate_act_fn",
    "output.dense",
    gated=False,
    dropout="output.dropout",
    residual_norm="output.LayerNorm",
)
# The functions that an attention's code may call for its rotary embedding.
ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_vision")

_QKV = AttentionLayout(("q_proj", "k_proj", "v_proj"), "o_proj")
_QKV_OUT = AttentionLayout(("q_proj", "k_proj", "v_proj"), "out_proj")
_PACKED = AttentionLayout(("qkv_proj",), "o_proj")

# The first row that fits is taken.
FAMILIES = (
    Family(
        "Gemma",
        "gemma2 gemma3 gemma4",
        "self_attn",
        _QKV,
        "input_layernorm",
        "pre_feedforward_layernorm",
    ),
    Family(
        "Llama",
        "llama mistral qwen2 qwen3 qwen3_5 qwen2_vl qwen2_5_vl qwen3_vl granite glm glm4 smollm3",
        "self_attn",
        _QKV,
        "input_layernorm",
        "post_attention_layernorm",
    ),
    Family("Phi-3", "phi3", "self_attn", _PACKED, "input_layernorm", "post_attention_layernorm"),
    Family("GPT-2", "gpt2", "attn", AttentionLayout(("c_attn",), "c_proj"), "ln_1", "ln_2"),
    Family("ViT", "vit", "attention", _QKV, "layernorm_before", "layernorm_after"),
    Family("SigLIP", "siglip clip", "self_attn", _QKV_OUT, "layer_norm1", "layer_norm2"),
    Family("Qwen vision", "", "attn", AttentionLayout(("qkv",), "proj"), "norm1", "norm2"),
    Family("OLMo 2", "olmo2", "self_attn", _QKV),
    Family("BERT", "bert", "attention.self", AttentionLayout(("query", "key", "value"), None)),
)


def named(name: str) -> Family:
    return next(family for family in FAMILIES if family.name == name)
