"""The base class of the layers that hold a product, for `isinstance`."""

from transformer_fp8._modules.base import Fp8Module as TransformerEngineBaseModule

__all__ = ["TransformerEngineBaseModule"]
