"""Transformer Engine's optimizer."""

from transformer_fp8._optim.fused_adam import FusedAdam

__all__ = ["FusedAdam"]

# So that pickles name no private module.
FusedAdam.__module__ = __name__
