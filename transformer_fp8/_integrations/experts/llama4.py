"""Llama 4's experts, which take every token once for each expert, already times its weight."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._convert import classes, record
from transformer_fp8._integrations.experts.base import StackedExperts
from transformer_fp8._precision.layer import FP8_OFF

WEIGHT_NAMES = ("gate_up_proj", "down_proj")
_HOME, _CLASS = "transformers.models.llama4.modeling_llama4", "Llama4TextExperts"


def _stock_class() -> Any:
    return getattr(sys.modules.get(_HOME), _CLASS, ())


def is_experts(module: Any) -> bool:
    return isinstance(module, _stock_class())


def obstacle(module: Any) -> str | None:
    if type(module).forward is not _stock_class().forward:
        return f"{type(module).__name__} has its own forward"
    return (
        "its forward was replaced on the instance" if classes.has_foreign_forward(module) else None
    )


class Llama4Experts(StackedExperts):
    _flipped = _replaces_forward = True

    def _weight_names(self) -> list[list[str]]:
        return [[name] for name in WEIGHT_NAMES]

    def _is_gated(self) -> bool:
        return True

    def forward(
        self, hidden_states: Tensor, ids: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """With `ids`, which a fused block passes, it takes each token once and only as chosen."""
        call = self._precision.call(hidden_states, self.training)
        if ids is None and call is None and self._store.stock_product:
            output: Tensor = record.of(self).stock.forward(self, hidden_states)
            return output
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        if ids is None:
            experts = getattr(self, WEIGHT_NAMES[1]).shape[0]
            ids = torch.arange(experts, device=rows.device)[:, None]
            ids = ids.repeat_interleave(rows.shape[0] // experts, dim=0)
        return self._run(call or FP8_OFF, rows, ids, before=weights)


def conversions(disk_keys: Any) -> list[Any]:
    """Its FP8 checkpoints hold each expert's three matrices apart, as other models' do."""
    from transformers import core_model_loading as hf

    if not any(key.endswith(".experts.0.down_proj.weight") for key in disk_keys):
        return []
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    return [
        hf.WeightConverter(
            source_patterns=[f"feed_forward.experts.*.{source}.weight" for source in sources],
            target_patterns=f"feed_forward.experts.{target}",
            operations=[
                hf.MergeModulelist(dim=0),
                *([hf.Concatenate(dim=1)] if len(sources) > 1 else []),
                hf.Transpose(1, 2),
            ],
        )
        for target, sources in parts.items()
    ]
