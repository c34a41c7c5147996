"""How far an FP8 policy is from its reference in TRL's first steps, and how fast it generates.

    python benchmarks/trl_reference.py

See docs/trl.md.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import tempfile
import time
import warnings
from typing import Any

import datasets
import torch
import transformers
import trl

import transformer_fp8 as te
from transformer_fp8.hf import prepare_trl
from transformer_fp8.utils import baseline_dtype

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROW = te.Float8RowwiseScaling()
EXACT_FORWARD = te.Float8RowwiseScaling(override_linear_precision=(True, False, False))


def convert_reference(trainer: Any) -> None:
    te.convert_like(trainer.ref_model, trainer.model)


# For each row: the policy's recipe, and what is done to the trainer.
POLICIES: dict[str, tuple[te.Recipe | None, Any]] = {
    "Stock": (None, None),
    "Row scales, and a stock reference": (ROW, None),
    "Row scales, `convert_like` alone": (ROW, convert_reference),
    "Row scales, `prepare_trl`": (ROW, prepare_trl),
    "Current scaling, `prepare_trl`": (te.Float8CurrentScaling(), prepare_trl),
    "FP8 in the backward pass only": (EXACT_FORWARD, prepare_trl),
}
TOPICS = ("rivers", "the history of glass", "why the sky is blue at noon and red at dusk", "tea")
STEPS, NEW_TOKENS = 2, 32


def load(name: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=baseline_dtype(DEVICE))
    return model.to(DEVICE)


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def trainer_for(kind: str, model: Any, folder: str) -> Any:
    options = {"max_steps": STEPS, "logging_steps": 1, "per_device_train_batch_size": 2}
    options |= {"use_cpu": DEVICE.type == "cpu", "bf16": False}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    prompts = [{"prompt": f"A short note on {topic}:\n"} for topic in TOPICS]
    if kind == "DPO":
        answers = {"chosen": "There is much to say, so let us begin.", "rejected": "I do not know."}
        pairs = datasets.Dataset.from_list([prompt | answers for prompt in prompts])
        return trl.DPOTrainer(model, None, trl.DPOConfig(folder, **options, **quiet), None, pairs)
    options |= {"num_generations": 2, "gradient_accumulation_steps": 2}
    config = trl.GRPOConfig(folder, beta=0.04, max_completion_length=NEW_TOKENS, **options, **quiet)
    return trl.GRPOTrainer(model, variety, config, datasets.Dataset.from_list(prompts))


def gaps(kind: str, name: str, recipe: te.Recipe | None, prepare: Any) -> list[float]:
    model = load(name) if recipe is None else te.convert(load(name), recipe)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(kind, model, folder)
        trainer.remove_callback(transformers.PrinterCallback)
        if prepare is not None:
            prepare(trainer)
        trainer.train()
    key = "rewards/margins" if kind == "DPO" else "kl"
    return [entry[key] for entry in trainer.state.log_history[:STEPS]]


def print_gaps(name: str) -> None:
    print("| Policy | DPO margin, step 1 | GRPO KL, step 1 | GRPO KL, step 2 |\n|---|---|---|---|")
    for label, policy in POLICIES.items():
        figures = [gaps("DPO", name, *policy)[0], *gaps("GRPO", name, *policy)]
        gc.collect()
        print(f"| {label} | {' | '.join(f'{figure:.2g}' for figure in figures)} |", flush=True)


def print_speeds(name: str) -> None:
    stock = load(name)
    policy = te.convert(copy.deepcopy(stock), ROW)
    prompts = torch.arange(100, 164, device=DEVICE).view(4, 16)
    sizes = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}

    def seconds(model: Any, held: bool) -> float:
        start = time.perf_counter()
        with te.hold_casts(model) if held else contextlib.nullcontext():
            model.generate(prompts, attention_mask=torch.ones_like(prompts), **sizes).cpu()
        return time.perf_counter() - start

    rivals = {"stock": (stock, False), "FP8": (policy, False), "FP8, held": (policy, True)}
    rounds = [[seconds(*rival) for rival in rivals.values()] for _ in range(3)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    for label, taken in zip(rivals, best, strict=True):
        print(f"A rollout, {label}: {taken:.2f} s, {best[0] / taken:.2f} times the stock speed")


def main() -> None:
    parts = {"gaps": print_gaps, "speed": print_speeds}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    warnings.filterwarnings("ignore", ".*depends on its batch")  # one row is there to show that
    for part in options.parts:
        parts[part](options.model)


if __name__ == "__main__":
    main()
