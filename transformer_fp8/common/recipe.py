"""Recipes, under Transformer Engine's module name."""

from transformer_fp8._integrations.transformer_engine.unoffered import unoffered
from transformer_fp8.recipe import *  # noqa: F403
from transformer_fp8.recipe import __all__ as _shared

__all__ = ["CustomRecipe", "NVFP4BlockScaling"]
__all__ += _shared

CustomRecipe = unoffered("CustomRecipe", __name__, "Choose a recipe from docs/recipes.md")
NVFP4BlockScaling = unoffered("NVFP4BlockScaling", __name__, "The nearest is MXFP8BlockScaling")
