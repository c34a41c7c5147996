"""How much of a LoRA update survives its merge into FP8 weights. See docs/export.md.

python benchmarks/merged_adapter.py
"""

from __future__ import annotations

import argparse
import runpy
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import transformer_fp8 as te
from transformer_fp8.utils import read_text

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "finetune_lora.py"))
ROW = te.Float8RowwiseScaling()


def values_of(model: Any, names: list[str]) -> list[Tensor]:
    return [model.get_submodule(name).weight.detach().float().clone() for name in names]


def inner_product(left: list[Tensor], right: list[Tensor]) -> float:
    return sum(float((a.double() * b).sum()) for a, b in zip(left, right, strict=True))


def less(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
    return [a - b for a, b in zip(left, right, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, choices=range(1, 1001), metavar="N", default=20)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens, length = EXAMPLE["tokenize"](tokenizer, read_text()), EXAMPLE["LENGTH"]
    rows = tokens[: len(tokens) // length * length].view(-1, length).to(EXAMPLE["DEVICE"])
    training, validation = rows[: -len(rows) // 10], rows[-16:]

    with tempfile.TemporaryDirectory() as folder:
        model = EXAMPLE["load"](EXAMPLE["in_fp8"](options.model, Path(folder, "base")))
        names = [layer.name for layer in te.summary(model).layers if layer.fp8]
        base = values_of(model, names)
        tuned = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        EXAMPLE["train"](tuned, training, options.steps)
        update = [model.get_submodule(name).get_delta_weight("default").detach() for name in names]
        te.export(tuned, Path(folder, "tuned"), format=EXAMPLE["FORMAT"])
        exported = values_of(EXAMPLE["load"](Path(folder, "tuned")), names)
        judge = te.revert(tuned.unload()).float()

    merged = [weight + change for weight, change in zip(base, update, strict=True)]
    variants = {
        "Base": base,
        "Base and adapter": merged,
        "Rounded at random, as `export` does": exported,
        "Rounded to nearest": [te.quantize(weight, ROW).dequantize() for weight in merged],
    }
    size, update_size = inner_product(base, base), inner_product(update, update)
    print(f"The update is {(update_size / size) ** 0.5:.2%} of the weights' norm.")
    print("| Weights | Share of the update kept | Distance from base and adapter | Loss |")
    for label, weights in variants.items():
        kept, error = (
            inner_product(less(weights, base), update) / update_size,
            less(weights, merged),
        )
        for name, values in zip(names, weights, strict=True):
            judge.get_submodule(name).weight.data = values
        distance = (inner_product(error, error) / size) ** 0.5
        loss = EXAMPLE["evaluate"](judge, validation)
        print(f"| {label} | {kept:.0%} | {distance:.1%} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
