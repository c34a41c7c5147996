"""A strict model of `addmm` with `out_dtype`, which PyTorch has only for a GPU."""

import contextlib
import enum
import functools

import torch


class Fault(enum.Enum):
    REFUSES_AN_FP32_ADDEND = enum.auto()  # as some releases do
    IGNORES_BETA = enum.auto()
    ROUNDS_THE_PRODUCT = enum.auto()


_faults = []


@contextlib.contextmanager
def active(fault=None):
    _register()
    _faults.append(fault)
    try:
        yield
    finally:
        _faults.pop()


@functools.cache
def _register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("addmm.dtype_out", _kernel, "CPU")
    return library


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"addmm: {message}")


def _kernel(addend, left, right, out_dtype, *, beta=1, alpha=1, out):
    _require(_faults, "a CPU has no out_dtype")
    fault = _faults[-1]
    _require(left.dtype == right.dtype and left.itemsize == 2, "the matrices must be 16-bit")
    _require(out.dtype == out_dtype == torch.float32, "the result must be FP32")
    _require(addend.shape == out.shape == (len(left), right.shape[1]), "the shapes do not fit")
    _require(fault is not Fault.REFUSES_AN_FP32_ADDEND, "self and mat2 must have the same dtype")
    product = alpha * (left.float() @ right.float())
    if fault is Fault.ROUNDS_THE_PRODUCT:
        product = product.to(left.dtype)
    # With beta zero the addend is not read, and may hold NaN.
    return out.copy_(
        product if beta == 0 or fault is Fault.IGNORES_BETA else beta * addend + product
    )
