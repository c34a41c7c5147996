"""One `TransformerLayer` as a subject, beside the same layer in stock PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import transformer_fp8 as te
from transformer_fp8._attention.packing import cumulative
from transformer_fp8._core.torch_internals import flash_attention
from transformer_fp8._estimate.costs import CannotEstimate
from transformer_fp8._estimate.subjects import Job, Subject, meta_values
from transformer_fp8.recipe import Recipe

# From a query, a key and a value to the mixed values, all as [tokens, batch, heads, width] or, if
# they are packed, without the batch.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    hidden: int
    ffn: int
    heads: int
    # With these it is Llama's block: RMSNorm, SwiGLU, rotary positions and no bias.
    key_heads: int | None = None


NAMED_SHAPES = {"llama-3-8b": Shape(4096, 14336, 32, 8)}


def _full_causal(*operands: Tensor) -> Tensor:
    query, key, value = (operand.permute(1, 2, 0, 3) for operand in operands)
    grouped = key.shape[1] != query.shape[1]
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=grouped)
    return mixed.permute(2, 0, 1, 3)


def _by_flash(job: Job, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Stock PyTorch at its best. Against a square mask, FP8 would get unearned credit."""
    before = job.window - 1 if job.window else -1
    if job.documents:
        return flash_attention(query, key, value, _offsets(job), max(job.documents), before)
    query, key, value = (operand.transpose(0, 1) for operand in (query, key, value))
    return flash_attention(query, key, value, None, query.shape[1], before).transpose(0, 1)


class CausalLayer(nn.Module):
    """`TransformerLayer` in stock PyTorch, whose own has a QKV weight that torchao cannot reach."""

    def __init__(self, hidden: int, ffn: int, heads: int, attend: Attend = _full_causal) -> None:
        super().__init__()
        self.heads, self.attend = heads, attend
        self.qkv = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.proj = nn.Linear(hidden, hidden)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, ffn), nn.GELU("tanh"), nn.Linear(ffn, hidden)
        )

    def forward(self, input: Tensor) -> Any:
        mixed = self.attend(*self.qkv(input).unflatten(-1, (3, self.heads, -1)).unbind(-3))
        hidden = input + self.proj(mixed.flatten(-2))
        return hidden + self.mlp(hidden)


class _LlamaLayer(nn.Module):
    def __init__(self, hidden: int, ffn: int, heads: int, key_heads: int, attend: Attend) -> None:
        super().__init__()
        self.width, self.attend = hidden // heads, attend
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        linear = partial(nn.Linear, bias=False)
        self.query, self.proj = linear(hidden, hidden), linear(hidden, hidden)
        self.key, self.value = (linear(hidden, key_heads * self.width) for _ in range(2))
        self.gate, self.up, self.down = (
            linear(hidden, ffn),
            linear(hidden, ffn),
            linear(ffn, hidden),
        )

    def forward(self, input: Tensor) -> Any:
        normed = self.attention_norm(input)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.width))
            for layer in (self.query, self.key, self.value)
        )
        hidden = input + self.proj(self.attend(_rotated(query), _rotated(key), value).flatten(-2))
        normed = self.mlp_norm(hidden)
        return hidden + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _rotated(heads: Tensor) -> Tensor:
    cos, sin = meta_values(2, len(heads), *[1] * (heads.dim() - 2), heads.shape[-1])
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


def _offsets(job: Job) -> Tensor:
    """Made inside a step, where the trace can follow their values."""
    on_host = cumulative(list(job.documents), torch.device("cpu"))
    offsets = on_host.to("meta")
    if job.pack:
        vars(offsets).update(vars(on_host))  # the lengths that `pack` notes on them
    return offsets


def _check(shape: Shape, job: Job) -> None:
    given = {
        "--lora": job.lora_rank,
        "--ranks": job.ranks > 1,
        "--no-fuse": not job.fuse,
        "--optimizer": job.optimizer,
        "--fused-loss": job.fused_loss,
    }
    for option, value in given.items():
        if value:
            raise CannotEstimate(f"{option} needs a whole model, not a lone layer")
    if job.documents and (job.tokens or job.batch):
        raise CannotEstimate(
            f"--documents leaves no room for --{'tokens' if job.tokens else 'batch'}"
        )
    if shape.hidden % shape.heads:
        raise CannotEstimate(
            f"the hidden size ({shape.hidden}) is not a multiple of the heads ({shape.heads})"
        )


def _our_layer(shape: Shape, job: Job, recipe: Recipe) -> nn.Module:
    options: dict[str, Any] = {"hidden_dropout": 0, "attention_dropout": 0, "recipe": recipe}
    if shape.key_heads:
        options |= {"num_gqa_groups": shape.key_heads, "bias": False}
        options |= {"normalization": "RMSNorm", "activation": "swiglu"}
    if job.window:
        options["window_size"] = (job.window - 1, 0)
    if job.documents:
        options |= {"attn_input_format": "thd", "self_attn_mask_type": "padding_causal"}
    with torch.device("meta"):
        return te.TransformerLayer(
            shape.hidden, shape.ffn, shape.heads, params_dtype=torch.bfloat16, **options
        )


def transformer_layer(shape: Shape, job: Job) -> Subject:
    """Forward and backward with no dropout and no optimizer, as `bench layer` times it."""
    _check(shape, job)
    hidden, ffn, heads, key_heads = shape
    if job.documents:
        tokens, batch, longest = sum(job.documents), 1, max(job.documents)
    else:
        tokens = longest = job.tokens or 2048
        batch = job.batch or 8
    axes = (tokens,) if job.documents else (tokens, batch)

    def our_arguments() -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if key_heads:
            arguments["rotary_pos_emb"] = torch.empty(longest, 1, 1, hidden // heads, device="meta")
        if job.documents:
            arguments |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), _offsets(job))
            arguments |= dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), longest)
        return arguments

    def step(layer: nn.Module) -> None:
        input = meta_values(*axes, hidden).requires_grad_()
        call = (
            partial(layer, **our_arguments()) if isinstance(layer, te.TransformerLayer) else layer
        )
        output = checkpoint(call, input, use_reentrant=False) if job.checkpointing else call(input)
        output.backward(meta_values(*axes, hidden))

    attend = partial(_by_flash, job) if job.window or job.documents else _full_causal
    with torch.device("meta"):
        stock = (
            _LlamaLayer(hidden, ffn, heads, key_heads, attend)
            if key_heads
            else CausalLayer(hidden, ffn, heads, attend)
        )
    name = f"TransformerLayer({hidden}, {ffn}, {heads}){' as in Llama' if key_heads else ''}"
    return Subject(
        name,
        stock.bfloat16(),
        tokens,
        batch,
        lambda _, recipe: _our_layer(shape, job, recipe),
        step,
        has_optimizer=False,
    )
