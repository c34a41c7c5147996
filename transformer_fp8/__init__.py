"""FP8 training for PyTorch: drop-in layers with Transformer Engine's interface."""

from transformer_fp8 import recipe
from transformer_fp8._autocast import autocast, checkpoint, fp8_autocast, is_fp8_available
from transformer_fp8._convert.convert import convert, revert
from transformer_fp8._convert.summary import summary
from transformer_fp8._layers.linear import Linear
from transformer_fp8._quantize import quantize
from transformer_fp8._scaling.saving import ScalingState
from transformer_fp8._scaling.update import update_scales
from transformer_fp8.recipe import DelayedScaling, Float8CurrentScaling, Format, MMParams, Recipe

__version__ = "0.1.0"

__all__ = [
    "DelayedScaling",
    "Float8CurrentScaling",
    "Format",
    "Linear",
    "MMParams",
    "Recipe",
    "ScalingState",
    "autocast",
    "checkpoint",
    "convert",
    "fp8_autocast",
    "is_fp8_available",
    "quantize",
    "recipe",
    "revert",
    "summary",
    "update_scales",
]
