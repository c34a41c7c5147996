"""setuptools' PEP 517 backend, asking for torch and nvcc only if the user lacks them.

An isolated build would otherwise compile against the newest torch, whose ABI is not the user's.
"""

from __future__ import annotations

from typing import Any

import toolkit
from setuptools.build_meta import *  # noqa: F403
from toolchain import TORCH_REQUIREMENT, users_torch


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    torch = users_torch()
    compiler = toolkit.missing_packages(torch) if toolkit.is_wanted() else []
    return compiler if torch else [TORCH_REQUIREMENT, *compiler]


get_requires_for_build_editable = get_requires_for_build_wheel
