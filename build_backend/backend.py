"""setuptools' PEP 517 backend, asking for torch only if the user has none.

An isolated build would otherwise compile against the newest torch, whose ABI is not the user's.
"""

from __future__ import annotations

from typing import Any

from setuptools.build_meta import *  # noqa: F403
from toolchain import TORCH_REQUIREMENT, users_torch


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [] if users_torch() else [TORCH_REQUIREMENT]


get_requires_for_build_editable = get_requires_for_build_wheel
