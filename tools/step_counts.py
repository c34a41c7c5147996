"""Counts the sm_90 instructions that the optimizer and the loss issue for an element. No timings.

In the extension, these kernels also hold code for ragged packets and for rare options, and a count
cannot tell which way a branch usually goes. So this compiles a copy of the sources in which those
branches are fixed. It needs the build's nvcc, and cuobjdump.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sass_counts

from transformer_fp8._core.table import table

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "build_backend"))

import toolchain  # noqa: E402
import toolkit  # noqa: E402

THREAD_ELEMENTS = 16
# Each file's usual way: whole packets, BF16 gradients, and neither a cap nor smoothing.
USUAL_BRANCHES = {
    "in_place.cuh": {"if (whole)": "if (true)"},
    "adam.cu": {"batch.rule.wide_grad ?": "false ?"},
    "cross_entropy.cu": {"loss.form.cap == 0": "true", "loss.form.smoothing != 0": "false"},
}
# adam_kernel<WeightForm::Stochastic, bytes in a moment>, mangled.
ADAM_KERNEL = re.compile(r"adam_kernel.*WeightFormE1ELi(\d)E")
STATES = {1: "fp8", 2: "bf16", 4: "fp32"}


def copy_with_usual_branches(folder: Path) -> None:
    shutil.copytree(ROOT / "csrc", folder, dirs_exist_ok=True)
    for name, changes in USUAL_BRANCHES.items():
        file = folder / "backends/cuda" / name
        text = file.read_text()
        for condition, fixed in changes.items():
            if condition not in text:
                raise ValueError(f"{name} no longer has the condition {condition!r}")
            text = text.replace(condition, fixed)
        file.write_text(text)


def compiled(folder: Path, name: str, *flags: str) -> dict[str, list[sass_counts.Instruction]]:
    nvcc = toolkit.find(toolchain.torch_to_build_for()).nvcc
    if (cuobjdump := sass_counts.find_cuobjdump()) is None:
        raise toolkit.NoToolkit("cuobjdump is not installed")
    source, binary = folder / "backends/cuda" / name, folder / f"{name}.cubin"
    # The warnings would be about the code that is now unreachable.
    options = ["-std=c++20", f"-I{folder}", "-arch=sm_90", "-cubin", "--disable-warnings", *flags]
    subprocess.run([nvcc, *options, source, "-o", binary], check=True)
    kernels = sass_counts.dump(cuobjdump, str(binary), "sm_90", "-sass")
    return {symbol: sass_counts.parse(sass) for symbol, sass in kernels.items()}


def adam_counts(folder: Path) -> Iterator[tuple[str, int]]:
    """A thread has one packet, so this is the whole kernel, up to its last exit."""
    for symbol, code in compiled(folder, "adam.cu", "--fmad=false").items():
        if match := ADAM_KERNEL.search(symbol):
            last = max(at for at, instruction in enumerate(code) if instruction.opcode == "EXIT")
            yield f"AdamW, {STATES[int(match[1])]} state", last + 1


def loss_counts(folder: Path) -> Iterator[tuple[str, int]]:
    """One turn of each loop that reads logits."""
    kernels = compiled(folder, "cross_entropy.cu")
    (code,) = (code for symbol, code in kernels.items() if "bfloat16" in symbol)
    for turn in sass_counts.tile_loops(code):
        writes = any(opcode.startswith("STG.E.128") for opcode in turn)
        yield f"cross-entropy, {'gradient' if writes else 'sums'}", len(turn)


def count() -> dict[str, float]:
    """For each element."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copy_with_usual_branches(folder)
        counts = sorted([*adam_counts(folder), *loss_counts(folder)])
    return {kernel: instructions / THREAD_ELEMENTS for kernel, instructions in counts}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        counts = count()
    except toolkit.NoToolkit as reason:
        raise SystemExit(str(reason)) from None
    rows = [(kernel, f"{instructions:.1f}") for kernel, instructions in counts.items()]
    print(table(("BF16 kernel", "instructions for an element"), rows))


if __name__ == "__main__":
    main()
