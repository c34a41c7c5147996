"""Counts the machine instructions that each BF16 cast issues for an element. No timings.

Every pass of a kernel in cast_aligned.cu is one loop, and in one turn of it a thread handles 64
elements of each result. The count is the longest way through that turn: addressing, barriers, both
layouts, and instructions that a predicate switches off. Only the work before a block's first tile
and after its last is left out.
"""

from __future__ import annotations

import argparse
import re
import shutil
import site
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from transformer_fp8._core.extension import native
from transformer_fp8._core.specs import ACTIVATIONS, Producer
from transformer_fp8._core.table import table

THREAD_ELEMENTS = 64
# By activation, and whether it is gated.
NAMES = {
    ("gelu", False): "GELU",
    ("gelu", True): "GeGLU",
    ("gelu_exact", False): "GELU (erf)",
    ("silu", True): "SwiGLU",
}
# Formula<producer, activation, gated, BF16>, mangled.
KERNEL = re.compile(r"aligned_cast_kernel.*ProducerE(\d)E.*ActivationE(\d)ELb(\d)E13__nv_bfloat16")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/ +(@\S+ +)?([A-Z0-9_.]+)([^;]*);")


class Instruction(NamedTuple):
    opcode: str
    target: int | None  # the index that a branch goes to
    falls_through: bool


class Pass(NamedTuple):
    cast: str
    writes: bool
    sums: bool


class Count(NamedTuple):
    """For each element of the output. A gated gradient has two for each gate."""

    instructions: float
    special: float  # those for the special-function unit, which takes eight cycles over a warp
    registers: int  # of the whole kernel


def find_cuobjdump() -> str | None:
    roots = map(Path, site.getsitepackages())
    wheels = [tool for root in roots for tool in root.glob("nvidia/*/bin/cuobjdump")]
    return str(wheels[0]) if wheels else shutil.which("cuobjdump")


def dump(tool: str, binary: str, arch: str, what: str) -> dict[str, str]:
    """What cuobjdump says about each kernel, by mangled name."""
    text = subprocess.check_output(
        [tool, what, "-arch", arch, binary],
        text=True,
        env={"NVDISASM_PATH": str(Path(tool).parent)},
    )
    parts = re.split(r"Function :? ?(\w+)", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def parse(sass: str) -> list[Instruction]:
    lines = INSTRUCTION.findall(sass)
    index_of = {int(line[0], 16): index for index, line in enumerate(lines)}
    code = []
    for _, predicate, opcode, operands in lines:
        branch = opcode.split(".")[0] == "BRA"
        target = index_of[int(operands.rsplit("0x")[-1], 16)] if branch else None
        conditional = bool(predicate) or "," in operands
        code.append(Instruction(opcode, target, conditional or not (branch or opcode == "EXIT")))
    return code


def longest_turn(code: Sequence[Instruction], first: int, last: int) -> list[str]:
    """The opcodes on the longest way from `first` to `last` that only goes forward."""
    ways: dict[int, tuple[str, ...]] = {first: ()}
    for index in range(first, last):
        if index not in ways:
            continue
        opcode, target, falls_through = code[index]
        way = (*ways.pop(index), opcode)
        for following in (index + 1 if falls_through else None, target):
            if following is not None and following > index:
                ways[following] = max(ways.get(following, ()), way, key=len)
    return [*ways[last], code[last].opcode] if last in ways else []


def tile_loops(code: Sequence[Instruction]) -> Iterator[list[str]]:
    """One turn of each loop that loads packets."""
    back = [(i.target, at) for at, i in enumerate(code) if i.target is not None and i.target <= at]
    for first, last in back:
        turn = longest_turn(code, first, last)
        if not any(opcode.startswith("LDG.E.128") for opcode in turn):
            continue
        inner = any(first <= start and end < last for start, end in back)
        if inner or any(opcode.startswith(("CALL", "BRX")) for opcode in turn):
            raise ValueError("a tile's code holds a loop or a call, so its length is no count")
        yield turn


def registers(usage: str) -> int:
    return int(usage.partition("REG:")[2].split()[0])


def count(kernels: dict[str, str], usage: dict[str, str]) -> dict[Pass, Count]:
    """From the dumps of -sass and -res-usage."""
    counts = {}
    for symbol, sass in kernels.items():
        if not (match := KERNEL.search(symbol)):
            continue
        producer, activation, gated = map(int, match.groups())
        gradient = producer == Producer.ACTIVATION_GRAD
        if producer in (Producer.IDENTITY, Producer.NORM):
            name = "norm" if producer == Producer.NORM else "plain"
        else:
            name = ("d" if gradient else "") + NAMES[ACTIVATIONS[activation], bool(gated)]
        elements = THREAD_ELEMENTS * (2 if gradient and gated else 1)
        for turn in tile_loops(parse(sass)):
            writes = any(opcode.startswith("STG.E.128") for opcode in turn)
            sums = any(opcode.startswith("SHFL") for opcode in turn)
            special = sum(opcode.startswith("MUFU") for opcode in turn)
            counts[Pass(name, writes, sums)] = Count(
                len(turn) / elements, special / elements, registers(usage[symbol])
            )
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", default=native.__file__, help="default: the extension")
    parser.add_argument("--arch", default="sm_90")
    arguments = parser.parse_args()
    if (tool := find_cuobjdump()) is None:
        raise SystemExit("cuobjdump is not installed")
    counts = count(
        *(dump(tool, arguments.binary, arguments.arch, what) for what in ("-sass", "-res-usage"))
    )
    if not counts:
        raise SystemExit(f"{arguments.binary} has no casts for {arguments.arch}")
    rows = []
    for name, sums in sorted({(key.cast, key.sums) for key in counts}):
        measure, write = (counts[Pass(name, writes, sums)] for writes in (False, True))
        figures = (measure.instructions, write.instructions, write.special)
        rows.append(
            (
                name,
                "yes" if sums else "no",
                *(f"{figure:.1f}" for figure in figures),
                write.registers,
            )
        )
    print(table(("cast", "sums", "measure", "write", "special-function", "registers"), rows))


if __name__ == "__main__":
    main()
