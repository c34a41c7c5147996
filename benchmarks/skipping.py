"""How much of FP8's divergence from the stock model each choice of skipped layers removes.

    python benchmarks/skipping.py HuggingFaceTB/SmolLM2-135M openai-community/gpt2

Layers are chosen on the start of Python's help topics. They are judged on the end of that text, and
on the Apache licence. See docs/accuracy.md.
"""

from __future__ import annotations

import argparse
import random
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import transformer_fp8 as te
from transformer_fp8.utils import baseline_dtype, read_text

LICENCE = Path(__file__).parent.parent / "LICENSE"
LENGTH = 128  # of a row
CHOOSING_ROWS = 4


def rows_of(tokens: list[int], count: int) -> Tensor:
    return torch.tensor(tokens[: count * LENGTH]).view(count, LENGTH)


@torch.no_grad()
def log_probabilities(model: Any, batch: Tensor) -> Tensor:
    logits: Tensor = model(batch.to(model.device), use_cache=False).logits
    return logits.float().log_softmax(-1)


def divergence(model: Any, batch: Tensor, stock: Tensor) -> float:
    """The KL divergence from the stock model, in nats for each token."""
    return float((stock - log_probabilities(model, batch)).mul_(stock.exp()).sum(-1).mean())


def at_random(ranking: te.Sensitivity, share: float, seed: int) -> list[str]:
    """Whole groups again, for as long as any fits."""
    groups, names = sorted(ranking.groups), list[str]()
    random.Random(seed).shuffle(groups)
    for group in groups:
        if group.work <= share:
            share -= group.work
            names += group.names
    return names


def first_and_last_blocks(model: Any) -> list[str]:
    lists = (n for n, module in model.named_modules() if isinstance(module, torch.nn.ModuleList))
    blocks = next(lists)
    return [f".{blocks}.{index}" for index in (0, len(model.get_submodule(blocks)) - 1)]


def study(name: str, options: argparse.Namespace) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=baseline_dtype(device))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    topics, licence = (tokenizer(read_text(p), verbose=False).input_ids for p in (None, LICENCE))
    choosing = rows_of(topics, CHOOSING_ROWS)
    judging = [rows_of(text, options.rows) for text in (topics[-options.rows * LENGTH :], licence)]
    ranking = te.sensitivity(model.to(device), choosing, labels=choosing, use_cache=False)
    stock = [log_probabilities(model, batch) for batch in judging]

    def measure(skip: list[str]) -> list[float]:
        te.convert(model, skip=skip)
        found = [divergence(model, *pair) for pair in zip(judging, stock, strict=True)]
        return [1 - te.summary(model).fp8_share, *found]

    choices: dict[str, list[list[str]]] = {
        "Nothing": [[]],
        "`sensitivity`, 3%": [ranking.skip(0.03)],
        "`sensitivity`, 10%": [ranking.skip(0.1)],
        "First and last blocks": [first_and_last_blocks(model)],
        f"At random, mean of {options.draws}": [
            at_random(ranking, 0.1, seed) for seed in range(options.draws)
        ],
    }
    print(f"\n{name}, against {model.dtype}\n")
    print("| Skipped | Work skipped | KL, help topics | KL, licence |\n|---|---|---|---|")
    whole = None
    for label, draws in choices.items():
        share, *found = map(statistics.mean, zip(*map(measure, draws), strict=True))
        cells = [f"{value:.4f}" for value in found]
        if whole is None:
            whole = found
        else:
            cells = [f"{a:.4f} ({a / b - 1:+.0%})" for a, b in zip(found, whole, strict=True)]
        print(f"| {label} | {share:.1%} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", help="hub names or folders of causal language models")
    parser.add_argument("--rows", type=int, choices=range(1, 13), default=8, help="of 128 tokens")
    parser.add_argument("--draws", type=int, choices=range(1, 21), default=3, help="at random")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name in options.models:
        study(name, options)


if __name__ == "__main__":
    main()
