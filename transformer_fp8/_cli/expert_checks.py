"""`check`'s cases for experts. Every cast is exact, so only sums and their rounding may err."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from transformer_fp8._cli.outcomes import Outcome, relative, worst
from transformer_fp8._core import codec, routing
from transformer_fp8._core.extension import native, ops
from transformer_fp8._core.specs import CastWeight, Operand, Recording
from transformer_fp8.recipe import Float8RowwiseScaling

_EXPERTS, _TOKENS, _CHOICES, _INPUTS, _OUTPUTS = 5, 150, 2, 144, 200
# Room for a grouped product that gives BF16, and for rounding that again after the bias.
_LIMIT = 2.0**-7


def all_checks(device: torch.device) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    if native.grouped_product_works(str(device), _EXPERTS):
        yield "grouped product's first-use probe", partial(_probe, device)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        yield f"combining experts' rows in {str(dtype)[6:]}", partial(_combination, dtype)
    yield "grouped product, [experts, out, in]", partial(_layer, flipped=False)
    yield "grouped product, [experts, in, out]", partial(_layer, flipped=True)
    yield (
        "grouped product, frozen with 128 x 128 scales",
        partial(_layer, flipped=False, tiles=True),
    )


def _probe(device: torch.device) -> Outcome:
    if fault := native.probe_grouped_product(str(device)):
        raise RuntimeError(fault)
    return 0, 0


def _integers(*shape: int) -> Tensor:
    return torch.randint(-3, 4, shape).float()


def _ids() -> Tensor:
    """The second expert gets no token, and the last id is another rank's."""
    return torch.tensor([0, 2, 2, 3, 4, _EXPERTS])[torch.randint(6, (_TOKENS, _CHOICES))]


def _combination(dtype: torch.dtype) -> Outcome:
    count = _TOKENS * _CHOICES
    rows, grad = _integers(count, 530).to(dtype), _integers(_TOKENS, 530).to(dtype)
    positions = (torch.randperm(count) - 9).clamp_min(-1).view(_TOKENS, _CHOICES).int()
    weights = _integers(_TOKENS, _CHOICES)
    chosen = rows.double()[positions] * (positions >= 0)[..., None]
    errors = [
        relative(ops.combine(rows, positions, weights), (chosen * weights[..., None]).sum(1)),
        relative(ops.dot_rows(rows, positions, grad), (chosen * grad[:, None]).sum(2)),
    ]
    return worst(errors), 0


def _layer(flipped: bool, tiles: bool = False) -> Outcome:
    recipe, ids = Float8RowwiseScaling(), _ids()
    exponents = torch.randint(-2, 1, (_EXPERTS, 2, 2))
    each = exponents.exp2()[:, torch.arange(_OUTPUTS) // 128][..., torch.arange(_INPUTS) // 128]
    codes = _integers(_EXPERTS, _OUTPUTS, _INPUTS)
    weight = (codes * each).mT.contiguous().mT if flipped else codes * each
    leaves = [_integers(_TOKENS, _INPUTS), _integers(_EXPERTS, _OUTPUTS)]
    leaves += [torch.randint(-1, 2, ids.shape).exp2(), *([] if tiles else [weight])]
    input, bias, factors, *_ = (leaf.requires_grad_() for leaf in leaves)

    plan, held, cast = recipe._row_experts_plan, weight, None
    if tiles:
        plan, held = recipe._tile_experts_plan, codes.to(torch.float8_e4m3fn).view(torch.int8)
        cast = CastWeight(Operand(held, exponents.exp2(), plan.weight))
    product = codec.product_arguments(
        *(plan, Recording.OFF),
        weights=[held],
        biases=[bias],
        records=[],
        tallies=[],
        cast=cast,
        hint=None,
        main_grad=None,
        overwrite_main_grad=False,
    )
    steps = codec.Steps()
    steps.gather()
    steps.projections([(product, ())])
    steps.combine(factors)
    output = steps.run_experts(input, routing.route(ids, _EXPERTS, may_stay_on_device=not tiles))

    shares = (ids[..., None] == torch.arange(_EXPERTS)) * factors[..., None].double()
    every = torch.einsum("ti,eoi->teo", input.double(), weight.double()) + bias
    expected, grad = torch.einsum("tke,teo->to", shares, every), _integers(_TOKENS, _OUTPUTS)
    ours = [output, *torch.autograd.grad(output, leaves, grad)]
    theirs = [expected, *torch.autograd.grad(expected, leaves, grad.double())]
    return worst(list(map(relative, ours, theirs))), _LIMIT
