"""Installs the committed sources in each way that users do, outside the checkout.

Each case builds from cold, so this is not part of the tests. New environments borrow the torch of
the Python that runs this script, and pip must leave it alone.
"""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH_SITE = Path(sysconfig.get_path("purelib"))


def run(*command: str | Path, cwd: Path, expect: int = 0, **environment: str) -> str:
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    output = result.stdout + result.stderr
    if result.returncode != expect:
        raise SystemExit(f"{command} exited with {result.returncode}:\n{output[-4000:]}")
    return output


def expect(text: str, *phrases: str) -> None:
    if absent := [phrase for phrase in phrases if phrase not in text]:
        raise SystemExit(f"expected {absent} in:\n{text[-4000:]}")
    print("ok:", *phrases, flush=True)


def environment_in(folder: Path, torch_version: str | None = None) -> Path:
    """A new environment. Given a version, its torch claims to be that one, without CUDA."""
    run(sys.executable, "-m", "venv", folder, cwd=ROOT)
    site = next(folder.glob("lib/*/site-packages"))
    for entry in TORCH_SITE.iterdir():
        ours = "transformer_fp8" in entry.name or entry.suffix == ".pth"
        if not ours and not entry.name.startswith(
            ("pip", "setuptools", "pkg_resources", "_distutils")
        ):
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


def main() -> None:
    import torch

    release = torch.__version__.partition("+")[0]
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run("git", "clone", ROOT, work / "clone", cwd=work)
        check = ("check", "--device", "cpu")

        # From git, on a machine with no nvcc.
        programs = environment_in(work / "git")
        log = run(
            programs / "pip", "install", "-v", f"git+file://{work}/clone", cwd=work, CUDA_HOME=name
        )
        expect(log, "leaving out the CUDA backend", "Requirement already satisfied: torch")
        expect(
            run(programs / "transformer-fp8", *check, cwd=work), "nvcc is not in", "checks passed"
        )

        # From an sdist to a wheel, with a CPU-only torch.
        programs = environment_in(work / "wheel", f"{release}+cpu")
        run(programs / "pip", "install", "build", cwd=work)
        run(
            programs / "python",
            "-m",
            "build",
            "--sdist",
            "--outdir",
            work,
            work / "clone",
            cwd=work,
        )
        run(programs / "pip", "wheel", "--no-deps", next(work.glob("*.tar.gz")), cwd=work)
        run(programs / "pip", "install", next(work.glob("*.whl")), cwd=work)
        expect(
            run(programs / "transformer-fp8", *check, cwd=work),
            "has no CUDA support",
            "checks passed",
        )

        # torch upgraded after the build.
        pretend(work / "wheel", "2.99.0+cpu")
        error = run(programs / "python", "-c", "import transformer_fp8", cwd=work, expect=1)
        expect(
            error, f"built for torch {release}+cpu", "2.99.0+cpu is installed", "--force-reinstall"
        )


if __name__ == "__main__":
    main()
