"""Finds a product that cuBLASLt declined although this card should have it.

The fallback gives right numbers, and its warning is said once in a process and names no shape. So
`check` watches for the fallback itself.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from transformer_fp8._core.extension import native

_PRODUCTS = ("transformer_fp8::product", "transformer_fp8::product_into")


def card_should_multiply(device: torch.device, scales: str) -> bool:
    """By NVIDIA's documentation. `scales` is "tensor", "row", "block", "tile" or "MX"."""
    card = re.search(r"cuda-sm_(\d+)", native.backend_name(str(device)))
    if card is None:
        return False
    arch, library = int(card[1]), int(native.build_facts().get("cublaslt", 0))
    # Where the library takes no row scales, the product needs no scales at all.
    if scales in ("tensor", "row"):
        return arch >= 89
    has_mx = 100 <= arch < 120 or (arch >= 120 and library >= 120804)
    if scales == "MX":
        return has_mx
    # Blocks and tiles also run as MX.
    return has_mx or (arch == 90 and library >= 120900)


class _StockProducts(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= function.overloadpacket is torch.ops.aten.mm
        return function(*args, **kwargs or {})


class Products(TorchDispatchMode):
    """Notes whether each FP8 product inside it fell back to a stock one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._has_fp8_units = card_should_multiply(device, "tensor")
        self._fell_back: list[bool] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._has_fp8_units or function.name() not in _PRODUCTS:
            return function(*args, **kwargs or {})
        # Go straight to the device's kernel, so that the inner mode sees the calls that it makes.
        key = torch.DispatchKey.CUDA if self._device.type == "cuda" else torch.DispatchKey.CPU
        with _StockProducts() as stock:
            result = function.redispatch(torch.DispatchKeySet(key), *args, **kwargs or {})
        self._fell_back.append(stock.seen)
        return result

    def require_native(self, what: str, scales: str, labels: Sequence[str]) -> None:
        """`labels` has the shape and mode of each product, in the order in which they ran."""
        if not card_should_multiply(self._device, scales):
            return
        pairs = zip(labels, self._fell_back, strict=True)
        if declined := [label for label, fell_back in pairs if fell_back]:
            raise RuntimeError(
                f"cuBLASLt declined {what}, which this card should have, "
                f"at tokens x in x out = {', '.join(declined)}"
            )
