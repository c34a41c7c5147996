"""An audit of the machine code inside the built extension."""

import functools
import re
import shutil
import site
import subprocess
from pathlib import Path

import backends
import pytest

from transformer_fp8._core.extension import native

pytestmark = pytest.mark.parametrize("arch", ["sm_89", "sm_90", "sm_100", "sm_120"])


@functools.cache
def cuobjdump(arch, what):
    if arch[3:] not in re.findall(r"\d+", native.build_facts().get("cuda_architectures", "")):
        backends.missing(f"a build with code for {arch}")
    wheels = [
        tool
        for root in site.getsitepackages()
        for tool in Path(root).glob("nvidia/*/bin/cuobjdump")
    ]
    tool = wheels[0] if wheels else shutil.which("cuobjdump") or backends.missing("cuobjdump")
    environment = {"NVDISASM_PATH": str(Path(tool).parent)}
    command = [tool, what, "-arch", arch, native.__file__]
    text = subprocess.run(
        command, capture_output=True, text=True, check=True, env=environment
    ).stdout
    parts = re.split(r"Function :? ?(\w+)", text)
    kernels = dict(zip(parts[1::2], parts[2::2], strict=True))
    # Twelve of each cast and of the producer, nine norms, three each of rotation, residual and row
    # scaling, two for MX restatement, the transposition and the update.
    assert len(kernels) == 58
    return kernels


def test_no_kernel_spills_or_uses_local_memory(arch):
    for name, usage in cuobjdump(arch, "-res-usage").items():
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), f"{name}: {usage.split()[:5]}"


def test_main_paths_move_128_bits_and_convert_in_hardware(arch):
    for name, code in cuobjdump(arch, "-sass").items():
        if not re.search("update_kernel|mx_exponents_kernel", name):
            assert "LDG.E.128" in code, name
        if "cast_kernel" in name:
            # Both layouts leave in 128-bit stores.
            assert code.count("STG.E.128") >= 5, name
            assert "F2FP.SATFINITE.E4M3" in code, name
            assert "F2FP.SATFINITE.E5M2" in code, name
        elif not re.search("update_kernel|norm_stats", name):
            assert "STG.E.128" in code, name
