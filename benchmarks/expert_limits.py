"""Where FP8 experts stop paying, and where their shared scales stop serving. See docs/experts.md.

python benchmarks/expert_limits.py
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

import transformer_fp8 as te
from transformer_fp8._estimate.cards import CARDS
from transformer_fp8._estimate.costs import total
from transformer_fp8._estimate.step import Estimator
from transformer_fp8._estimate.subjects import Subject, meta_values

# The experts, a token's choices among them, the hidden size and an expert's width.
MODELS = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral 8x7B": (8, 2, 4096, 14336)}
ROWS = (128, 512, 800, 1600, 6400)


def stock_experts(experts: int, hidden: int, width: int) -> Any:
    config = qwen.Qwen3MoeConfig(
        num_experts=experts, hidden_size=hidden, moe_intermediate_size=width
    )
    config._experts_implementation = "grouped_mm"
    return qwen.Qwen3MoeExperts(config)


def estimated_speed(rows: int, experts: int, choices: int, hidden: int, width: int) -> float:
    tokens = rows * experts // choices
    ids = torch.empty(tokens, choices, dtype=torch.long, device="meta")

    def step(layer: Any) -> None:
        input, weights = (meta_values(tokens, size).requires_grad_() for size in (hidden, choices))
        layer(input, ids, weights).backward(meta_values(tokens, hidden))

    with torch.device("meta"):
        stock = stock_experts(experts, hidden, width).bfloat16()
    subject = Subject("experts", stock, tokens, 1, te.convert, step, has_optimizer=False)
    steps = map(Estimator(subject, CARDS["H100"]).step, (None, te.Float8CurrentScaling()))
    bf16, fp8 = (total(each.costs.values()).seconds for each in steps)
    return bf16 / fp8


def gradient_error(ratio: float) -> float:
    """Of the weight gradient of an expert whose output's gradients are `ratio` times smaller."""
    torch.manual_seed(0)
    stock, tokens = stock_experts(2, 256, 256), 512
    for weight in stock.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    layers = stock, te.convert(copy.deepcopy(stock))
    input, ids = torch.randn(tokens, 256), torch.arange(tokens)[:, None] % 2
    grad = torch.randn(tokens, 256) / ratio**ids
    for layer in layers:
        layer(input, ids, torch.ones(tokens, 1)).backward(grad)
    exact, ours = (layer.down_proj.grad[1] for layer in layers)
    return float((ours - exact).norm() / exact.norm())


def main() -> None:
    print(f"| Rows an expert | {' | '.join(f'{rows:,}' for rows in ROWS)} |")
    for name, sizes in MODELS.items():
        print(f"| {name} | {' | '.join(f'{estimated_speed(n, *sizes):.2f}x' for n in ROWS)} |")
    for ratio in (1, 1e2, 1e4, 1e5, 1e6):
        print(f"Gradients {ratio:g} times smaller: an error of {gradient_error(ratio):.1%}")


if __name__ == "__main__":
    main()
