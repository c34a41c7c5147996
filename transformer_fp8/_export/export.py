"""`export`: what `save_pretrained` would write, in FP8."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from transformer_fp8._convert import globs, selection
from transformer_fp8._convert.globs import Skip
from transformer_fp8._core import checks
from transformer_fp8._export import account, folder, forms, shards, tensors
from transformer_fp8._export.account import Exported
from transformer_fp8._export.contents import Contents
from transformer_fp8._export.plan import plan as make_plan
from transformer_fp8._export.pretrained import layout_of
from transformer_fp8._export.readers import readers_of
from transformer_fp8._export.skip_lists import skip_lists
from transformer_fp8._export.survey import survey
from transformer_fp8._parallel.tensor import check_whole
from transformer_fp8.recipe import Recipe, _check_recipe


@torch.no_grad()
def export(
    model: nn.Module,
    directory: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    format: str = "fp8",
    tokenizer: Any = None,
    shard_bytes: int = 2 * 10**9,
    skip: Skip = (),
) -> Exported:
    """Writes an FP8 checkpoint, and returns an account of it that names its readers.

    The FP8 layers go out in FP8; if there are none, those that `convert` would take. Adapters are
    merged in the checkpoint, and the model is not changed. For a sharded or DDP model every rank
    must call it, and rank 0 writes.

    Args:
        model: A stock, converted or frozen model, with or without PEFT's adapters.
        directory: A new folder, or one that holds no model.
        recipe: Chooses the scales. With none, frozen layers keep theirs if the format can hold
            them. Otherwise "fp8" has 128 x 128 blocks if the sizes allow and one scale for each
            tensor if not, and "compressed-tensors" has one for each row.
        format: "fp8", which is Hugging Face's own, or "compressed-tensors", which fits any width.
        tokenizer: A tokenizer or processor, to be saved with the model.
        shard_bytes: The size of a shard, of which one is held in memory.
        skip: More layers to write in high precision, as for `convert`. A frozen one is widened
            from its rounded values. A layer that servers stack with a skipped one is skipped too.

    Returns:
        The account as a string. It also has the `form` of the scales, the names of the layers in
        `fp8`, those `left_out` and why, those `rounded_again`, and the `readers`.
    """
    _check_arguments(model, recipe, format, tokenizer, shard_bytes)
    target = Path(directory).resolve()
    found, inner = survey(model), tensors.unwrapped(model)
    layout = layout_of(inner, found)
    skipped = globs.skipped(skip, list(selection.linear_layers(model)))
    plan = make_plan(inner, found, layout, recipe, format, skipped)
    quantization = plan.form.config(skip_lists(found, layout, plan))
    layout.check_readable(quantization, plan.fp8)
    contents = Contents(model, found, layout, plan)

    collective = tensors.is_spread(model)
    writes = not collective or dist.get_rank() == 0
    failure, kept_files = None, []
    try:
        if writes:
            with folder.staging(target) as staged:
                if tokenizer is not None:
                    tokenizer.save_pretrained(staged)
                layout.write_configs(staged, quantization)
                folder.check_room(staged, target)
                shards.write_shards(staged, contents, shard_bytes, found.parameters())
                account.check_headers(shards.read_headers(staged), found, layout, plan)
                kept_files = folder.publish(staged, target)
    except Exception as error:
        if not collective:
            raise
        failure = error
    if collective:
        _finish_together(contents, failure, next(model.parameters()).device)

    readers = readers_of(found, layout, plan, quantization)
    result = account.account(directory, layout, plan, readers, contents.events, kept_files)
    if writes and account.needs_warning(layout, plan, contents.events):
        warnings.warn(f"transformer_fp8: {result}", RuntimeWarning, stacklevel=3)
    return result


def _check_arguments(
    model: nn.Module, recipe: Recipe | None, format: str, tokenizer: Any, shard_bytes: int
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes an nn.Module, not {model!r}")
    _check_recipe(recipe, "recipe")
    if format not in (forms.FP8, forms.COMPRESSED_TENSORS):
        raise ValueError(
            f"format must be {forms.FP8!r} or {forms.COMPRESSED_TENSORS!r}, not {format!r}"
        )
    if tokenizer is not None and (
        isinstance(tokenizer, nn.Module) or not hasattr(tokenizer, "save_pretrained")
    ):
        raise TypeError(f"tokenizer must be a tokenizer or a processor, not {tokenizer!r:.80}")
    checks.check_sizes(shard_bytes=shard_bytes)
    check_whole(model, "export")


def _finish_together(
    contents: Iterable[Any], failure: Exception | None, device: torch.device
) -> None:
    """Even after a failure rank 0 joins the remaining gathers, or the others would hang."""
    try:
        for _ in contents:
            pass
    except ValueError as error:  # about a tensor, so every rank has met it
        failure = error
    on_gpu = dist.get_backend() == "nccl"
    failed = torch.tensor(int(failure is not None), device="cuda" if on_gpu else device)
    dist.broadcast(failed, 0)
    if failed:
        raise failure or RuntimeError("export failed on rank 0: see its error")
