"""`export`: Hugging Face's fine-grained FP8 format."""

from __future__ import annotations

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from transformer_fp8._convert import selection
from transformer_fp8._core import checks
from transformer_fp8._core.specs import BLOCK_SIDE, CastSpec, Grain
from transformer_fp8._export import tensors
from transformer_fp8._export.folder import Folder
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._parallel.tensor import check_whole
from transformer_fp8._weights import encoding
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import Recipe, _check_recipe

_RAGGED = f"its sizes are not multiples of {BLOCK_SIDE}"
_NOT_PLAIN = "readers take only nn.Linear weights in FP8"


class Exported(str):
    """What was written, as text. `form` is "block" or "per-tensor"."""

    form: str
    fp8: list[str]
    left_out: dict[str, str]  # a module's name, and why it stayed in high precision

    def __repr__(self) -> str:
        return str(self)


@torch.no_grad()
def export(
    model: nn.Module,
    directory: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    shard_bytes: int = 2 * 10**9,
) -> Exported:
    """Writes safetensors and a config with `quant_method: "fp8"`, and returns an account of it.

    The FP8 layers go out in FP8; if there are none, those that `convert` would take. With no
    recipe, scales are 128 x 128 if all their sizes allow, and otherwise per-tensor. For a sharded
    or DDP model every rank must call it, and rank 0 writes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes an nn.Module, not {model!r}")
    _check_recipe(recipe, "recipe")
    checks.check_sizes(shard_bytes=shard_bytes)
    check_whole(model, "export")
    chosen, left_out = _choose(model)
    ragged = [
        n for n, m in chosen.items() if m.in_features % BLOCK_SIDE or m.out_features % BLOCK_SIDE
    ]
    spec = encoding.stored_spec(recipe)
    if recipe is None and not ragged:
        spec = spec._replace(grain=Grain.TILE)
    tiles = spec.grain is Grain.TILE
    for name in ragged if tiles else ():
        del chosen[name]
        left_out[name] = _RAGGED

    collective = tensors.is_spread(model)
    writes = not collective or dist.get_rank() == 0
    entries = _entries(model, chosen, left_out, spec)
    failure = None
    try:
        if writes:
            folder = Folder(Path(directory).resolve(), shard_bytes)
            try:
                for key, tensor in entries:
                    folder.add(key, tensor)
                folder.finish(_documents(tensors.unwrapped(model), tiles, list(left_out)))
            finally:
                folder.clean_up()
    except Exception as error:
        if not collective:
            raise
        failure = error
    if collective:
        _finish_together(entries, failure, next(model.parameters()).device)

    result = _account(directory, tiles, list(chosen), left_out)
    if writes and (not chosen or {_RAGGED, _NOT_PLAIN} & set(left_out.values())):
        warnings.warn(f"transformer_fp8: {result}", RuntimeWarning, stacklevel=3)
    return result


def _finish_together(
    entries: Iterator[Any], failure: Exception | None, device: torch.device
) -> None:
    """Even after a failure rank 0 joins the remaining gathers, or the others would hang."""
    try:
        for _ in entries:
            pass
    except ValueError as error:  # about a tensor, so every rank has met it
        failure = error
    on_gpu = dist.get_backend() == "nccl"
    failed = torch.tensor(int(failure is not None), device="cuda" if on_gpu else device)
    dist.broadcast(failed, 0)
    if failed:
        raise failure or RuntimeError("export failed on rank 0: see its error")


def _choose(model: nn.Module) -> tuple[dict[str, Any], dict[str, str]]:
    layers = list(selection.linear_layers(model))
    for name, module in model.named_modules():
        if type(module).__module__.startswith("peft."):
            raise ValueError(
                f"{name or 'the model'} is a {type(module).__name__}: merge the adapter into the "
                "original weights first"
            )
    converted = any(isinstance(module, Fp8Module) for _, module, _ in layers)
    chosen, left_out = {}, {}
    for name, module, reason in layers:
        if not (isinstance(module, Fp8Module) if converted else reason is None):
            left_out[name] = reason or "not converted"
        elif (recipe := getattr(module, "recipe", None)) and recipe.override_linear_precision[0]:
            left_out[name] = "its recipe keeps the forward product in high precision"
        elif isinstance(module, nn.Linear) and hasattr(module, "weight"):
            chosen[name] = module
        else:
            left_out[name] = _NOT_PLAIN
    return chosen, left_out


def _entries(
    model: nn.Module,
    chosen: dict[str, Any],
    left_out: dict[str, str],
    spec: CastSpec,
) -> Iterator[tuple[str, Tensor]]:
    """Also adds to `left_out` the modules with stacked weights, such as experts."""
    in_fp8 = {id(module) for module in chosen.values()}
    for key, module, name, tensor in tensors.saved_tensors(model):
        store = store_of(module)
        if id(module) in in_fp8 and name == "weight":
            data, scale_inv = store.in_fp8(module, tensor, spec, partial(_whole_and_finite, key))
            yield key, data.view(torch.float8_e4m3fn)
            yield f"{key}_scale_inv", scale_inv
        elif name not in store.scale_names(module):
            owner = key.rpartition(".")[0]
            if tensor.dim() > 2 and name in module._parameters and owner.endswith("experts"):
                left_out.setdefault(owner, "experts are not linear layers")
            yield key, tensors.whole(store.dense(tensor))


def _whole_and_finite(key: str, tensor: Tensor) -> Tensor:
    whole = tensors.whole(tensor)
    if not whole.isfinite().all():
        raise ValueError(f"{key} holds NaN or inf")
    return whole


def _documents(model: Any, tiles: bool, left_out: list[str]) -> dict[str, Any]:
    documents: dict[str, Any] = {"config.json": {}}
    for name in ("config", "generation_config"):
        if hasattr(getattr(model, name, None), "to_json_string"):
            documents[f"{name}.json"] = json.loads(getattr(model, name).to_json_string())
    config = documents["config.json"]
    if config:
        # fully_shard renames the class.
        config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        config["dtype"] = str(model.dtype).removeprefix("torch.")
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK_SIDE, BLOCK_SIDE] if tiles else None,
        "modules_to_not_convert": left_out,
    }
    return documents


def _account(directory: object, tiles: bool, fp8: list[str], left_out: dict[str, str]) -> Exported:
    scales = f"{BLOCK_SIDE} x {BLOCK_SIDE} block" if tiles else "per-tensor"
    lines = [f"Wrote {len(fp8)} weights in FP8, with {scales} scales, to {str(directory)!r}."]
    for reason, count in Counter(left_out.values()).items():
        first = next(name for name, why in left_out.items() if why == reason)
        more = f" and {count - 1} more" * (count > 1)
        lines.append(f"Left in high precision: {first!r}{more} ({reason}).")
    result = Exported("\n".join(lines))
    result.form, result.fp8, result.left_out = "block" if tiles else "per-tensor", fp8, left_out
    return result
