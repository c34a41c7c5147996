"""An audit of the machine code inside the built extension."""

import functools
import re

import backends
import pytest
import sass_counts
import step_counts
import toolkit
from sass_counts import Pass

from transformer_fp8._core.extension import native
from transformer_fp8._estimate import kernel_figures

WITH_FP8 = ["sm_89", "sm_90", "sm_100", "sm_120"]
# Instructions for each element on sm_90, in a pass that only measures and in one that writes.
# Copy speed on an H100 leaves time for about 18 with two bytes read, and 36 with two more written.
LIMITS = {
    "plain": (8, 13),
    "norm": (12, 16),
    "GELU": (14, 20),
    "dGELU": (24, 30),
    "GELU (erf)": (22, 26),
    "dGELU (erf)": (27, 30),
    "SwiGLU": (14, 20),
    "dSwiGLU": (14, 20),
    "GeGLU": (17, 21),
    "dGeGLU": (17, 21),
}


def kernels_in_sources():
    text = "".join(file.read_text() for file in backends.ROOT.glob("csrc/backends/cuda/*.cu"))
    names = re.findall(r"__global__[^;{]*?(\w+_kernel)\(", text)
    assert len(names) == text.count("__global__") > 0
    return names


@functools.cache
def cuobjdump(arch, what):
    if arch[3:] not in re.findall(r"\d+", native.build_facts().get("cuda_architectures", "")):
        backends.missing(f"a build with code for {arch}")
    tool = sass_counts.find_cuobjdump() or backends.missing("cuobjdump")
    kernels = sass_counts.dump(tool, native.__file__, arch, what)
    # A mangled name holds each word after its length.
    symbols = " ".join(kernels)
    assert [name for name in kernels_in_sources() if f"{len(name)}{name}" not in symbols] == []
    return kernels


@pytest.mark.parametrize("arch", ["sm_80", *WITH_FP8])
def test_no_kernel_spills_or_uses_local_memory(arch):
    for name, usage in cuobjdump(arch, "-res-usage").items():
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), f"{name}: {usage.split()[:5]}"


@pytest.mark.parametrize("arch", WITH_FP8)
def test_main_paths_move_128_bits_and_convert_in_hardware(arch):
    for name, code in cuobjdump(arch, "-sass").items():
        if not re.search("update_kernel|mx_exponents_kernel", name):
            assert "LDG.E.128" in code, name
        if "cast_kernel" in name:
            # Both layouts leave in 128-bit stores.
            assert code.count("STG.E.128") >= 5, name
            assert "F2FP.SATFINITE.E4M3" in code, name
            assert "F2FP.SATFINITE.E5M2" in code, name
        elif not re.search("update_kernel|norm_stats|dot_rows", name):
            assert "STG.E.128" in code, name


@functools.cache
def counts():
    return sass_counts.count(cuobjdump("sm_90", "-sass"), cuobjdump("sm_90", "-res-usage"))


@pytest.mark.parametrize("cast", LIMITS)
def test_a_whole_tile_keeps_to_its_instructions(cast):
    passes = {key: count for key, count in counts().items() if key.cast == cast}
    assert {Pass(cast, writes, sums=False) for writes in (False, True)} <= passes.keys()
    for key, count in passes.items():
        # Widening, masking infinities and amax take three, so fewer would be a miscount.
        assert 3 <= count.instructions <= LIMITS[cast][key.writes], key


def test_both_gated_halves_share_one_sigmoid():
    # An exponential and a reciprocal, for two elements.
    halves = [count for key, count in counts().items() if key.cast in ("dSwiGLU", "dGeGLU")]
    assert {round(count.special, 1) for count in halves} == {1}


def test_three_blocks_of_a_plain_cast_fit_a_multiprocessor():
    plain = [count for key, count in counts().items() if key.cast == "plain"]
    assert 3 * 256 * max(count.registers for count in plain) <= 2**16


def test_the_estimate_has_the_instructions_of_the_optimizer_and_the_loss():
    try:
        counted = step_counts.count()
    except toolkit.NoToolkit as reason:
        backends.missing(f"a CUDA toolkit: {reason}")
    priced = {f"AdamW, {state} state": n for state, n in kernel_figures.ADAM_INSTRUCTIONS.items()}
    priced["cross-entropy, sums"] = kernel_figures.CROSS_ENTROPY_INSTRUCTIONS.measuring
    priced["cross-entropy, gradient"] = kernel_figures.CROSS_ENTROPY_INSTRUCTIONS.writing
    # Releases of nvcc differ a little.
    assert counted == pytest.approx(priced, rel=0.1)
