"""Notices when one of our layers is given a parent, or is replaced by another library's."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from transformer_fp8._core.models import note_ddp, note_model
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._parallel.tensor import is_split


@functools.cache
def watch() -> None:
    register_module_module_registration_hook(_on_new_child)


def _is_ours(module: nn.Module | None) -> bool:
    return module is not None and "_precision" in vars(module) and "_delayed" in vars(module)


def _split_layers(model: nn.Module | None) -> list[Any]:
    return [] if model is None else list(filter(is_split, model.modules()))


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel):
        note_ddp(parent)
        for layer in _split_layers(child):
            layer._check_apart(dist.get_process_group_ranks(parent.process_group), "DDP's group")
    if name == "_fsdp_wrapped_module" and _split_layers(child):
        raise NotImplementedError(
            "FSDP1 is not implemented for layers with a tp_group: its checkpoints and its clipping "
            "would take one rank's part for the whole. Use fully_shard."
        )
    if is_split(child) and type(parent).__module__.startswith("peft.tuners."):
        raise NotImplementedError(
            "PEFT's adapters are not implemented for a layer with a tp_group: they would run "
            "without its collectives. Use FSDP, or a DTensor plan."
        )
    if _is_ours(child):
        note_model(parent)
    old = parent._modules.get(name)
    if not _is_ours(old) or child is None or any(map(_is_ours, child.modules())):
        return
    # A new head or a stock layer is the user's own doing.
    package = type(child).__module__.partition(".")[0]
    if package not in ("torch", "__main__") and hasattr(child, "in_features"):
        warn_once(
            f"{package} has replaced an FP8 layer with its {type(child).__name__}, so our recipe "
            "no longer applies there. If Accelerate did this, set its mixed_precision to 'bf16', "
            "not 'fp8'."
        )
