"""Gives vLLM's loader the exports of a small model of each type that it shares with
tools/family_sweep.py, and holds each export's account to what happened.

    VLLM_TARGET_DEVICE=cpu python tools/vllm_sweep.py [TYPE...]

It needs vLLM's Python packages. The exit status is 1 if an account names vLLM as a reader and vLLM
refuses or misreads the export, if nothing was read, or if a type that you named does not load.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import family_sweep_models as models
import torch
import vllm_loader
from family_sweep import in_a_line, quietly
from vllm.model_executor.models import ModelRegistry

import transformer_fp8 as te

ROWS, BLOCKS = te.Float8RowwiseScaling(), te.Float8BlockScaling()
# The recipe, the format, and whether the model's first block stays in high precision.
FORMS = {
    "rows": (ROWS, "compressed-tensors", False),
    "rows, with skip": (ROWS, "compressed-tensors", True),
    "fp8 blocks": (BLOCKS, "fp8", False),
    "fp8, with skip": (BLOCKS, "fp8", True),
    "compressed blocks": (BLOCKS, "compressed-tensors", False),
}
# Servers need whole blocks, even in each part of a weight that they split.
SIZES = {name: 256 if size == models.RAGGED else size for name, size in models.SIZES.items()}
SIZES |= dict.fromkeys(("mamba_d_state", "ssm_state_size", "state_size"), 128)
SIZES |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), models.HEAD)
# What vLLM reads from the published configs, and transformers' own defaults lack.
CONFIG_ENTRIES: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": {"head_dim": models.HEAD},
}
RIGHT, WRONG, NOT_LOADED = "right", "WRONG", "does not load"


def first_blocks(model: Any) -> list[str]:
    """The linear layers in the first block of each list of blocks."""
    layers = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return [name for name in layers if re.match(r"\D*\.0\.", name)]


def check(model: Any, expected: Any, form: str, scratch: Path) -> tuple[str, str]:
    """The outcome for one export, and its details."""
    recipe, format, skips = FORMS[form]
    skip = first_blocks(model) if skips else []
    try:
        account = te.export(model, scratch / form, recipe, format=format, skip=skip)
    except ValueError as error:
        return "refused by export", in_a_line(error)
    try:
        found = vllm_loader.load(str(scratch / form), str(scratch.parent / "store"))
        count, worst = vllm_loader.compare(expected, found)
        is_right, detail = worst <= vllm_loader.FP8_ERROR, f"{count} in FP8, error {worst:.1%}"
    except Exception as error:
        is_right, detail = False, in_a_line(error)
    if "vLLM" in account.readers:
        return (RIGHT if is_right else WRONG), detail
    if is_right:
        return "right, though the account leaves vLLM out", detail
    return "not read, as the account says", detail


@torch.no_grad()
def sweep(name: str, scratch: Path) -> dict[str, tuple[str, str]]:
    try:
        model = models.build(name, SIZES).bfloat16()
        model.config.update(CONFIG_ENTRIES.get(name, {}))
        model.save_pretrained(scratch / "original")
        expected = vllm_loader.load(str(scratch / "original"), str(scratch.parent / "store"))
    except Exception as error:
        return {"original": (NOT_LOADED, in_a_line(error))}
    return {form: check(model, expected, form, scratch) for form in FORMS}


def main() -> int:
    served = ModelRegistry.get_supported_archs()
    known = [name for name, architecture in models.TYPES.items() if architecture in served]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("types", nargs="*", help="such as llama or speech:whisper; all by default")
    chosen = parser.parse_args().types
    if unknown := set(chosen) - set(known):
        parser.error(f"{min(unknown)!r} is not one of this sweep's types: {', '.join(known)}")

    counts: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as root:
        for name in chosen or known:
            with quietly(), tempfile.TemporaryDirectory(dir=root) as scratch:
                outcomes = sweep(name, Path(scratch))
            for form, (outcome, detail) in outcomes.items():
                counts[form, outcome] += 1
                print(f"{name:24} {form:18} {outcome}: {detail}", flush=True)
    for (form, outcome), count in sorted(counts.items()):
        print(f"{form}: {count} {outcome}")
    seen = {outcome for _, outcome in counts}
    return int(WRONG in seen or RIGHT not in seen or bool(chosen and NOT_LOADED in seen))


if __name__ == "__main__":
    sys.exit(main())
