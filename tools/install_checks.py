"""Installs the committed sources in each way that users do, outside the checkout.

Each case builds from cold, so this is not part of the tests. New environments borrow the torch of
the Python that runs this script, and pip must leave it alone. No case sees the machine's toolkit.
The case `git` is a CPU user's, and needs a machine with no NVIDIA driver.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH_SITE = Path(sysconfig.get_path("purelib"))
RELEASE = metadata.version("torch").partition("+")[0]
CHECK = ("check", "--device", "cpu")
# A new environment borrows none of these. Without its metadata, a compiler does not count.
NOT_BORROWED = re.compile(
    r"pip|setuptools|pkg_resources|_distutils|nvidia_(cuda_nvcc|nvvm|cuda_crt)"
    r"|.*transformer_fp8|.*\.pth$"
)


def without_toolkit(work: Path) -> dict[str, str]:
    hidden = ("TORCH_CUDA_ARCH_LIST", "CUDA_PATH", "CUDACXX", "LIBRARY_PATH", "CPATH")
    kept = {name: value for name, value in os.environ.items() if name not in hidden}
    return kept | {"CUDA_HOME": str(work)}


def run(*command: str | Path, cwd: Path, expect: int = 0, **environment: str) -> str:
    result = subprocess.run(
        command, cwd=cwd, env=without_toolkit(cwd) | environment, capture_output=True, text=True
    )
    output = result.stdout + result.stderr
    if result.returncode != expect:
        raise SystemExit(f"{command} exited with {result.returncode}:\n{output[-4000:]}")
    return output


def expect(text: str, *phrases: str) -> None:
    if absent := [phrase for phrase in phrases if phrase not in text]:
        raise SystemExit(f"expected {absent} in:\n{text[-4000:]}")
    print("ok:", *phrases, flush=True)


def expect_none(text: str, *phrases: str) -> None:
    if found := [line for line in text.splitlines() if any(phrase in line for phrase in phrases)]:
        raise SystemExit(f"expected none of {phrases}, but found:\n{found[0]}")
    print("ok: no", *phrases, flush=True)


def environment_in(folder: Path, torch_version: str | None = None) -> Path:
    """A new environment. Given a version, its torch claims to be that one, without CUDA."""
    run(sys.executable, "-m", "venv", folder, cwd=ROOT)
    site = next(folder.glob("lib/*/site-packages"))
    for entry in TORCH_SITE.iterdir():
        if not NOT_BORROWED.match(entry.name):
            (site / entry.name).symlink_to(entry)
    if torch_version:
        pretend(folder, torch_version)
    return folder / "bin"


def pretend(folder: Path, version: str) -> None:
    torch = next(folder.glob("lib/*/site-packages")) / "torch"
    if torch.is_symlink():
        torch.unlink()
        torch.mkdir()
        for entry in (TORCH_SITE / "torch").iterdir():
            if entry.name not in ("version.py", "__pycache__"):
                (torch / entry.name).symlink_to(entry)
    original = (TORCH_SITE / "torch/version.py").read_text()
    (torch / "version.py").write_text(f"{original}\n__version__ = {version!r}\ncuda = None\n")


def from_git(work: Path) -> None:
    """On a machine with no driver, which fetches no compiler."""
    programs = environment_in(work / "git")
    log = run(programs / "pip", "install", "-v", f"git+file://{work}/clone", cwd=work)
    expect(log, "leaving out the CUDA backend", "Requirement already satisfied: torch")
    expect_none(log, "nvidia-cuda-nvcc")
    expect(run(programs / "transformer-fp8", *CHECK, cwd=work), "nvcc is not in", "checks passed")


def from_sdist(work: Path) -> None:
    """To a wheel, with a CPU-only torch that is then upgraded."""
    programs = environment_in(work / "wheel", f"{RELEASE}+cpu")
    run(programs / "pip", "install", "build", cwd=work)
    run(programs / "python", "-m", "build", "--sdist", "--outdir", work, work / "clone", cwd=work)
    run(programs / "pip", "wheel", "--no-deps", next(work.glob("*.tar.gz")), cwd=work)
    wheel = next(work.glob("*.whl"))
    expect(wheel.name, f"torch{RELEASE}_cpu_nocuda")
    run(programs / "pip", "install", wheel, cwd=work)
    report = run(programs / "transformer-fp8", *CHECK, cwd=work)
    expect(report, "has no CUDA support", "checks passed")

    pretend(work / "wheel", "2.99.0+cpu")
    error = run(programs / "python", "-c", "import transformer_fp8", cwd=work, expect=1)
    expect(error, f"built for torch {RELEASE}+cpu", "2.99.0+cpu is installed", "--force-reinstall")


def with_pips_nvcc(work: Path) -> None:
    """The CUDA backend, from a compiler that lasts only as long as the build."""
    programs = environment_in(work / "cuda")
    log = run(
        programs / "pip", "install", "-v", work / "clone", cwd=work, TORCH_CUDA_ARCH_LIST="9.0"
    )
    expect(log, "nvidia-cuda-nvcc", f"-0_torch{RELEASE}_", "_sm90-")
    expect_none(log, "leaving out the CUDA backend", "/usr/local/cuda")
    program = (
        "import torch; from transformer_fp8._core.extension import native; "
        "facts = native.build_facts(); print(facts['cuda_architectures']); "
        "print('same CUDA:', facts['cuda_toolkit'].startswith(torch.version.cuda + '.'))"
    )
    expect(run(programs / "python", "-c", program, cwd=work), "90-real", "same CUDA: True")
    expect(run(programs / "transformer-fp8", *CHECK, cwd=work), "checks passed")


CASES = {"git": from_git, "sdist": from_sdist, "nvcc": with_pips_nvcc}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as name:
            run("git", "clone", ROOT, Path(name, "clone"), cwd=Path(name))
            CASES[case](Path(name))


if __name__ == "__main__":
    main()
