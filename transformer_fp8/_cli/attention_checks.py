"""What `check` runs of attention, on the default device. The kernels are PyTorch's, so this tests
what we assume of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._cli.outcomes import Outcome, relative, worst
from transformer_fp8._core import torch_internals
from transformer_fp8._core.extension import native
from transformer_fp8._modules.attention import DotProductAttention

_HEADS, _KEY_HEADS, _WIDTH = 4, 2, 32
# One sequence is longer than a tile, and one is empty.
_LENGTHS, _ROW = (140, 0, 1, 37), 144
_WINDOW = 20


class _Case(NamedTuple):
    padding: str | None  # "left", "right", or "packed" for none between the sequences
    dtype: torch.dtype = torch.bfloat16
    window: int = -1
    alibi: bool = False
    sinks: bool = False


_CASES = {
    "a window": _Case(None, window=_WINDOW),
    "right padding in FP16": _Case("right", torch.float16),
    "left padding and a window": _Case("left", window=_WINDOW),
    "packed input": _Case("packed"),
    "packed input and sinks": _Case("packed", torch.float16, sinks=True),
    "ALiBi and left padding": _Case("left", alibi=True),
    "a window in FP32": _Case(None, torch.float32, _WINDOW),
}


def all_checks(device: torch.device) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    """Call it in the native mode, where a failed probe does not turn flash attention off."""
    has_flash = native.flash_attention_works(str(device))
    if has_flash:
        yield (
            "flash attention's first-use probe",
            partial(_probe, native.probe_flash_attention, device),
        )
    if device.type == "cuda":
        probe = partial(_probe, native.probe_efficient_attention, device)
        yield "memory-efficient attention's first-use probe", probe
    for name, case in _CASES.items():
        by_flash = has_flash and case.dtype.itemsize == 2 and not case.alibi
        yield f"attention with {name}", partial(_on_route, by_flash, partial(_training, case))
    yield "attention with a cache", partial(_on_route, has_flash, _decoding)


def _probe(probe: Callable[[str], str], device: torch.device) -> Outcome:
    if fault := probe(str(device)):
        raise RuntimeError(fault)
    return 0, 0


def _on_route(by_flash: bool, check: Callable[[], Outcome]) -> Outcome:
    """The slower route gives right numbers too, so it would hide a card that lost the fast one."""
    called = set()

    def note(operator: Any, args: Any, kwargs: Any) -> Any:
        called.add(operator.name())
        return operator(*args, **kwargs)

    with torch_internals.intercepting(note):
        outcome = check()
    if by_flash and "aten::_flash_attention_forward" not in called:
        raise RuntimeError("it did not take flash attention, which this card should have")
    return outcome


def _operands(dtype: torch.dtype, *axes: int) -> list[Tensor]:
    counts = (_HEADS, _KEY_HEADS, _KEY_HEADS)
    return [torch.randn(*axes, heads, _WIDTH).to(dtype) for heads in counts]


def _limit(dtype: torch.dtype) -> float:
    """Four roundings, and room for sums in FP32."""
    return 2 * torch.finfo(dtype).eps + 1e-5


def _by_definition(
    operands: list[Tensor],
    window: int = -1,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention over one sequence of [tokens, heads, width], in float64."""
    query, key, value = (
        each.double().repeat_interleave(_HEADS // each.shape[1], 1).transpose(0, 1)
        for each in operands
    )
    places = torch.arange(query.shape[1])
    behind = places[:, None] - places
    scores = query @ key.mT / math.sqrt(_WIDTH)
    if slopes is not None:
        scores = scores - slopes[:, None, None] * behind
    hidden = (behind < 0) | (behind > window) if window >= 0 else behind < 0
    scores = scores.masked_fill(hidden, -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.double()[:, None, None])
    return ((scores - total).exp() @ value).transpose(0, 1).flatten(1)


def _layout(padding: str | None) -> tuple[tuple[int, ...], list[slice], dict[str, Any]]:
    """The token axes, where each sequence is once they are flattened, and how to say so."""
    if padding is None:
        return (2, _ROW), [slice(0, _ROW), slice(_ROW, 2 * _ROW)], {"qkv_format": "bshd"}
    options: dict[str, Any] = {"attn_mask_type": "padding_causal"}
    if padding == "packed":
        edges = [0, *itertools.accumulate(_LENGTHS)]
        offsets = torch.tensor(edges, dtype=torch.int32)
        options |= {"qkv_format": "thd", "cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
        options |= {"max_seqlen_q": _ROW, "max_seqlen_kv": _ROW}
        # The last tokens belong to no sequence, and flash attention leaves them unwritten.
        return (edges[-1] + 3,), [slice(*pair) for pair in itertools.pairwise(edges)], options
    mask, spans = torch.ones(len(_LENGTHS) * _ROW, dtype=torch.bool), []
    for row, length in enumerate(_LENGTHS):
        start = row * _ROW + (_ROW - length if padding == "left" else 0)
        spans.append(slice(start, start + length))
        mask[spans[-1]] = False
    options |= {"qkv_format": "bshd", "attention_mask": mask.view(-1, 1, 1, _ROW)}
    return (len(_LENGTHS), _ROW), spans, options


def _training(case: _Case) -> Outcome:
    axes, spans, options = _layout(case.padding)
    softmax = "learnable" if case.sinks else "vanilla"
    module = DotProductAttention(_HEADS, _WIDTH, _KEY_HEADS, softmax_type=softmax)
    if (sinks := module.softmax_offset) is not None:
        torch.nn.init.normal_(sinks)
    slopes = 2.0 ** -torch.arange(2, 2 + _HEADS) if case.alibi else None
    if case.alibi:
        options |= {"core_attention_bias_type": "alibi", "alibi_slopes": slopes}
    operands = [each.requires_grad_() for each in _operands(case.dtype, *axes)]
    output = module(*operands, window_size=(case.window, 0), **options).flatten(0, -2)

    wide = [each.detach().double().requires_grad_() for each in operands]
    expected = torch.zeros(output.shape, dtype=torch.float64)
    for span in spans:
        sequence = [each.flatten(0, -3)[span] for each in wide]
        expected[span] = _by_definition(sequence, case.window, slopes, sinks)
    grad = torch.randn_like(output)
    ours = output, *torch.autograd.grad(output, operands, grad)
    exact = expected, *torch.autograd.grad(expected, wide, grad.double())
    return worst(list(map(relative, ours, exact))), _limit(case.dtype)


@torch.no_grad()
def _decoding() -> Outcome:
    """Prompts of unequal lengths, and then one more token for each."""
    prompts, dtype = (9, 2, 5), torch.bfloat16
    module = DotProductAttention(
        _HEADS, _WIDTH, _KEY_HEADS, qkv_format="bshd", attn_mask_type="padding_causal"
    )
    cache = InferenceParams(len(prompts), 16)
    first, then = (_operands(dtype, len(prompts), tokens) for tokens in (max(prompts), 1))
    cache.pre_step(dict(enumerate(prompts)))
    started = module(*first, inference_params=cache)
    cache.pre_step(dict.fromkeys(range(len(prompts)), 1))
    continued = module(*then, inference_params=cache)

    errors = []
    for row, length in enumerate(prompts):
        whole = [torch.cat([a[row, :length], b[row]]) for a, b in zip(first, then, strict=True)]
        ours = torch.cat([started[row, :length], continued[row]])
        errors.append(relative(ours, _by_definition(whole)))
    return worst(errors), _limit(dtype)
