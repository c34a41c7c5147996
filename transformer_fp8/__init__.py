"""FP8 training for PyTorch: drop-in layers with Transformer Engine's interface."""

import sys as _sys

from transformer_fp8 import _integrations, _stored, distributed, optim, recipe, testing  # noqa: F401
from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._attention.choice import AttentionKernel
from transformer_fp8._attention.packing import pack, unpack
from transformer_fp8._attention.rotary import RotaryPositionEmbedding
from transformer_fp8._convert.convert import convert, revert
from transformer_fp8._convert.freeze import fp8_model_init, freeze, quantized_model_init
from transformer_fp8._convert.like import convert_like
from transformer_fp8._convert.summary import summary
from transformer_fp8._convert.ties import break_ties
from transformer_fp8._core import flops as _flops  # noqa: F401
from transformer_fp8._delayed.saving import ScalingState
from transformer_fp8._delayed.update import update_scales
from transformer_fp8._diagnose.compare import compare
from transformer_fp8._diagnose.monitor import Monitor
from transformer_fp8._diagnose.quantize import quantize
from transformer_fp8._diagnose.ranking import Sensitivity
from transformer_fp8._diagnose.sensitivity import sensitivity
from transformer_fp8._export.export import export
from transformer_fp8._integrations.checkpoints import from_pretrained
from transformer_fp8._integrations.transformer_engine.alias import alias_transformer_engine
from transformer_fp8._modules.attention import DotProductAttention
from transformer_fp8._modules.fused import LayerNormLinear, LayerNormMLP
from transformer_fp8._modules.grouped_linear import GroupedLinear
from transformer_fp8._modules.linear import Linear
from transformer_fp8._modules.loss import linear_cross_entropy
from transformer_fp8._modules.multihead import MultiheadAttention
from transformer_fp8._modules.norm import LayerNorm, RMSNorm
from transformer_fp8._modules.padding import Fp8Padding, Fp8Unpadding
from transformer_fp8._modules.permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from transformer_fp8._modules.transformer import TransformerLayer
from transformer_fp8._precision.autocast import autocast, checkpoint, fp8_autocast, is_fp8_available
from transformer_fp8._weights.holding import hold_casts
from transformer_fp8.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    Format,
    MMParams,
    MXFP8BlockScaling,
    Recipe,
)

__version__ = "0.1.0"

__all__ = [
    "AttentionKernel",
    "DelayedScaling",
    "DotProductAttention",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Format",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MMParams",
    "MXFP8BlockScaling",
    "Monitor",
    "MultiheadAttention",
    "RMSNorm",
    "Recipe",
    "RotaryPositionEmbedding",
    "ScalingState",
    "Sensitivity",
    "TransformerLayer",
    "alias_transformer_engine",
    "autocast",
    "break_ties",
    "checkpoint",
    "compare",
    "convert",
    "convert_like",
    "export",
    "fp8_autocast",
    "fp8_model_init",
    "freeze",
    "from_pretrained",
    "hold_casts",
    "is_fp8_available",
    "linear_cross_entropy",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "optim",
    "pack",
    "quantize",
    "quantized_model_init",
    "recipe",
    "revert",
    "sensitivity",
    "summary",
    "testing",
    "unpack",
    "update_scales",
]

_stored.settle_names(_sys.modules[__name__])

# Last, since they repeat the names above.
from transformer_fp8 import common, pytorch  # noqa: E402, F401
