"""Lets `FlopCounterMode` count our products, without their padding."""

from __future__ import annotations

from typing import Any

from torch.utils.flop_counter import register_flop_formula

from transformer_fp8._core.extension import ops
from transformer_fp8._core.torch_internals import named_arguments


def _depth(arguments: dict[str, Any]) -> int:
    _, padded = arguments["left"]
    depth: int = padded if arguments.get("depth") is None else arguments["depth"]
    return depth


# Tensors arrive as their shapes.
@register_flop_formula(ops.product)
def _product(*args: Any, out_shape: Any = None, **kwargs: Any) -> int:
    arguments = named_arguments(ops.product.default, args, kwargs)
    count: int = 2 * arguments["rows"] * arguments["cols"] * _depth(arguments)
    return count


@register_flop_formula(ops.product_into)
def _product_into(*args: Any, out_shape: Any = None, **kwargs: Any) -> int:
    arguments = named_arguments(ops.product_into.default, args, kwargs)
    rows, cols = arguments["out"]
    count: int = 2 * rows * cols * _depth(arguments)
    return count


# The rows that pad each group are counted: their number is known only on the device.
@register_flop_formula(ops.grouped_product)
def _grouped_product(*args: Any, out_shape: Any = None, **kwargs: Any) -> int:
    arguments = named_arguments(ops.grouped_product.default, args, kwargs)
    count: int = 2 * arguments["rows"] * arguments["cols"] * arguments["depth"]
    return count


@register_flop_formula(ops.grouped_matmul)
def _grouped_matmul(left: Any, right: Any, *args: Any, **kwargs: Any) -> int:
    rows, depth = left
    count: int = 2 * rows * right[-2] * depth
    return count
