"""transformers' mixtures of experts."""

from transformer_fp8._integrations.experts.finding import fp8_class, stacks_of
from transformer_fp8._integrations.experts.interface import Experts
from transformer_fp8._integrations.experts.llama4 import Llama4Experts

__all__ = ["Experts", "Llama4Experts", "fp8_class", "stacks_of"]
