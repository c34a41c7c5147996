"""`check`'s cases for frozen layers with the scales that checkpoints are published with."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from transformer_fp8._cli.outcomes import Outcome, relative, worst
from transformer_fp8._core.specs import TENSOR_CORE_EPSILON, Grain
from transformer_fp8._modules.linear import Linear
from transformer_fp8._weights import freezing, layouts

_OUTPUTS, _INPUTS, _TOKENS = 272, 400, 37


def all_checks() -> Iterator[tuple[str, Callable[[], Outcome]]]:
    for grain in (Grain.ROW, Grain.TILE, Grain.BLOCK, Grain.MICRO):
        title = f"Linear frozen with published {layouts.name_of(grain)} scales"
        yield title, partial(_published, layouts.Layout(grain))


def _published(layout: layouts.Layout) -> Outcome:
    """Every cast is exact, so only the sums may err. Scales differ from their neighbours'."""
    grid = layout.scale_shape((_OUTPUTS, _INPUTS))
    exponents = torch.randint(-3, 1, grid)
    if layout.grain is Grain.MICRO:
        scale, factors = (exponents + 127).byte(), exponents.exp2()
    else:
        scale = factors = exponents.exp2() * (1 + torch.randint(2, grid) / 4)
    height, width = layout.block()
    each = factors[torch.arange(_OUTPUTS) // height][:, torch.arange(_INPUTS) // width]
    codes = torch.randint(-7, 8, each.shape).float()
    layer = Linear(_INPUTS, _OUTPUTS, bias=False)
    freezing.adopt(layer, codes.to(torch.float8_e4m3fn), scale, "weight")

    input, grad = (torch.randint(-2, 3, (_TOKENS, size)).float() for size in (_INPUTS, _OUTPUTS))
    output = layer(input.requires_grad_())
    (input_grad,) = torch.autograd.grad(output, input, grad)
    weight = (codes * each).double()
    errors = [
        relative(output, input.double() @ weight.t()),
        relative(input_grad, grad.double() @ weight),
    ]
    return worst(errors), 2 * _INPUTS**0.5 * TENSOR_CORE_EPSILON
