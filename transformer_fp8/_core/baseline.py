"""The precision that FP8 is measured against."""

from __future__ import annotations

import timeit

import torch


def baseline_dtype(device: torch.device) -> torch.dtype:
    """Gives the dtype that FP8 is measured against.

    That is BF16 on a GPU. On a CPU it is whichever of BF16 and FP32 is faster in a short trial,
    since they can differ 40-fold.

    Args:
        device: The `torch.device` that the comparison will run on.
    """
    if device.type != "cpu":
        return torch.bfloat16

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(256, 256, dtype=dtype, device=device)
        products = (matrix, matrix.t()), (matrix, matrix), (matrix.t(), matrix)
        return min(timeit.repeat(lambda: [a @ b for a, b in products], number=1, repeat=5))

    return min((torch.float32, torch.bfloat16), key=seconds)
