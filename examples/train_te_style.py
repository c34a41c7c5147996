"""A Transformer Engine training script with its imports changed: a small GPT learns English."""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn

import transformer_fp8.pytorch as te
from transformer_fp8.common.recipe import DelayedScaling, Format
from transformer_fp8.utils import baseline_dtype, read_text

WIDTH, HEADS, LENGTH, BATCH = 128, 4, 64, 16


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.rotary = te.RotaryPositionEmbedding(WIDTH // HEADS)
        self.layers = nn.ModuleList(
            te.TransformerLayer(WIDTH, 4 * WIDTH, HEADS, attention_dropout=0, layer_number=number)
            for number in (1, 2)
        )
        self.norm = te.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        """`tokens` is [sequence, batch]."""
        hidden, angles = self.embedding(tokens), self.rotary(len(tokens))
        for layer in self.layers:
            hidden = layer(hidden, rotary_pos_emb=angles)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = baseline_dtype(device)
    print(f"FP8 products and {dtype} elsewhere, on {device}")

    torch.manual_seed(0)
    text = torch.tensor(list(read_text().encode()))
    model = Gpt().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    recipe = DelayedScaling(fp8_format=Format.HYBRID, amax_history_len=32, amax_compute_algo="max")
    for step in range(1, steps + 1):
        starts = torch.randint(len(text) - LENGTH, (BATCH,))
        tokens = text[starts + torch.arange(LENGTH + 1)[:, None]].to(device)
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16),
            te.fp8_autocast(fp8_recipe=recipe),
        ):
            logits = model(tokens[:-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, steps) or step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
