"""Transformer Engine's quantized tensors and quantizers. They can be imported, and raise when used.

Our activations and trainable weights are plain tensors, so `isinstance` is always false.
"""

from typing import Any

from transformer_fp8._integrations.transformer_engine.unoffered import unoffered

__all__ = [
    "Float8BlockQuantizer",
    "Float8BlockwiseQTensor",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8Tensor",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Quantizer",
]


def _unoffered(name: str) -> Any:
    return unoffered(name, __name__, "For FP8 bytes and scales, call quantize(tensor, recipe)")


Float8BlockQuantizer = _unoffered("Float8BlockQuantizer")
Float8BlockwiseQTensor = _unoffered("Float8BlockwiseQTensor")
Float8CurrentScalingQuantizer = _unoffered("Float8CurrentScalingQuantizer")
Float8Quantizer = _unoffered("Float8Quantizer")
Float8Tensor = _unoffered("Float8Tensor")
MXFP8Quantizer = _unoffered("MXFP8Quantizer")
MXFP8Tensor = _unoffered("MXFP8Tensor")
NVFP4Quantizer = _unoffered("NVFP4Quantizer")
NVFP4Tensor = _unoffered("NVFP4Tensor")
QuantizedTensor = _unoffered("QuantizedTensor")
QuantizedTensorStorage = _unoffered("QuantizedTensorStorage")
Quantizer = _unoffered("Quantizer")
