"""Logits that were not computed: they note a scale or a cap, and compute themselves if read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer_fp8._core import torch_internals
from transformer_fp8._integrations.loss.head import Product, product_dtype

_TANH = (torch.tanh, F.tanh, Tensor.tanh)


class HeadCall:
    """One call of the head, put off."""

    def __init__(self, head: nn.Module, input: Tensor, classes: int) -> None:
        self.head: Any = head
        self.input: Any = input
        self.shape = torch.Size((*input.shape[:-1], classes))
        self.dtype, self.device = product_dtype(input), input.device
        self.is_fused = False
        self.values: Tensor | None = None
        self._product: Product | None = None
        self._version = 0
        self._too_late = "under torch.compile"

    def note_fused(self, product: Product, loss: Tensor) -> None:
        self.is_fused, self.head, self.input = True, None, None
        if not torch.compiler.is_compiling():
            self._product, self._version = product, torch_internals.version(product.weight)
            if loss.requires_grad:
                loss.register_hook(self._let_go)

    def _let_go(self, _: Tensor) -> None:
        self._product, self._too_late = None, "after backward, since the weights may have moved"

    def logits(self) -> Tensor:
        if self.values is None:
            self.values = self._after_the_loss() if self.is_fused else self.head(self.input)
        return self.values

    def _after_the_loss(self) -> Tensor:
        if self._product is None:
            raise _skipped(self._too_late)
        input, weight, bias, dtype = self._product
        if not weight.is_meta and weight.untyped_storage().nbytes() == 0:
            raise _skipped("once FSDP has freed the head's weight")
        if torch_internals.version(weight) != self._version:
            raise _skipped("once the head's weight has changed")
        with torch.autocast(input.device.type, enabled=False):
            bias = None if bias is None else bias.to(dtype)
            return F.linear(input.to(dtype), weight.to(dtype), bias)


def _skipped(when: str) -> RuntimeError:
    return RuntimeError(
        f"convert(fused_loss=True) skipped these logits, and they cannot be computed {when}. To "
        "get them, call the model without labels or in eval(), or convert with fused_loss=False."
    )


class Squashing(NamedTuple):
    """The logits are `outer * tanh(inner * x)`, or without an `outer` just `inner * x`."""

    inner: float = 1.0
    outer: float | None = None
    widened: bool = False

    def times(self, factor: float) -> Squashing:
        if self.outer is None:
            return Squashing(self.inner * factor, None, self.widened)
        return Squashing(self.inner, self.outer * factor, self.widened)


class SkippedLogits:
    """Not a tensor, so that wrappers which walk a model's outputs pass it by. It acts as one."""

    def __init__(self, call: HeadCall, squashing: Squashing) -> None:
        self._call, self._squashing = call, squashing
        self._values: Tensor | None = None

    def tensor(self) -> Tensor:
        """The values, computed once. They have a gradient, wherever they are first read."""
        if self._values is None:
            inner, outer, widened = self._squashing
            with torch.inference_mode(False), torch.enable_grad():
                values = self._call.logits()
                values = values if inner == 1 else values * inner
                values = values if outer is None else values.tanh() * outer
                self._values = values.float() if widened else values
        return self._values

    @property
    def shape(self) -> torch.Size:
        return self._call.shape

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self._squashing.widened else self._call.dtype

    @property
    def device(self) -> torch.device:
        return self._call.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self.shape.numel()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _is_open(self) -> bool:
        """Whether a step can still be noted. Values that were read may have been written to."""
        return self._call.values is None

    def _is_factor(self, value: Any) -> bool:
        return self._is_open() and isinstance(value, int | float) and value > 0

    def __mul__(self, other: Any) -> Any:
        if not self._is_factor(other):
            return self.tensor() * as_tensors(other)
        return SkippedLogits(self._call, self._squashing.times(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other) if self._is_factor(other) else self.tensor() / as_tensors(other)

    def __imul__(self, other: Any) -> SkippedLogits:
        if self._is_factor(other):
            self._squashing = self._squashing.times(other)
        else:
            self.tensor().mul_(as_tensors(other))
        return self

    def __itruediv__(self, other: Any) -> SkippedLogits:
        return self.__imul__(1 / other)

    def tanh(self) -> Any:
        inner, outer, widened = self._squashing
        if outer is not None or not self._is_open():
            return self.tensor().tanh()
        return SkippedLogits(self._call, Squashing(inner, 1.0, widened))

    def float(self) -> Any:
        """Accelerate does this to every output."""
        if not self._is_open():
            return self.tensor().float()
        inner, outer, _ = self._squashing
        return SkippedLogits(self._call, Squashing(inner, outer, True))

    def contiguous(self) -> Any:
        return self if self._is_open() else self.tensor()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TANH and len(args) == 1 and not kwargs:
            return args[0].tanh()
        return func(*as_tensors(args), **as_tensors(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        # Libraries probe objects with hasattr, which must not compute anything.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the logits that fused_loss=True skipped have no {name!r}")
        return getattr(self.tensor(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.tensor().detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"SkippedLogits(shape={tuple(self.shape)})"


def as_tensors(values: Any) -> Any:
    return torch_internals.pytree.tree_map_only(SkippedLogits, SkippedLogits.tensor, values)


def _on_the_values(name: str) -> Callable[..., Any]:
    def method(self: SkippedLogits, *args: Any) -> Any:
        return getattr(self.tensor(), name)(*as_tensors(args))

    return method


# Python looks these up on the class, and never asks __getattr__.
_OPERATORS = (
    "getitem setitem len iter array add radd iadd sub rsub isub rtruediv matmul pow neg abs"
)
for _name in (*_OPERATORS.split(), "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(SkippedLogits, f"__{_name}__", _on_the_values(f"__{_name}__"))
