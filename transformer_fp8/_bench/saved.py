"""The bytes for each token that a BF16 block keeps for backward."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

import transformer_fp8 as te
from transformer_fp8._bench import rivals
from transformer_fp8._bench.harness import Machine
from transformer_fp8._bench.layers import shapes, transformer_layer_of
from transformer_fp8._bench.models import llama, lora
from transformer_fp8._bench.recipes import RECIPES
from transformer_fp8._estimate.depth import stack_of


def saved_bytes(forward: Callable[[], object], aside: Iterable[torch.Tensor] = ()) -> int:
    """Of the distinct storages that `forward` keeps for backward."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for tensor in aside:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def _bytes_a_token(layer: Any, input: torch.Tensor, **options: Any) -> int:
    return saved_bytes(lambda: layer(input, **options), layer.parameters()) // input.shape[1]


def _compared(name: str, model: Any, input: torch.Tensor) -> dict[str, int]:
    tables = model.rotary_emb(input, torch.arange(input.shape[1])[None])
    ways = {
        name: model,
        "convert(model)": te.convert(copy.deepcopy(model)),
        "fuse=False": te.convert(copy.deepcopy(model), fuse=False),
    }
    return {
        way: _bytes_a_token(stack_of(module)[0], input, position_embeddings=tables)
        for way, module in ways.items()
    }


def saved(machine: Machine) -> Iterator[tuple[str, dict[str, int]]]:
    ((tokens, hidden),) = shapes(machine, [(256, 1024)], [(256, 1024)])
    input = torch.randn(1, tokens, hidden, dtype=torch.bfloat16, requires_grad=True)
    for name, ffn, groups in (("Llama 2", hidden * 43 // 16, 1), ("Llama 3", hidden * 7 // 2, 4)):
        model = llama(hidden, ffn, groups, 1, 8, torch.bfloat16).model
        heads = model.config.num_attention_heads
        ours = transformer_layer_of(
            *(hidden, ffn, heads, te),
            num_gqa_groups=heads // groups,
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            attn_input_format="bshd",
            params_dtype=torch.bfloat16,
            recipe=RECIPES["delayed"],
        )
        angles = te.RotaryPositionEmbedding(hidden // heads)(tokens)
        sizes = _compared("Hugging Face", model, input)
        sizes["TransformerLayer"] = _bytes_a_token(ours, input, rotary_pos_emb=angles)
        title = f"{name}'s proportions at hidden {hidden}"
        yield title, sizes
        if rivals.installed("peft"):
            yield f"LoRA on {title}", _compared("PEFT", lora(model), input)
