"""Helpers for parallelism, under Transformer Engine's module name."""

from transformer_fp8.distributed import *  # noqa: F403
from transformer_fp8.distributed import __all__ as __all__
