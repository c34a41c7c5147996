"""Where Transformer Engine keeps the base classes of `tensor`."""

from transformer_fp8.pytorch.tensor import QuantizedTensor, QuantizedTensorStorage, Quantizer

__all__ = ["QuantizedTensor", "QuantizedTensorStorage", "Quantizer"]
