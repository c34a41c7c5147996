"""A strict model of PyTorch's row-scaled grouped product, from its contract on sm_90.

It refuses what the real one forbids, and fills with NaN what that leaves unwritten. An empty group,
which can hang a card, is refused too.
"""

import contextlib
import enum
import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes

E4M3 = torch.float8_e4m3fn
_cards = []


class Fault(enum.Enum):
    SHARES_FIRST_SCALES = enum.auto()  # every expert gets the first one's
    IGNORES_STRIDES = enum.auto()
    REFUSES = enum.auto()


@contextlib.contextmanager
def active(arch=90, fault=None):
    _register()
    _cards.append((arch, fault, []))
    try:
        yield
    finally:
        _cards.pop()


def calls():
    """Whether each call so far asked for fast accumulation."""
    return _cards[-1][2]


@functools.cache
def _register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_grouped_mm", _kernel, "CPU")
    return library


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"_scaled_grouped_mm: {message}")


def _check_operand(name, matrix, inner):
    """`inner` is the axis whose elements must be neighbours."""
    outer = -1 if inner == -2 else -2
    _require(matrix.dtype == E4M3, f"{name} must be E4M3, not {matrix.dtype}")
    _require(matrix.stride(inner) == 1, f"{name} has the wrong major axis: {matrix.stride()}")
    _require(matrix.stride(outer) >= matrix.shape[inner], f"the lines of {name} overlap")
    strides = [matrix.stride(outer), *matrix.stride()[:-2]]
    _require(all(stride % 16 == 0 for stride in strides), f"{name} has strides {matrix.stride()}")
    _require(matrix.data_ptr() % 16 == 0, f"{name} is not aligned to 16 bytes")
    _require(all(size % 16 == 0 for size in matrix.shape[-2:]), f"{name} is {tuple(matrix.shape)}")
    _require(matrix.numel() > 0, f"{name} is empty")


def _check_scale(name, scale, shape):
    right = scale.dtype == torch.float32 and scale.shape == shape and scale.is_contiguous()
    _require(right, f"{name} must be contiguous FP32 {shape}, not {tuple(scale.shape)}")


def _kernel(a, b, scale_a, scale_b, offs=None, bias=None, scale_result=None, *options, **named):
    _require(bool(_cards) and _cards[-1][0] // 10 == 9, "only sm_90 has it")
    _, fault, seen = _cards[-1]
    _require(fault is not Fault.REFUSES, "this build lacks it")
    given = dict(zip(("out_dtype", "use_fast_accum"), options, strict=False)) | named
    _require(given.get("out_dtype") in (None, torch.bfloat16), "the result is BF16")
    _require(bias is None and scale_result is None, "it has no bias and no scale for the result")
    _require(a.dim() == 2 and b.dim() in (2, 3), "we model only a matrix on the left")
    _check_operand("a", a, -1)
    _check_operand("b", b, -2)
    _require(a.shape[1] == b.shape[-2], "the contracted sizes differ")
    is_vector = offs is not None and offs.dim() == 1 and offs.is_contiguous()
    _require(is_vector and offs.dtype == torch.int32, "offs must be a contiguous int32 vector")
    _require(len(offs) < 1024, "too many groups")
    seen.append(bool(given.get("use_fast_accum")))
    with _disable_current_modes():
        if fault is Fault.IGNORES_STRIDES:
            b = b.mT.as_strided(b.mT.shape, b.mT.contiguous().stride()).mT
        return _multiply(a.double(), b.double(), scale_a, scale_b, offs.numpy().tolist(), fault)


def _multiply(a, b, scale_a, scale_b, ends, fault):
    groups, cols = len(ends), b.shape[-1]
    ranges = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    _require(all(part.stop > part.start for part in ranges), f"a group of {ends} is empty")
    _require(ends[-1] <= a.shape[b.dim() == 2], f"the groups {ends} end beyond the matrix")
    own = (lambda group: 0) if fault is Fault.SHARES_FIRST_SCALES else (lambda group: group)
    if b.dim() == 3:
        _require(len(b) == groups, "b needs a matrix for each group")
        _check_scale("scale_a", scale_a, (len(a),))
        _check_scale("scale_b", scale_b, (groups, cols))
        out = torch.full((len(a), cols), torch.nan, dtype=torch.float64)
        for group, rows in enumerate(ranges):
            out[rows] = a[rows] @ b[group] * scale_a[rows, None] * scale_b[own(group)]
        return out.bfloat16()
    _require(all(end % 16 == 0 for end in ends), f"the groups {ends} are not multiples of 16")
    _check_scale("scale_a", scale_a, (groups * len(a),))
    _check_scale("scale_b", scale_b, (groups * cols,))
    left, right = scale_a.view(groups, -1, 1), scale_b.view(groups, 1, -1)
    parts = [a[:, k] @ b[k] * left[own(g)] * right[own(g)] for g, k in enumerate(ranges)]
    return torch.stack(parts).bfloat16()
