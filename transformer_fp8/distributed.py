"""Helpers for tensor and context parallelism. docs/distributed.md shows their use."""

from transformer_fp8._parallel.clipping import clip_grad_norm_
from transformer_fp8._parallel.context import context_indices
from transformer_fp8._parallel.optimizers import track_optimizer
from transformer_fp8._parallel.randomness import CudaRNGStatesTracker
from transformer_fp8._precision.autocast import checkpoint

__all__ = [
    "CudaRNGStatesTracker",
    "checkpoint",
    "clip_grad_norm_",
    "context_indices",
    "track_optimizer",
]

CudaRNGStatesTracker.__module__ = __name__  # so that a pickle names no private path
