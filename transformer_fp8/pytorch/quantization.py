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
    """Every FP8 recipe runs wherever the layers do, though not at one speed on every card."""
    return True, ""


def check_nvfp4_support() -> _Support:
    """Never, and the reason."""
    return False, "transformer_fp8 has no FP4 recipe."


def is_nvfp4_available(return_reason: bool = False) -> bool | _Support:
    """Never."""
    return check_nvfp4_support() if return_reason else False


def get_default_recipe() -> Recipe:
    """The recipe of an `fp8_autocast` that names none, for a layer that has none."""
    return DEFAULT_RECIPE


check_mxfp8_support = check_fp8_block_scaling_support = check_fp8_support
is_mxfp8_available = is_fp8_block_scaling_available = is_fp8_available
get_default_fp8_recipe = get_default_recipe


class FP8GlobalStateManager:
    """Describes this thread's innermost contexts."""

    is_fp8_available = staticmethod(check_fp8_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        setting = regions.current()
        return setting is not None and setting.enabled

    @staticmethod
    def is_fp8_calibration() -> bool:
        setting = regions.current()
        return setting is not None and setting.calibrating

    @staticmethod
    def with_fp8_parameters() -> bool:
        """Whether this is inside `fp8_model_init`."""
        return freezing.building.enabled

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        setting = regions.current()
        return (setting and setting.recipe) or freezing.building.recipe or DEFAULT_RECIPE

    @staticmethod
    def get_fp8_group() -> Any:
        setting = regions.current()
        return find_group(setting.group) if setting and setting.group else None

    @staticmethod
    def reset() -> None:
        """Has nothing to clear: scales belong to their layers, and settings to a `with` block."""
