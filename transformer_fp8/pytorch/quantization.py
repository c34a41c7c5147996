"""The contexts, and what a program may ask about them, under Transformer Engine's module name."""

from __future__ import annotations

from typing import Any

from transformer_fp8 import (
    autocast,
    fp8_autocast,
    fp8_model_init,
    is_fp8_available,
    quantized_model_init,
)
from transformer_fp8._core.groups import find_group
from transformer_fp8._delayed.state import DEFAULT_RECIPE
from transformer_fp8._precision import regions
from transformer_fp8._weights import freezing
from transformer_fp8.recipe import Recipe

__all__ = [
    "FP8GlobalStateManager",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_fp8_recipe",
    "get_default_recipe",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]

_Support = tuple[bool, str]


def check_fp8_support() -> _Support:
    """Always gives `(True, "")`, since every FP8 recipe runs wherever the layers do."""
    return True, ""


def check_nvfp4_support() -> _Support:
    """Always gives False and the reason, which is that there is no FP4 recipe."""
    return False, "transformer_fp8 has no FP4 recipe."


def is_nvfp4_available(return_reason: bool = False) -> bool | _Support:
    """Always says False, since there is no FP4 recipe.

    Args:
        return_reason: Returns a pair of False and that reason instead.
    """
    return check_nvfp4_support() if return_reason else False


def get_default_recipe() -> Recipe:
    """Gives the recipe that is used if neither `fp8_autocast` nor the layer names one."""
    return DEFAULT_RECIPE


check_mxfp8_support = check_fp8_block_scaling_support = check_fp8_support
is_mxfp8_available = is_fp8_block_scaling_available = is_fp8_available
get_default_fp8_recipe = get_default_recipe


class FP8GlobalStateManager:
    """Answers questions about the `fp8_autocast` and `fp8_model_init` that this thread is in."""

    is_fp8_available = staticmethod(check_fp8_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        """Whether the innermost `fp8_autocast` has FP8 on. Outside any, this is False."""
        setting = regions.current()
        return setting is not None and setting.enabled

    @staticmethod
    def is_fp8_calibration() -> bool:
        """Whether the innermost `fp8_autocast` has `calibrating=True`."""
        setting = regions.current()
        return setting is not None and setting.calibrating

    @staticmethod
    def with_fp8_parameters() -> bool:
        """Whether this is inside `fp8_model_init`."""
        return freezing.building.enabled

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """Gives the recipe of `fp8_autocast`, or else of `fp8_model_init`, or else the default."""
        setting = regions.current()
        return (setting and setting.recipe) or freezing.building.recipe or DEFAULT_RECIPE

    @staticmethod
    def get_fp8_group() -> Any:
        """Gives the process group that the innermost `fp8_autocast` was given, or None."""
        setting = regions.current()
        return find_group(setting.group) if setting and setting.group else None

    @staticmethod
    def reset() -> None:
        """Does nothing, since scales belong to their layers and settings to a `with` block."""
