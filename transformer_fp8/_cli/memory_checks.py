"""`check`'s cases for the optimizer and the fused loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer_fp8._cli.outcomes import Outcome, differences, relative, worst
from transformer_fp8._modules.loss import linear_cross_entropy
from transformer_fp8._optim.adamw import AdamW
from transformer_fp8._optim.state import MOMENT_DTYPES

# Whole and aligned blocks, ragged rows, and a vector.
_SHAPES = ((40, 256), (9, 77), (33,))
_WEIGHTS = (
    (torch.float32, False),
    (torch.bfloat16, False),
    (torch.bfloat16, True),
    (torch.float16, False),
)
_TOKENS, _WIDTH, _WORDS = 40, 48, 4200


def all_checks() -> Iterator[tuple[str, Callable[[], Outcome]]]:
    for state in MOMENT_DTYPES:
        yield f"AdamW with {state} state", partial(_adamw, state)
    for name, dtype in (("FP32", torch.float32), ("BF16", torch.bfloat16), ("FP16", torch.float16)):
        yield f"linear_cross_entropy in {name} against float64", partial(_loss, dtype)


def _adamw(state: str) -> Outcome:
    drawn = [
        (torch.randn(shape), torch.randn(2, *shape) * torch.randn(shape).exp()) for shape in _SHAPES
    ]

    def results() -> tuple[Tensor, ...]:
        found = []
        for dtype, remainders in _WEIGHTS:
            weights = [nn.Parameter(start.to(dtype, copy=True)) for start, _ in drawn]
            optimizer = AdamW(weights, state=state, remainders=remainders)
            for step in range(2):
                for weight, (_, gradients) in zip(weights, drawn, strict=True):
                    weight.grad = gradients[step].to(dtype)
                optimizer.step()
            for weight in weights:
                found += [
                    weight.detach(),
                    *(t for t in optimizer.state[weight].values() if t.dim()),
                ]
        return tuple(found)

    return differences(results), 0


def _loss(dtype: torch.dtype) -> Outcome:
    """In two chunks, the second of which adds to the weight's gradient."""
    input, weight = (
        torch.randn(_TOKENS, _WIDTH).to(dtype),
        torch.randn(_WORDS, _WIDTH).div(8).to(dtype),
    )
    target = torch.randint(_WORDS, (_TOKENS,))
    target[3] = -100
    ours = [input.requires_grad_(), weight.requires_grad_()]
    exact = [leaf.detach().double().requires_grad_() for leaf in ours]
    loss = linear_cross_entropy(
        input, weight, target, reduction="sum", label_smoothing=0.1, softcap=5, chunk_size=24
    )
    logits = 5 * (exact[0] @ exact[1].t() / 5).tanh()
    expected = F.cross_entropy(logits, target, reduction="sum", label_smoothing=0.1)
    pairs = zip(
        (loss, *torch.autograd.grad(loss, ours)),
        (expected, *torch.autograd.grad(expected, exact)),
        strict=True,
    )
    # The logits, their gradient and the result are each rounded. FP32 sums run over all words.
    limit = 3 * torch.finfo(dtype).eps + _WORDS**0.5 * torch.finfo(torch.float32).eps
    return worst([relative(*pair) for pair in pairs]), limit
