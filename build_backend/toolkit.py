"""Finds a CUDA Toolkit: the machine's own, or one made of NVIDIA's Python packages.

As a script it prints the packages that this Python lacks for that, one on each line.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from toolchain import Torch, numbers, torch_to_build_for

_OLDEST = (12, 8)
# Earlier packages hold no whole compiler.
_OLDEST_PACKAGED = 13
# Each extra of `cuda-toolkit`, and its package. nvcc does not pin the others, and a mix of versions
# fails in ptxas.
_PARTS = {
    "nvcc": "nvidia-cuda-nvcc",
    "nvvm": "nvidia-nvvm",
    "crt": "nvidia-cuda-crt",
    "cudart": "nvidia-cuda-runtime",
    "cccl": "nvidia-cuda-cccl",
}
_BUILD = Path(__file__).resolve().parent.parent / "build"


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path

    @property
    def home(self) -> Path:
        """As nvcc reports it, since what is on PATH may be a wrapper."""
        command = [str(self.nvcc), "--dryrun", "--preprocess", "-x", "cu", os.devnull]
        settings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        top = re.search(r"^#\$ TOP=(.*)$", settings, re.MULTILINE)
        return Path(os.path.normpath(top[1])) if top else self.nvcc.parent.parent


class NoToolkit(Exception):
    """Its text says why the CUDA backend is left out."""


def find(torch: Torch) -> Toolkit:
    if os.environ.get("TRANSFORMER_FP8_CUDA") == "0":
        raise NoToolkit("TRANSFORMER_FP8_CUDA is 0")
    if torch.cuda is None:
        raise NoToolkit(f"torch {torch.version} has no CUDA support")
    try:
        return _of_machine(numbers(torch.cuda)[0])
    except NoToolkit as reason:
        if not _is_packaged(torch):
            raise
        if (compiler := _packaged_compiler(torch)) is None:
            raise NoToolkit(
                f"{reason}. pip fetches one if it finds an NVIDIA driver or TORCH_CUDA_ARCH_LIST "
                f"is set. Without build isolation, first run: pip install '{_requirement(torch)}'"
            ) from None
    return _assembled(torch, compiler)


def missing_packages(torch: Torch | None) -> list[str]:
    """What to install for `find` to succeed. With no torch yet, install them along with it."""
    if os.environ.get("TRANSFORMER_FP8_CUDA") == "0" or sys.platform != "linux":
        return []
    if torch is not None and (not _is_packaged(torch) or _packaged_compiler(torch)):
        return []
    try:
        _of_machine(numbers(torch.cuda)[0] if torch and torch.cuda else _OLDEST_PACKAGED)
    except NoToolkit:
        return [_requirement(torch)]
    return []


def is_wanted() -> bool:
    """Whether the user has a card, or builds for a machine that has."""
    if os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _of_machine(major: int) -> Toolkit:
    home = os.environ.get("CUDA_HOME")
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None:
        raise NoToolkit(f"nvcc is not in {folders[0]}" if home else "nvcc is not on PATH")
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    version = numbers(banner.partition("release")[2])
    if version < _OLDEST or version[0] != major:
        raise NoToolkit(
            f"nvcc is {version[0]}.{version[1]}, but it must be 12.8 or newer and have the major "
            f"version of torch's CUDA, which is {major}"
        )
    return Toolkit(Path(nvcc))


def _is_packaged(torch: Torch) -> bool:
    return torch.cuda is not None and numbers(torch.cuda)[0] >= _OLDEST_PACKAGED


def _site(torch: Torch) -> Path:
    return Path(torch.folder).parent


def _unpacked_in(site: Path, torch: Torch) -> Path:
    return site / "nvidia" / f"cu{numbers(str(torch.cuda))[0]}"


def _installed(site: Path, package: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=package, path=[str(site)])), None)


def _requirement(torch: Torch | None) -> str:
    extras = ",".join(_PARTS)
    if torch is None:
        return f"cuda-toolkit[{extras}]"  # torch's own requirement picks the version
    # pip's torch brings cuBLAS, which is too large to fetch again.
    if not (_unpacked_in(_site(torch), torch) / "include" / "cublasLt.h").exists():
        extras += ",cublas"
    described = _installed(_site(torch), "torch")
    needs = "\n".join((described and described.requires) or ())
    pin = re.search(r"^cuda-toolkit\b[^=\n]*==([\d.*]+)", needs, re.MULTILINE)
    return f"cuda-toolkit[{extras}]=={pin[1] if pin else f'{torch.cuda}.*'}"


def _packaged_compiler(torch: Torch) -> Path | None:
    """Beside torch, or in pip's build environment, with every part at torch's CUDA version."""
    for site in (_site(torch), *map(Path, sys.path)):
        parts = [_installed(site, package) for package in _PARTS.values()]
        if all(part and numbers(part.version) == numbers(str(torch.cuda)) for part in parts):
            return _unpacked_in(site, torch)
    return None


def _assembled(torch: Torch, compiler: Path) -> Toolkit:
    """Links the packages into a toolkit's usual layout, which nvcc and CMake rely on.

    The folder keeps its name while pip's build environments come and go, so builds are incremental.
    """
    identity = hashlib.sha256(repr(torch).encode()).hexdigest()[:8]
    home = _BUILD / f"cuda-{identity}"
    links = {home / "nvvm": compiler / "nvvm"}
    for root in (_unpacked_in(_site(torch), torch), compiler):
        for folder in ("bin", "include"):
            links |= {home / folder / entry.name: entry for entry in (root / folder).glob("*")}
        for library in (root / "lib").glob("*"):
            unversioned = re.sub(r"\.so\.[\d.]+$", ".so", library.name)
            # nvcc 13.0 looks in lib64, and 13.2 in lib.
            for folder in ("lib", "lib64"):
                links |= {home / folder / name: library for name in (library.name, unversioned)}
    for link, target in links.items():
        if not link.is_symlink() or link.readlink() != target:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(target)
    return Toolkit(home / "bin" / "nvcc")


if __name__ == "__main__":
    print(*missing_packages(torch_to_build_for()), sep="\n")
