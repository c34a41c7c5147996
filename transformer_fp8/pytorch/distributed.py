"""Helpers for parallelism, under Transformer Engine's module name."""

from torch import nn

from transformer_fp8.distributed import *  # noqa: F403
from transformer_fp8.distributed import CudaRNGStatesTracker as CudaRNGStatesTracker
from transformer_fp8.distributed import __all__ as _shared

__all__ = ["prepare_te_modules_for_fsdp"]
__all__ += _shared


def prepare_te_modules_for_fsdp(fsdp_root: nn.Module) -> None:
    """Only checks its argument, since our layers need no preparation for FSDP.

    Transformer Engine shards the FP8 copies that it keeps for the backward pass. We keep no such
    copy of a weight, and each rank keeps its own activations.

    Args:
        fsdp_root: The model, which must be wrapped in `FullyShardedDataParallel`.
    """
    from torch.distributed.fsdp import FullyShardedDataParallel

    if not isinstance(fsdp_root, FullyShardedDataParallel):
        kind = type(fsdp_root).__name__
        raise TypeError(f"fsdp_root must be a FullyShardedDataParallel, not a {kind}")
