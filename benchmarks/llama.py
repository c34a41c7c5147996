"""A Hugging Face Llama's forward and backward pass, converted and not."""

from __future__ import annotations

import argparse
import copy
from functools import partial
from typing import Any

import torch
import transformers
from timing import DEVICE, describe_machine, race

import transformer_fp8 as te
from transformer_fp8.utils import baseline_dtype


def step(model: Any, tokens: torch.Tensor) -> None:
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    model.zero_grad()
    te.update_scales()


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=4096 if on_gpu else 1024)
    parser.add_argument("--tokens", type=int, default=8192 if on_gpu else 512)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    dtype = baseline_dtype(DEVICE)
    describe_machine(dtype)
    # Llama 3's proportions. A small vocabulary keeps the time in the blocks.
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=options.hidden,
        intermediate_size=options.hidden * 7 // 2,
        num_hidden_layers=2,
        num_attention_heads=options.hidden // 128,
        num_key_value_heads=max(1, options.hidden // 512),
    )
    with DEVICE:
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        tokens = torch.randint(1024, (1, options.tokens))
    models = {
        "unconverted": stock,
        "convert(model)": te.convert(copy.deepcopy(stock)),
        "delayed scaling": te.convert(copy.deepcopy(stock), te.DelayedScaling()),
        "fuse=True": te.convert(copy.deepcopy(stock), fuse=True),
        "fuse=True, delayed scaling": te.convert(
            copy.deepcopy(stock), te.DelayedScaling(), fuse=True
        ),
    }
    title = f"two blocks, hidden {options.hidden}, {options.tokens} tokens"
    race(
        title,
        {name: partial(step, model, tokens) for name, model in models.items()},
        options.rounds,
    )


if __name__ == "__main__":
    main()
