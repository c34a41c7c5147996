"""What a block's own code holds in the place of tensors. `flow` has checked how it uses them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from transformer_fp8._core.specs import Norm


class Stream:
    """The residual stream.

    A fused branch swaps the tensor for an alias that it returns. The gradient of the skip
    connection then arrives at the norm's backward kernel, which adds it on the way.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __add__(self, other: Any) -> Stream:
        return Stream(self.tensor + real(other))

    def __radd__(self, other: Any) -> Stream:
        return Stream(other + self.tensor)

    def __mul__(self, other: Any) -> Any:
        return self.tensor * real(other)

    def __rmul__(self, other: Any) -> Any:
        return other * self.tensor

    def __imul__(self, other: Any) -> Any:
        return self.tensor.mul_(other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # PyTorch would take it for a tensor
            raise AttributeError(name)
        return getattr(self.tensor, name)


class Normed:
    """A norm's output, which is computed only if no fused branch takes the norm on."""

    def __init__(self, module: Any, norm: Norm, source: Stream | Tensor) -> None:
        self.module, self.norm, self.source = module, norm, source
        self.input: Tensor = real(source)
        self.output: Tensor | None = None

    def computed(self) -> Tensor:
        if self.output is None:
            self.output = self.module(self.input)
        return self.output

    def __add__(self, other: Any) -> Any:
        return self.computed() + other

    def __radd__(self, other: Any) -> Any:
        return other + self.computed()


def real(value: Any) -> Any:
    if isinstance(value, Stream):
        return value.tensor
    return value.computed() if isinstance(value, Normed) else value


def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls code that knows nothing of placeholders."""
    return callee(*[real(x) for x in args], **{name: real(x) for name, x in kwargs.items()})


def input_of(value: Any) -> Any:
    """The tensor that a fused branch reads."""
    return value.input if isinstance(value, Normed) else value
