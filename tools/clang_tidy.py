"""Runs clang-tidy on every C++ file. Kernels are read as the host shim compiles them."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "build_backend"))

import toolchain  # noqa: E402
import toolkit  # noqa: E402

WITH_TORCH = (
    "attention",
    "layers",
    "experts",
    "distributed",
    "loss",
    "ops",
    "backends",
    "portable",
)
AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16"]


def common_flags() -> list[str]:
    torch = toolchain.torch_to_build_for()
    include = Path(torch.folder) / "include"
    try:
        cuda = toolkit.find(torch).home / "include"
    except toolkit.NoToolkit as reason:
        raise SystemExit(f"clang-tidy needs CUDA's headers, but {reason}") from None
    system = (include, include / "torch/csrc/api/include", cuda, sysconfig.get_path("include"))
    # The sanitizer's header comes with the compiler.
    compilers = subprocess.check_output(["c++", "-print-file-name=include"], text=True).strip()
    return [
        *("-xc++", "-std=c++20", f"-I{ROOT}/csrc", "-DTFP8_X86", "-DTFP8_CUDA", "-D_OPENMP=201511"),
        *('-DTFP8_CUDA_VERSION=""', '-DTFP8_CUDA_ARCHITECTURES=""'),
        *(f"-isystem{folder}" for folder in system),
        *(f"-idirafter{compilers}", "-D__malloc__(...)=__malloc__"),
    ]


def variants(file: Path) -> list[list[str]]:
    if file.suffix == ".cu":
        return [["-include", str(ROOT / "tests/host/shim.h")]]
    if file.parent.name != "cpu" or file.stem == "backend":
        return [[]]
    vector = [
        ["-DTFP8_ISA=avx2", "-DTFP8_AVX2", "-mavx2", "-mfma", "-mf16c"],
        ["-DTFP8_ISA=avx512", "-DTFP8_AVX512", *AVX512],
    ]
    return vector if file.stem in ("product", "few_rows") else [*vector, ["-DTFP8_ISA=plain"]]


def main() -> int:
    tool, flags = Path(sys.executable).with_name("clang-tidy"), common_flags()
    everything = [
        f for d in ("csrc", "tests") for f in (ROOT / d).rglob("*") if f.suffix in (".cpp", ".cu")
    ]
    # Reading torch's headers takes half a minute, so the files that include them go in together.
    heavy = sorted(f for f in everything if f.parent.name in WITH_TORCH or f.stem == "bindings")
    together = ROOT / "build" / "tidy" / "together.cpp"
    together.parent.mkdir(parents=True, exist_ok=True)
    together.write_text(
        "".join(f'#include "{f}"  // NOLINT(bugprone-suspicious-include)\n' for f in heavy)
    )
    files = [together, *sorted(set(everything) - set(heavy))]
    commands = [
        [str(tool), "--quiet", str(f), "--", *flags, *v] for f in files for v in variants(f)
    ]

    def run(command: list[str]) -> int:
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return int(any(list(pool.map(run, commands))))


if __name__ == "__main__":
    sys.exit(main())
