"""Cases for the optimizer and the fused loss."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import transformer_fp8 as te
from transformer_fp8._bench import rivals
from transformer_fp8._bench.harness import Case, Machine, Rival, Work

_MATRICES = 24
# For each parameter: the gradient is read, and the weight and both moments read and written.
_FP32_BYTES, _FP8_STATE_BYTES = 28, 10.125


def _stepping(side: int, dtype: torch.dtype, make: Callable[..., Any], eager: bool = False) -> Work:
    weights = [nn.Parameter(torch.randn(side, side).to(dtype)) for _ in range(_MATRICES)]
    for weight in weights:
        weight.grad = torch.randn(side, side).mul_(1e-3).to(dtype)
    optimizer = make(weights)

    def step() -> None:
        with torch.compiler.set_stance("force_eager") if eager else contextlib.nullcontext():
            optimizer.step()

    return step


def _torchao(weights: list[Tensor]) -> Any:
    from torchao.optim import AdamW8bit

    return AdamW8bit(weights, bf16_stochastic_round=True)


def optimizer(machine: Machine) -> Iterator[Case]:
    side = (2048 if machine.is_cpu else 4096) // machine.shrink
    count = _MATRICES * side**2

    def ours(moved: float, **options: Any) -> Rival:
        make = partial(te.optim.AdamW, **options)
        return Rival(partial(_stepping, side, torch.bfloat16, make), moved * count)

    stock = partial(_stepping, side, torch.float32, partial(torch.optim.AdamW, fused=True))
    field = {
        "FP32, fused AdamW": Rival(stock, _FP32_BYTES * count),
        "BF16, 8-bit state": ours(_FP8_STATE_BYTES),
        "with remainders": ours(_FP8_STATE_BYTES + 4, remainders=True),
        "BF16, BF16 state": ours(14, state="bf16"),
    }
    if rivals.installed("torchao"):
        for name, eager in (("torchao 8-bit eager", True), ("torchao 8-bit compiled", False)):
            field[name] = Rival(
                partial(_stepping, side, torch.bfloat16, _torchao, eager), foreign=True
            )
    yield Case(f"one step of {count / 1e6:.3g}M parameters", field)


def _stock_loss(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """As Hugging Face's."""
    return F.cross_entropy(F.linear(input, weight).float(), target)


def _differentiating(shape: list[int], dtype: torch.dtype, loss_of: Callable[..., Tensor]) -> Work:
    tokens, width, words = shape
    input = torch.randn(tokens, width, dtype=dtype, requires_grad=True)
    weight = torch.randn(words, width, dtype=dtype).mul_(0.02).requires_grad_()
    target = torch.randint(words, (tokens,))
    return lambda: torch.autograd.grad(loss_of(input, weight, target), (input, weight))


def loss(machine: Machine) -> Iterator[Case]:
    ways: dict[str, Callable[..., Tensor]] = {
        "stock": _stock_loss,
        "fused": te.linear_cross_entropy,
        "fused, FP8 head": partial(te.linear_cross_entropy, recipe=te.Float8CurrentScaling()),
    }
    if theirs := getattr(F, "linear_cross_entropy", None):
        options = vars(nn)["LinearCrossEntropyOptions"]()
        ways["torch, by chunks"] = partial(theirs, options=options)
    width, token_counts = (512, (1024, 2048)) if machine.is_cpu else (4096, (4096, 8192))
    for tokens in token_counts:
        shape = [size // machine.shrink for size in (tokens, width, 128_000)]
        field = {
            name: Rival(
                partial(_differentiating, shape, machine.dtype, way),
                foreign=name.startswith("torch"),
            )
            for name, way in ways.items()
        }
        flops = 6 * shape[0] * shape[1] * shape[2]
        yield Case("{} tokens x {} x {} words".format(*shape), field, flops)
