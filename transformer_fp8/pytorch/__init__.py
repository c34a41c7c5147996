"""The whole interface under Transformer Engine's module name, and the names that only it uses."""

from transformer_fp8 import *  # noqa: F403
from transformer_fp8 import __all__ as _shared
from transformer_fp8.pytorch import (  # noqa: F401
    attention,
    distributed,
    float8_tensor,
    fp8,
    module,
    ops,
    optimizers,
    quantization,
    quantized_tensor,
    tensor,
    utils,
)
from transformer_fp8.pytorch.distributed import CudaRNGStatesTracker
from transformer_fp8.pytorch.quantization import (
    get_default_recipe,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from transformer_fp8.pytorch.tensor import *  # noqa: F403
from transformer_fp8.pytorch.utils import (
    get_cudnn_version,
    get_device_compute_capability,
    is_bf16_available,
)

__all__ = [
    "CudaRNGStatesTracker",
    "get_cudnn_version",
    "get_default_recipe",
    "get_device_compute_capability",
    "is_bf16_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
]
__all__ += _shared
__all__ += tensor.__all__
