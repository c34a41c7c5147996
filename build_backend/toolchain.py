"""Finds the user's torch from inside pip's isolated build, and reads which cards to build for."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

OLDEST_TORCH = (2, 11)
TORCH_REQUIREMENT = "torch>={}.{}".format(*OLDEST_TORCH)
# Code for each supported card, and PTX for later ones.
_DEFAULT_ARCHITECTURES = "8.0 8.9 9.0 10.0 12.0+PTX"

# Reads torch's version file, which is far quicker than importing it.
_DESCRIBE_TORCH = """
import importlib.util, json, os, runpy, sys
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
facts = runpy.run_path(os.path.join(folder, "version.py"))
print(json.dumps([folder, facts["__version__"], facts["cuda"], sys.version_info[:2]]))
"""


@dataclass(frozen=True)
class Torch:
    folder: str
    version: str
    cuda: str | None


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def _torch_of(python: str, environment: dict[str, str]) -> Torch | None:
    try:
        output = subprocess.run(
            [python, "-c", _DESCRIBE_TORCH], env=environment, capture_output=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    folder, version, cuda, python_version = json.loads(output.splitlines()[-1])
    return Torch(folder, version, cuda) if tuple(python_version) == sys.version_info[:2] else None


def _target_pythons() -> list[str]:
    """pip runs the target's own Python. uv, and pip's venv isolation, run a temporary one."""
    if not re.search(r"pip-build-env|build-env-|builds-v\d", sys.prefix):
        return [sys.executable]
    active = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    folders = [str(Path(prefix, "bin")) for prefix in active if prefix]
    folders += [folder for folder in os.get_exec_path() if not folder.startswith(sys.prefix)]
    python = shutil.which("python3", path=os.pathsep.join(folders))
    return [python] if python else []


def users_torch() -> Torch | None:
    """The torch of the environment being installed into, if it has one."""
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    if chosen := os.environ.get("TRANSFORMER_FP8_PYTHON"):
        found = _torch_of(chosen, outside)
        if found is None:
            raise SystemExit(
                f"TRANSFORMER_FP8_PYTHON is {chosen!r}, which is not a Python "
                f"{sys.version_info[0]}.{sys.version_info[1]} with torch installed"
            )
        return found
    return next(filter(None, (_torch_of(python, outside) for python in _target_pythons())), None)


def torch_to_build_for() -> Torch:
    found = users_torch() or _torch_of(sys.executable, dict(os.environ))
    if found is None:
        raise SystemExit("transformer_fp8 needs torch to build: pip install torch")
    if numbers(found.version) < OLDEST_TORCH:
        raise SystemExit(
            f"transformer_fp8 needs {TORCH_REQUIREMENT}, but {found.version} is installed. "
            "Upgrade it first: pip install --upgrade torch"
        )
    return found


def cuda_architectures() -> str:
    """TORCH_CUDA_ARCH_LIST in CMake's spelling."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or _DEFAULT_ARCHITECTURES
    architectures = []
    for entry in wanted.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write numbers, as in '9.0+PTX'")
        architectures.append(match[1] + match[2] + ("" if match[3] else "-real"))
    return ";".join(architectures)
