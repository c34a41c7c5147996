"""The one place that chooses an attention kernel. docs/attention.md has the same as a table."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from transformer_fp8._attention.operands import Operands
from transformer_fp8._attention.scores import Scores
from transformer_fp8._attention.tokens import Pairing
from transformer_fp8._core.extension import native
from transformer_fp8._core.specs import Engine
from transformer_fp8._core.torch_internals import in_func_transform
from transformer_fp8._core.warnings import warn_once

SDPA, FLASH, BLOCKS = "sdpa", "flash", "blocks"
_MOST_SEQUENCES = 65535  # each is a row of flash's launch grid


class AttentionKernel(NamedTuple):
    """What computed an attention call and why, as `DotProductAttention.last_kernel` gives it.

    Attributes:
        name: `"sdpa"` for one call of `scaled_dot_product_attention`, `"flash"` for PyTorch's
            variable-length flash attention, or `"blocks"` for a loop over sequences or blocks of
            queries.
        reason: Why it was chosen. This is for people to read, and its wording may change.
    """

    name: str
    reason: str


@torch.compiler.assume_constant_result
def trusts_flash(device: str) -> bool:
    """False off CUDA, and where the probe found a fault. Meta tensors stand for a sound card."""
    if device.startswith("cuda") and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return device == "meta" or bool(native.flash_attention_works(device))


@torch.compiler.assume_constant_result
def _trusts_efficient(device: str) -> bool:
    return bool(native.efficient_attention_works(device))


@torch.compiler.assume_constant_result
def _only_math_is_allowed() -> bool:
    """As inside `sdpa_kernel(SDPBackend.MATH)`, which is how one asks for a second derivative."""
    flags = torch.backends.cuda
    fused = flags.flash_sdp_enabled, flags.mem_efficient_sdp_enabled, flags.cudnn_sdp_enabled
    return not any(enabled() for enabled in fused)


def is_dense(operands: Operands, scores: Scores) -> bool:
    return _beyond_dense(operands, scores) is None


def choose(operands: Operands, scores: Scores) -> AttentionKernel:
    need = _beyond_dense(operands, scores)
    if need is None:
        return AttentionKernel(SDPA, "the attention is dense")
    if in_func_transform() and _sdpa_can(operands, scores):
        _warn_of_squares()
        return AttentionKernel(SDPA, f"{need}, but torch.func passes through no other kernel")
    if _only_math_is_allowed() and _sdpa_can(operands, scores):
        return AttentionKernel(SDPA, f"{need}, but sdpa_kernel allows no fused kernel")
    objection = _against_flash(operands, scores)
    if objection is None:
        return AttentionKernel(FLASH, need)
    name = SDPA if _suits_sdpa(operands, scores) else BLOCKS
    if name == BLOCKS and scores.dropout and operands.query.is_cuda:
        _warn_of_products(objection)
    return AttentionKernel(name, f"{need}, and flash attention {objection}")


@torch.compiler.assume_constant_result
def _warn_of_squares() -> bool:
    warn_once("under torch.func, attention's memory may grow with the square of the tokens.")
    return True


@torch.compiler.assume_constant_result
def _warn_of_products(objection: str) -> bool:
    warn_once(
        f"flash attention {objection}, so attention with dropout runs as FP32 matrix products, "
        "which is several times slower. Set attention_dropout=0 to get a fused kernel."
    )
    return True


def engine_for(query: Tensor, dropout: float) -> Engine:
    """What computes each block. Backward could not repeat a fused kernel's dropout by blocks."""
    if dropout:
        return Engine.PRODUCTS
    if _is_card(query):
        fused = query.dtype != torch.float64 and _trusts_efficient(str(query.device))
        return Engine.EFFICIENT if fused else Engine.PRODUCTS
    return Engine.CPU_FLASH if query.is_cpu else Engine.PRODUCTS


def goes_by_sequence(operands: Operands) -> bool:
    """Whether the host reads the lengths. Otherwise each block takes every row, under a mask."""
    return operands.packed or not _is_card(operands.query)


def _is_card(tensor: Tensor) -> bool:
    return tensor.is_cuda or tensor.is_meta


def _beyond_dense(operands: Operands, scores: Scores) -> str | None:
    needs = {
        "there is an arbitrary mask": scores.mask is not None,
        "there is a bias": scores.bias is not None,
        "there is ALiBi": scores.slopes is not None,
        # Its length changes at each step, and cuDNN would make a plan for each.
        "there is a cache": operands.cached,
        "the input is packed": operands.packed,
        "there is padding": operands.padded,
        "there is a window": scores.reach.windowed,
        "there are sinks": scores.sinks is not None,
    }
    for need, present in needs.items():
        if present:
            return need
    if not _needs_no_square(operands, scores):
        return "the causal mask starts from the bottom right"
    return _against_fused_sdpa(operands, scores)


def _needs_no_square(operands: Operands, scores: Scores) -> bool:
    """Whether SDPA's causal flag, or a mask of the keys alone, can say what each query sees."""
    if not scores.reach.limited:
        return True
    if scores.reach.windowed:
        return False
    if operands.padded:
        return operands.pairing is Pairing.SAME_TAIL
    return operands.matched or not scores.reach.bottom_right


def _against_fused_sdpa(operands: Operands, scores: Scores) -> str | None:
    """Where it has no fused kernel, SDPA writes out all the scores."""
    query = operands.query
    key_width, value_width = query.shape[3], operands.value.shape[3]
    if not _is_card(query):
        if scores.dropout:
            return "there is dropout"
        return None if key_width == value_width else "keys and values differ in width"
    if query.dtype == torch.float64:
        return "the input is float64"
    return "a width is no multiple of 8" if key_width % 8 or value_width % 8 else None


def _is_square(term: Tensor | None) -> bool:
    return term is not None and term.dim() >= 2 and term.shape[-1] > 1 and term.shape[-2] > 1


def _sdpa_can(operands: Operands, scores: Scores) -> bool:
    return not operands.packed and scores.slopes is None and scores.sinks is None


def _suits_sdpa(operands: Operands, scores: Scores) -> bool:
    if not _sdpa_can(operands, scores):
        return False
    if scores.reach.windowed or _against_fused_sdpa(operands, scores):
        return False
    if scores.mask is not None or scores.bias is not None:
        if _is_square(scores.mask) or _is_square(scores.bias):
            return True
        # Terms of the keys alone join into one such mask, but the causal flag takes no mask.
        terms = (term for term in (scores.mask, scores.bias) if term is not None)
        of_keys = all(t.dim() < 2 or t.shape[-2] == 1 for t in terms)
        if scores.bias is not None and (scores.bias.requires_grad or operands.padded):
            return False  # SDPA would make it square
        return of_keys and not scores.reach.limited
    # A CPU gains by skipping the padding, and a card by making one call.
    return _needs_no_square(operands, scores) and not (
        operands.padded and goes_by_sequence(operands)
    )


def _against_flash(operands: Operands, scores: Scores) -> str | None:
    query, segments = operands.query, operands.queries.segments
    if scores.mask is not None or scores.bias is not None:
        return "takes no mask or bias"
    if scores.slopes is not None:
        return "drops ALiBi's slopes in backward"
    if query.dtype not in (torch.float16, torch.bfloat16):
        return "takes only 16-bit input"
    if not trusts_flash(str(query.device)):
        return "is not available on this card" if query.is_cuda else "needs CUDA"

    width = max(query.shape[3], operands.value.shape[3])
    if width > 256:
        return "takes widths up to 256"
    if width > 192 and (width <= 224 or scores.dropout) and operands.trains(scores.sinks):
        return "cannot train this width on every card"
    if scores.dropout == 1:
        return "takes no dropout of 1"
    if query.numel() == 0 or operands.key.numel() == 0:
        return "takes no empty input"
    if (len(query) if segments is None else segments.count) > _MOST_SEQUENCES:
        return f"takes at most {_MOST_SEQUENCES} sequences"
    top_left = scores.reach.limited and not scores.reach.bottom_right
    if top_left and not operands.matched and operands.pairing is not Pairing.PRESUMED:
        return "aligns sequences of unequal length to the bottom right"
    return None
