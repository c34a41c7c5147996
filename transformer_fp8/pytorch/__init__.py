"""The whole interface, under Transformer Engine's module name."""

from transformer_fp8 import *  # noqa: F403
from transformer_fp8 import __all__ as __all__
from transformer_fp8.pytorch import attention as attention
from transformer_fp8.pytorch import distributed as distributed
from transformer_fp8.pytorch import optimizers as optimizers
