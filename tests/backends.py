"""The backends that a numerical test can run on, and the test-only libraries behind two of them."""

import contextlib
import ctypes
import functools
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import host_flash
import host_grouped
import host_mixed
import pytest
import torch
from filelock import FileLock

from transformer_fp8._core.extension import native

ROOT = Path(__file__).resolve().parent.parent
# This Python's own cmake, ninja and torchrun come first, even if its environment is not active.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

NAMES = [
    "cpu-avx512",
    "cpu-avx2",
    "cpu-plain",
    "portable",
    "host-cuda",
    "host-cuda-reversed",
    "cuda",
]
# One of each implementation, for tests of the code above the kernels.
DISTINCT = ["cpu", "portable", "host-cuda", "cuda"]


def missing(what):
    """CI installs everything, so there a missing tool is a failure and not a skip."""
    if os.environ.get("TFP8_TEST_EVERYTHING"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def build_host_library(target, sanitize=False):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        missing("Linux on x86-64")
    folder = ROOT / "build" / ("host-sanitized" if sanitize else "host")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        options = [f"-DSANITIZE={sanitize}", f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}"]
        options += _toolkit_options()
        _run("cmake", "-S", ROOT / "tests/host", "-B", folder, "-GNinja", *options)
        if f"lib{target}.so" not in (folder / "build.ninja").read_text():
            missing("the CUDA Toolkit" if target == "host_cuda" else "SIMDe (libsimde-dev)")
        _run("cmake", "--build", folder, "--target", target)
    return folder / f"lib{target}.so"


def _toolkit_options():
    """The toolkit that the build takes. With a CPU-only torch, CMake looks for one itself."""
    sys.path.append(str(ROOT / "build_backend"))
    import toolchain
    import toolkit

    try:
        return [f"-DCUDAToolkit_ROOT={toolkit.find(toolchain.torch_to_build_for()).home}"]
    except toolkit.NoToolkit:
        return []


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@functools.cache
def host_library(target):
    prebuilt = os.environ.get(f"TFP8_TEST_{target.upper()}")
    return ctypes.CDLL(prebuilt or build_host_library(target))


def _integers(*names):
    return type("Integers", (ctypes.Structure,), {"_fields_": [(n, ctypes.c_int64) for n in names]})


_Card = _integers(
    *("arch", "cublas_version", "multiprocessors", "reversed", "accumulator_bits", "no_algorithm"),
    *("no_kernel_image", "wrong_products", "misread_mode", "refused_mode", "ignores_beta"),
    *("keep_products", "watch_begin", "watch_end"),
)
_Counts = _integers("kernels", "products", "heuristics", "watched_bytes", "encoded")


def _call(library, name, result=ctypes.c_void_p):
    function = getattr(library, name)
    function.restype = result
    return function()


@contextlib.contextmanager
def host_card(probe=False, flash_fault=None, grouped_fault=None, mixed_fault=None, **settings):
    """Runs CPU tensors through the CUDA sources, and the models of PyTorch's GPU operators.

    Yields the card and its counters.
    """
    library = host_library("host_cuda")
    card = _call(library, "host_card", ctypes.POINTER(_Card))
    # One multiprocessor makes even small tensors take several tiles for each block.
    card[0] = _Card(**{"arch": 90, "cublas_version": 130100, "multiprocessors": 1, **settings})
    counts = _call(library, "host_counts", ctypes.POINTER(_Counts))
    try:
        arch = card.contents.arch
        with (
            host_flash.active(arch, flash_fault),
            host_grouped.active(arch, grouped_fault),
            host_mixed.active(mixed_fault),
        ):
            native.use_guest_backend(_call(library, "host_backend"), probe)
            counts[0] = _Counts()
            host_flash.calls().clear()
            yield card.contents, counts.contents
    finally:
        native.use_cpu_backend(native.cpu_backend_names()[0])


@contextlib.contextmanager
def host_products(**settings):
    """Yields a list that, afterwards, holds what cuBLASLt was told about each product."""
    products = []
    with host_card(keep_products=1, **settings):
        try:
            yield products
        finally:
            lines = _call(host_library("host_cuda"), "host_take_products", ctypes.c_char_p)
            products += map(json.loads, lines.splitlines())


@contextlib.contextmanager
def use(name):
    with contextlib.ExitStack() as stack:
        stack.callback(native.use_mode, native.Mode.AUTO)
        stack.callback(native.use_cpu_backend, native.cpu_backend_names()[0])
        if name == "portable":
            native.use_mode(native.Mode.PORTABLE)
        elif name == "host-cuda":
            stack.enter_context(host_card())
        elif name == "host-cuda-reversed":
            stack.enter_context(host_card(arch=120, reversed=1, multiprocessors=3))
        elif name == "cuda":
            assert native.backend_name("cuda:0").startswith("cuda"), (
                "the CUDA backend is not in use"
            )
            stack.enter_context(torch.device("cuda"))
        elif name in native.cpu_backend_names():
            native.use_cpu_backend(name)
        elif name == "cpu-avx512":
            native.use_guest_backend(_call(host_library("host_avx512"), "emulated_avx512"), False)
        elif name != "cpu":
            missing(f"a CPU that runs {name}")
        yield name
