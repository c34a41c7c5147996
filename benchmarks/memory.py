"""Bytes that one Llama layer in BF16 saves for backward: distinct storages, parameters aside."""

from __future__ import annotations

from typing import Any

import torch
import transformers

import transformer_fp8 as te

TOKENS, HIDDEN = 256, 1024


def saved_bytes(layer: Any, *args: Any, **kwargs: Any) -> int:
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(*args, **kwargs)
    for parameter in layer.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def main() -> None:
    for name, ffn, groups in (("Llama 2", 2752, 8), ("Llama 3", 3584, 2)):
        config = transformers.LlamaConfig(
            vocab_size=8,
            hidden_size=HIDDEN,
            intermediate_size=ffn,
            num_hidden_layers=1,
            num_attention_heads=8,
            num_key_value_heads=groups,
        )
        model = transformers.LlamaModel(config).bfloat16()
        input = torch.randn(1, TOKENS, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
        tables = {"position_embeddings": model.rotary_emb(input, torch.arange(TOKENS)[None])}
        ours = te.TransformerLayer(
            HIDDEN,
            ffn,
            8,
            groups,
            hidden_dropout=0,
            attention_dropout=0,
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            attn_input_format="bshd",
            params_dtype=torch.bfloat16,
            recipe=te.DelayedScaling(),
        )
        sizes = {
            "Hugging Face": saved_bytes(model.layers[0], input, **tables),
            "convert(model)": saved_bytes(te.convert(model).layers[0], input, **tables),
            "fuse=True": saved_bytes(te.convert(model, fuse=True).layers[0], input, **tables),
            "TransformerLayer": saved_bytes(
                ours, input, rotary_pos_emb=te.RotaryPositionEmbedding(128)(TOKENS)
            ),
        }
        print(f"\n{name}'s proportions at hidden {HIDDEN}")
        for label, size in sizes.items():
            print(
                f"  {label:<18}{size // TOKENS:>8,} bytes a token  "
                f"{size / sizes['Hugging Face']:.2f}x"
            )


if __name__ == "__main__":
    main()
