"""Recipes, under Transformer Engine's module name."""

from transformer_fp8.common import recipe

__all__ = ["recipe"]
