"""Opens an FP8 checkpoint, fine-tunes it with LoRA, exports it in FP8 and generates.

It needs peft and accelerate, and downloads HuggingFaceTB/SmolLM2-135M unless given --model. From a
plain model such as that one, it first makes an FP8 checkpoint.
"""

from __future__ import annotations

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from tqdm import tqdm

import transformer_fp8 as te
from transformer_fp8.utils import baseline_dtype, read_text

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FORMAT = "compressed-tensors"  # servers read it at any width, unlike "fp8"
LENGTH = 128
PIECE = 2**20  # characters


def tokenize(tokenizer: Any, text: str) -> Tensor:
    """In pieces, since a tokenizer needs many times the memory of its text."""
    pieces = (text[start : start + PIECE] for start in range(0, len(text), PIECE))
    return torch.cat([torch.tensor(tokenizer(piece, verbose=False).input_ids) for piece in pieces])


def parse_arguments() -> tuple[argparse.Namespace, Any, Tensor]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="hub name or folder")
    parser.add_argument("--text", type=Path, help="up to 256 MiB (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--prompt", default='The "with" statement is used to')
    parser.add_argument("--output", type=Path, default=Path("runs/lora-fp8"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    if options.output.exists():
        parser.error(f"{str(options.output)!r} exists: remove it, or pass another --output")
    try:
        text = read_text(options.text)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        tokens = tokenize(tokenizer, text)
    except (OSError, ValueError) as error:
        parser.error(str(error).partition("\n")[0])
    if len(tokens) < 10 * LENGTH:
        parser.error(f"the text is too short: {len(tokens)} tokens, and {10 * LENGTH} are needed")
    return options, tokenizer, tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH).to(DEVICE)


def load(name: str | Path, recipe: te.Recipe | None = None) -> Any:
    return te.from_pretrained(name, recipe=recipe, dtype=baseline_dtype(DEVICE), device_map=DEVICE)


def in_fp8(name: str, folder: Path) -> str | Path:
    """The checkpoint itself, or for a plain one an export of it."""
    if hasattr(transformers.AutoConfig.from_pretrained(name), "quantization_config"):
        return name
    te.export(load(name, te.Float8RowwiseScaling()), folder, format=FORMAT)
    return folder


@torch.no_grad()
def evaluate(model: Any, rows: Tensor) -> float:
    model.eval()
    total = sum(model(part, labels=part).loss.item() * len(part) for part in rows.split(4))
    return total / len(rows)


def train(model: Any, rows: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    model.train()
    for _ in tqdm(range(steps), "training"):
        batch = rows[torch.randint(len(rows), (2,))]
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def main() -> None:
    options, tokenizer, rows = parse_arguments()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    held_out = len(rows) // 10
    training, validation = rows[:-held_out], rows[-held_out:][:: math.ceil(held_out / 32)]

    with tempfile.TemporaryDirectory() as folder:
        # Only the adapters train, and the base's linear weights take a byte each.
        base = load(in_fp8(options.model, Path(folder, "fp8")))
        before = evaluate(base, validation)
        tuned = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
        train(tuned, training, options.steps)
        after = evaluate(tuned, validation)
        print(te.export(tuned, options.output, format=FORMAT, tokenizer=tokenizer))
        del tuned, base

    served = load(options.output)
    final = evaluate(served, validation)
    print(f"validation loss: {before:.4f} before, {after:.4f} tuned, {final:.4f} exported")
    print(f"the export keeps {(before - final) / (before - after):.0%} of the gain")
    prompt = tokenizer(options.prompt, return_tensors="pt").to(DEVICE)
    print(tokenizer.decode(served.generate(**prompt, max_new_tokens=30, do_sample=False)[0]))


if __name__ == "__main__":
    main()
