"""Where Transformer Engine first kept `Float8Tensor`."""

from transformer_fp8.pytorch.tensor import Float8Tensor

__all__ = ["Float8Tensor"]
