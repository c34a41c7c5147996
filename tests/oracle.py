"""Expected values, from ml_dtypes, NumPy and float64 alone."""

import ml_dtypes
import numpy as np
import torch

E4M3, E5M2 = 0, 1
FP8_TYPE = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
FP8_MAX = (448.0, 57344.0)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def array(tensor):
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def amax(tensor):
    values = np.abs(array(tensor))
    return values[np.isfinite(values)].max(initial=np.float32(0))


def scale_for(amax, format, margin=0):
    if amax == 0:
        return np.float32(1)
    with np.errstate(over="ignore"):
        scale = np.float32(FP8_MAX[format]) / np.float32(amax) / np.float32(2**margin)
    return np.float32(np.clip(scale, 2.0**-126, 2.0**126))


def fp8_bytes(tensor, format, scale):
    values = array(tensor)
    with np.errstate(over="ignore", invalid="ignore"):
        clamped = np.clip(values * np.float32(scale), -FP8_MAX[format], FP8_MAX[format])
        codes = clamped.astype(FP8_TYPE[format]).view(np.uint8)
    return np.where(np.isfinite(values), codes, np.uint8(0x7F))


def decode(codes, format):
    return np.asarray(codes).view(FP8_TYPE[format]).astype(np.float64)


def padded(codes):
    return np.pad(codes, [(0, -size % 16) for size in codes.shape])


def through_fp8(tensor, format, scale=None):
    """What a product sees of `tensor`, in float64."""
    scale = scale_for(amax(tensor), format) if scale is None else np.float32(scale)
    values = decode(fp8_bytes(tensor, format, scale), format) * np.float64(np.float32(1) / scale)
    return torch.tensor(values, dtype=torch.float64, device=tensor.device)


def assert_product(actual, left, right, addend=None):
    """`actual` is left @ right + addend, to accumulation error and one rounding to its dtype."""
    depth = left.shape[-1]
    addend = left.new_zeros(()) if addend is None else addend.detach().double()
    expected = left @ right + addend
    # Tensor cores keep about 14 bits of a partial sum. Elsewhere each step rounds to FP32.
    accumulation = depth**0.5 * 2**-13 if actual.is_cuda else (depth + 4) * 2**-24
    rounding = torch.finfo(actual.dtype)
    allowed = accumulation * (left.abs() @ right.abs() + addend.abs())
    allowed += rounding.eps / 2 * (expected.abs() + allowed + rounding.smallest_normal)
    assert actual.shape == expected.shape
    error = (actual.detach().double() - expected).abs()
    assert bool((error <= allowed).all()), f"{(error / allowed).max():.3g} times the allowed error"


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm())


LAYOUTS = ("contiguous", "transposed", "sliced", "strided", "misaligned", "expanded")


def laid_out(tensor, layout):
    """`tensor` with other strides. Expanding repeats the first row."""
    width = tensor.shape[-1]
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.mT.contiguous().mT
    if layout == "sliced":
        return torch.cat([tensor, tensor.new_full(tensor.shape, torch.nan)], -1)[..., :width]
    if layout == "strided":
        return tensor.repeat_interleave(2, -1)[..., ::2]
    if layout == "misaligned":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    if layout == "expanded" and tensor.numel():
        return tensor[:1].expand(tensor.shape)
    return tensor


ROW, BLOCK, TILE, MICRO = range(1, 5)


def block_scales(tensor, format, grain):
    """For each element, the largest power of two that keeps its block inside the format."""
    sizes = np.abs(array(tensor)).astype(np.float64)
    sizes[~np.isfinite(sizes)] = 0
    height, width = {ROW: (1, 2**30), BLOCK: (1, 128), TILE: (128, 128), MICRO: (1, 32)}[grain]
    scales = np.ones(sizes.shape, np.float32)
    for row in range(0, sizes.shape[0], height):
        for col in range(0, sizes.shape[1], width):
            block = np.s_[row : row + height, col : col + width]
            if largest := sizes[block].max():
                scales[block] = 2.0 ** min(126, np.floor(np.log2(FP8_MAX[format] / largest)))
    return scales


def through_blocks(tensor, format, grain):
    return through_fp8(tensor, format, block_scales(tensor, format, grain))
