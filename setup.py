"""Drives CMake. The build itself is described in CMakeLists.txt."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "build_backend"))

import toolchain  # noqa: E402
import toolkit  # noqa: E402

# Each compiler process can take this much memory.
BYTES_PER_JOB = 3 << 30


def job_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(os.environ.get("MAX_JOBS") or max(1, min(cores or 1, memory // BYTES_PER_JOB)))


def find_nvcc(torch: toolchain.Torch) -> tuple[str | None, str]:
    """The nvcc to use, or None and the reason why the CUDA backend is left out."""
    try:
        return str(toolkit.find(torch).nvcc), ""
    except toolkit.NoToolkit as reason:
        return None, str(reason)


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch = toolchain.torch_to_build_for()
        nvcc, left_out = find_nvcc(torch)
        if nvcc is None:
            self.tell(f"leaving out the CUDA backend, because {left_out}")
        options = {
            "Python_EXECUTABLE": sys.executable,
            "TFP8_TORCH_DIR": torch.folder,
            "TFP8_CUDA_ARCHITECTURES": toolchain.cuda_architectures() if nvcc else "",
            **({"CMAKE_CUDA_COMPILER": nvcc} if nvcc else {}),
        }
        # One folder for each toolchain keeps rebuilds incremental and never mixes two ABIs.
        identity = repr((str(ROOT), sys.version, torch, nvcc)).encode()
        folder = ROOT / "build" / f"cmake-{hashlib.sha256(identity).hexdigest()[:8]}"
        if ninja := shutil.which("ninja"):
            options |= {"CMAKE_GENERATOR": "Ninja", "CMAKE_MAKE_PROGRAM": ninja}
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(["cmake", "-S", ROOT, "-B", folder, *definitions], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", str(job_count())], check=True)

        target = Path(self.get_ext_fullpath("transformer_fp8._C"))
        target.parent.mkdir(parents=True, exist_ok=True)
        # Replaced, not overwritten: a running process may have the old file mapped.
        with tempfile.TemporaryDirectory(dir=target.parent) as staging:
            Path(shutil.copy(next(folder.glob("_C.*")), staging)).replace(target)
        facts = f"TORCH_VERSION = {torch.version!r}\nCUDA_LEFT_OUT = {left_out!r}\n"
        target.with_name("_built_for.py").write_text(facts)

    def tell(self, message: str) -> None:
        """pip hides a successful build's output, so also write to the terminal if there is one."""
        print(f"transformer_fp8: {message}", file=sys.stderr)
        if not sys.stderr.isatty():
            try:
                with Path("/dev/tty").open("w") as terminal:
                    print(f"\ntransformer_fp8: {message}", file=terminal)
            except OSError:
                pass


class NamedWheel(bdist_wheel):
    """Names the torch and the cards in the wheel's build tag.

    A local version would differ from the sdist's, which pip refuses. Requiring that very torch
    would make pip replace the user's.
    """

    def run(self) -> None:
        torch = toolchain.torch_to_build_for()
        cards = "nocuda"
        if find_nvcc(torch)[0]:
            cards = "sm" + toolchain.cuda_architectures().replace("-real", "")
        self.build_number = re.sub(r"[^\w.]", "_", f"0_torch{torch.version}_{cards}")
        super().run()


setup(
    ext_modules=[Extension("transformer_fp8._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild, "bdist_wheel": NamedWheel},
)
