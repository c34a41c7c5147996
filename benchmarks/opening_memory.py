"""How much memory `from_pretrained` needs, against the size of the frozen model that it returns.

It writes a random Llama to a temporary folder, in BF16 and in FP8, and opens each in a new process.
A thread there samples the process's anonymous memory, which leaves out mapped files. Linux only.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import transformer_fp8 as te

# TinyLlama's sizes, with 22 blocks: 1.1B parameters.
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
# A tensor that keeps its dtype stays mapped, so only the second case shows a model held wide.
CASES = (
    ("BF16", "BF16", torch.bfloat16),
    ("BF16, opened as FP16", "BF16", torch.float16),
    ("FP8", "FP8", torch.bfloat16),
)
GIB = 2**30


def write(folder: Path, blocks: int) -> None:
    config = transformers.LlamaConfig(num_hidden_layers=blocks, **SIZES)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().copy_(torch.randn(parameter.shape) / 50)
    model.save_pretrained(folder / "BF16")
    te.export(model, folder / "FP8", te.Float8BlockScaling())


def anonymous_bytes() -> int:
    found = re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def load_and_freeze(folder: Path, dtype: torch.dtype) -> Any:
    return te.freeze(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))


def measure(opener: Callable[..., Any], folder: Path, dtype: torch.dtype) -> str:
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM  # noqa: B018 (its import is not part of opening)
    start = peak = anonymous_bytes()
    done = threading.Event()

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, anonymous_bytes())

    threading.Thread(target=sample, daemon=True).start()
    began = time.perf_counter()
    model = opener(folder, dtype=dtype)
    seconds = time.perf_counter() - began
    done.set()
    added = max(peak, anonymous_bytes()) - start
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    return f"{size / GIB:.2f} GiB | {added / GIB:.2f} GiB | {added / size:.2f} | {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=22)
    options = parser.parse_args()
    if options.blocks < 1:
        parser.error(f"--blocks must be at least 1, not {options.blocks}")
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes,
    ):
        processes.apply(write, (Path(name), options.blocks))
        print("| Checkpoint | Opened by | Frozen model | Added at peak | Ratio | Time |")
        print("|---|---|---|---|---|---|")
        for label, opener in (
            ("from_pretrained", te.from_pretrained),
            ("transformers, then freeze", load_and_freeze),
        ):
            for title, form, dtype in CASES:
                figures = processes.apply(measure, (opener, Path(name, form), dtype))
                print(f"| {title} | {label} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
