"""`Linear` forward and backward, beside nn.Linear and, if it is installed, torchao's float8."""

from __future__ import annotations

import argparse
import copy
import importlib.util
from collections.abc import Callable

import torch
from timing import DEVICE, describe_machine, race
from torch import nn

import transformer_fp8 as te
from transformer_fp8.utils import baseline_dtype

CPU_SHAPES = ["2048x1024x4096", "512x768x768", "16x16x16"]
GPU_SHAPES = ["15872x4096x16384", "8192x4096x4096", "2048x1024x4096", "16x16x16"]


def torchao_layer(stock: nn.Linear) -> nn.Module:
    from torchao.float8 import convert_to_float8_training

    layer: nn.Module = convert_to_float8_training(nn.Sequential(copy.deepcopy(stock)))
    return layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = GPU_SHAPES if DEVICE.type == "cuda" else CPU_SHAPES
    parser.add_argument("shapes", nargs="*", default=default, metavar="TOKENSxINxOUT")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    dtype = baseline_dtype(DEVICE)
    describe_machine(dtype)
    for shape in options.shapes:
        tokens, width, outputs = map(int, shape.split("x"))
        stock = nn.Linear(width, outputs, device=DEVICE, dtype=dtype)
        layers: dict[str, nn.Module] = {
            "nn.Linear": stock,
            "ours, current scaling": te.convert(copy.deepcopy(stock)),
            "ours, delayed scaling": te.convert(
                copy.deepcopy(stock), te.DelayedScaling(auto_update=False)
            ),
        }
        if importlib.util.find_spec("torchao"):
            layers["torchao eager, emulate=False"] = torchao_layer(stock)
        input = torch.randn(tokens, width, device=DEVICE, dtype=dtype, requires_grad=True)
        grad = torch.randn(tokens, outputs, device=DEVICE, dtype=dtype)
        race(
            f"{shape}, forward and backward",
            {n: step(m, input, grad) for n, m in layers.items()},
            options.rounds,
        )


def step(layer: nn.Module, input: torch.Tensor, grad: torch.Tensor) -> Callable[[], None]:
    leaves, calls = (input, *layer.parameters()), 0

    def run() -> None:
        nonlocal calls
        torch.autograd.grad(layer(input), leaves, grad)
        # A model shares one update among all its layers.
        if calls % 100 == 0 and isinstance(layer, te.Linear):
            te.update_scales()
        calls += 1

    return run


if __name__ == "__main__":
    main()
