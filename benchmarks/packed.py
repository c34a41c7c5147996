"""A BERT-base stack on a batch that is half padding: as it is, and packed."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from timing import DEVICE, describe_machine, race

import transformer_fp8 as te
from transformer_fp8.utils import baseline_dtype


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256 if DEVICE.type == "cuda" else 8)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    dtype = baseline_dtype(DEVICE)
    describe_machine(dtype)
    bert: dict[str, Any] = {
        "self_attn_mask_type": "padding",
        "output_layernorm": True,
        "apply_residual_connection_post_layernorm": True,
        "params_dtype": dtype,
        "device": DEVICE,
        "recipe": te.Float8CurrentScaling(),
    }
    padded, packed = (
        [
            te.TransformerLayer(768, 3072, 12, attn_input_format=format, **bert).eval()
            for _ in range(12)
        ]
        for format in ("bshd", "thd")
    )
    # Evenly spread lengths whose mean is 64, the longest nearly filling the batch.
    lengths = torch.linspace(1, 127, options.batch, device=DEVICE).round()
    mask = torch.arange(128, device=DEVICE) >= lengths[:, None]
    input = torch.randn(options.batch, 128, 768, device=DEVICE, dtype=dtype)

    @torch.no_grad()
    def with_padding() -> None:
        hidden = input
        for layer in padded:
            hidden = layer(hidden, mask[:, None, None])

    @torch.no_grad()
    def without_padding() -> None:
        hidden, packing = te.pack(input, mask)
        for layer in packed:
            hidden = layer(hidden, **packing.kwargs)
        te.unpack(hidden, packing)

    title = (
        f"12 layers forward in FP8, {options.batch} x 128 tokens, {mask.float().mean():.0%} padding"
    )
    race(title, {"padded": with_padding, "packed": without_padding}, options.rounds)


if __name__ == "__main__":
    main()
