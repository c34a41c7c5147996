"""Blocks from older pickles, whose norms, attention and MLP had their stock classes."""

from __future__ import annotations

from typing import Any

from transformer_fp8._convert import classes, record
from transformer_fp8._core.specs import MARK
from transformer_fp8._integrations.fusion import apply
from transformer_fp8._integrations.fusion.base import child
from transformer_fp8._modules.base import Fp8Module

# Such a block kept the delayed scales of a group of projections in the first of them.
_SHARED_SCALES = {
    "self_attn.k_proj": "self_attn.q_proj",
    "self_attn.v_proj": "self_attn.q_proj",
    "mlp.up_proj": "mlp.gate_proj",
}


def _has_history(layer: Any) -> bool:
    rows = layer._delayed.rows
    return rows is not None and not rows.is_meta and bool(rows[:, MARK].any())


def _hand_on_scales(block: Any) -> None:
    for paths in _SHARED_SCALES.items():
        heir, holder = (child(block, path) for path in paths)
        are_ours = isinstance(heir, Fp8Module) and isinstance(holder, Fp8Module)
        if are_ours and _has_history(holder) and not _has_history(heir):
            heir._delayed.load(holder._delayed.rows)


class FusedBlock:
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        block: Any = self
        record.update(block, family=None, unfused=None)
        classes.set_class(block, block._fp8_stock)
        _hand_on_scales(block)
        layers = (module for module in block.modules() if isinstance(module, Fp8Module))
        apply.fuse(block, all(layer._precision.fp8_eval for layer in layers))
