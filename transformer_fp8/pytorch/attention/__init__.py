"""Attention, under Transformer Engine's module name."""

from transformer_fp8 import (
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
)
from transformer_fp8.pytorch.attention import inference, rope  # noqa: F401
from transformer_fp8.pytorch.attention.rope import apply_rotary_pos_emb

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "apply_rotary_pos_emb",
]
