"""Transformer Engine's older name for `quantization`, which also held the recipes."""

from transformer_fp8.common.recipe import *  # noqa: F403
from transformer_fp8.common.recipe import __all__ as _recipes
from transformer_fp8.pytorch.quantization import *  # noqa: F403
from transformer_fp8.pytorch.quantization import __all__ as _contexts

__all__ = []
__all__ += _recipes
__all__ += _contexts
