"""A module's training step: stock, ours, and other libraries' where they are installed."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._bench.harness import Rival, Work
from transformer_fp8._delayed.update import update_scales
from transformer_fp8._estimate.depth import stack_of

# A model shares one scale update among all its layers.
_CALLS_FOR_AN_UPDATE = 100


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def step(
    module: nn.Module, input: Tensor, grad: Tensor, forward: Callable[[Tensor], Any] | None = None
) -> Work:
    leaves = [input.requires_grad_(), *(p for p in module.parameters() if p.requires_grad)]
    call, calls = forward or module, itertools.count()

    def run() -> None:
        torch.autograd.grad(call(input), leaves, grad)
        if next(calls) % _CALLS_FOR_AN_UPDATE == 0:
            update_scales()

    return run


def compile_blocks(model: nn.Module) -> nn.Module:
    """One block at a time, as torchtitan does, so that all blocks share one compilation."""
    for block in stack_of(model):
        block.compile(dynamic=False)
    return model


def torchao_training(stock: nn.Module, compiled: bool) -> Any:
    from torchao.float8 import convert_to_float8_training

    def wanted(_: nn.Module, name: str) -> bool:
        return not name.endswith("lm_head")

    holder = nn.Sequential(copy.deepcopy(stock))
    module = convert_to_float8_training(holder, module_filter_fn=wanted)[0]
    if compiled:
        module.compile(dynamic=False)
    return module


def torchao_inference(module: nn.Module) -> nn.Module:
    from torchao import quantization

    on_gpu = next(module.parameters()).is_cuda
    name = "Float8DynamicActivationFloat8WeightConfig" if on_gpu else "Float8WeightOnlyConfig"

    def wanted(layer: nn.Module, path: str) -> bool:
        return isinstance(layer, nn.Linear) and path != "lm_head"

    quantization.quantize_(module, getattr(quantization, name)(), wanted)
    return module


def others(
    stock: nn.Module,
    input: Tensor,
    grad: Tensor,
    layer_of: Callable[[Any], nn.Module],
    compiled: bool = True,
) -> dict[str, Rival]:
    """`layer_of(library)` builds the layer from a library with Transformer Engine's interface."""

    def torchao(compiled: bool) -> Work:
        return step(torchao_training(stock, compiled), input, grad)

    def transformer_engine() -> Work:
        library = importlib.import_module("transformer_engine.pytorch")
        layer = layer_of(library)

        def forward(input: Tensor) -> Any:
            with library.fp8_autocast():
                return layer(input)

        return step(layer, input, grad, forward)

    found = {}
    if installed("torchao"):
        found["torchao eager"] = Rival(partial(torchao, False), foreign=True)
        if compiled:
            found["torchao compiled"] = Rival(partial(torchao, True), foreign=True)
    if installed("transformer_engine") and input.is_cuda:
        found["Transformer Engine"] = Rival(transformer_engine, foreign=True)
    return found
