"""Checkpoints that transformers reads, plain or in FP8, as frozen layers."""

from transformer_fp8._integrations.checkpoints.opening import from_pretrained
from transformer_fp8._integrations.checkpoints.originals import original_weight

__all__ = ["from_pretrained", "original_weight"]
