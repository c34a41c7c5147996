"""Recipes, under Transformer Engine's module name."""

from transformer_fp8.recipe import *  # noqa: F403
from transformer_fp8.recipe import __all__ as __all__
