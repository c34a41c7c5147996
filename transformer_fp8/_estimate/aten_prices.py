"""The price of one call of a PyTorch operator: the slower of its arithmetic and its bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_fp8._estimate.cards import Rates
from transformer_fp8._estimate.costs import (
    OTHER,
    PRODUCTS,
    Cost,
    Label,
    Priced,
    bytes_in,
    tensors_in,
)

Arguments = dict[str, Any]

# Shares of the copy rate.
ATEN_SHARE = 0.93
_ADAMW_SHARE = 0.8
# It reads the FP32 weight, its gradient and two moments, and writes all but the gradient.
_ADAMW_BYTES = 28
_ADAMW_LAUNCHES = 10

# The names of each product's two matrices.
_MATRICES = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "_grouped_mm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_KERNEL |= {"lift_fresh", "scalar_tensor", "resize", "set"}
# Views whose schemas do not say so.
_NO_KERNEL |= {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# These take no more than a shape from `self`, or one value from each of its rows.
_SELF_UNREAD = {"copy", "fill", "zero", "bernoulli", "normal", "uniform"}
_SELF_UNREAD |= {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_SELF_UNREAD |= {"new_zeros", "new_ones", "new_full", "nll_loss_forward", "nll_loss_backward"}
_LOOKUPS = {"embedding", "index_select", "index", "gather"}
_FILL_THEN_COPY = {"slice_backward", "select_backward"}


def price(operator: Any, arguments: Arguments, result: Any, rates: Rates) -> Priced:
    # An operator costs the same in place: it reads `self` and writes it.
    name = operator.overloadpacket.__name__.removesuffix("_")
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _NO_KERNEL:
        return
    if not bytes_in(result):
        return
    unread = {"out", "self"} if name in _SELF_UNREAD or arguments.get("beta") == 0 else {"out"}
    inputs = tensors_in(*(value for key, value in arguments.items() if key not in unread))
    moved = bytes_in(inputs, result)
    if name in _MATRICES:
        left, right = (arguments[key] for key in _MATRICES[name])
        # A grouped product shares the rows of its matrix among the groups.
        batch = len(left) if left.dim() == right.dim() == 3 else 1
        flops = 2 * batch * left.shape[-2] * left.shape[-1] * right.shape[-1]
        yield product(name, flops, moved, left.dtype, rates)
    elif name in ("convolution", "convolution_backward"):
        weight, output = arguments["weight"], arguments.get("grad_output", result)
        wanted_input, wanted_weight, _ = arguments.get("output_mask", (True, False, False))
        places = arguments["input"] if arguments["transposed"] else output
        flops = 2 * places.numel() * weight.shape[1:].numel() * (wanted_input + wanted_weight)
        yield product(name, flops, moved, weight.dtype, rates)
    else:
        yield Label(OTHER, name), _streaming(operator, name, inputs, result, rates)


def product(
    name: str, flops: int, moved: int, dtype: torch.dtype, rates: Rates
) -> tuple[Label, Cost]:
    rate = rates.bf16_flops if dtype.itemsize == 2 else rates.fp32_flops
    seconds = max(flops / rate, moved / (ATEN_SHARE * rates.copy_bytes))
    label = Label(PRODUCTS, f"{name}, {str(dtype).removeprefix('torch.')}")
    return label, Cost(1, moved, seconds, flops)


def strided(moved: int, elements: int, rates: Rates) -> Cost:
    seconds = max(moved / (ATEN_SHARE * rates.copy_bytes), elements / rates.strided_elements)
    return Cost(1, moved, seconds)


def adamw(weights: int, rates: Rates) -> tuple[Label, Cost]:
    moved = _ADAMW_BYTES * weights
    seconds = moved / (_ADAMW_SHARE * rates.copy_bytes)
    return Label(OTHER, "AdamW"), Cost(_ADAMW_LAUNCHES, moved, seconds)


def _streaming(operator: Any, name: str, inputs: list[Tensor], result: Any, rates: Rates) -> Cost:
    output = tensors_in(result)[0]
    moved, launches = bytes_in(inputs, result), 1
    if name in _LOOKUPS:
        moved = 2 * bytes_in(output)
    elif name in _FILL_THEN_COPY:
        moved, launches = moved + bytes_in(inputs), 2

    arrays = [tensor for tensor in inputs if tensor.numel() > 1]
    if name == "cat":
        vectorised = all(tensor.is_contiguous() for tensor in arrays)
    elif name in ("_to_copy", "copy"):
        vectorised = all(_layout(tensor) == _layout(output) for tensor in arrays)
    elif torch.Tag.pointwise in operator.tags:
        vectorised = all((_layout(t), t.dtype) == (_layout(output), output.dtype) for t in arrays)
    else:
        vectorised = True
    seconds = strided(moved, 0 if vectorised else output.numel(), rates).busy_seconds
    return Cost(launches, moved, seconds)


def _layout(tensor: Tensor) -> list[tuple[int, int]]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [(length, stride) for length, stride in axes if length > 1]
