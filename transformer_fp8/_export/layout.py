"""Where a model's tensors go on disk, and the files beside them. This is a plain module's."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._export.experts import Pieces
from transformer_fp8._export.survey import Survey

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"


class Layout:
    """The keys of the state dict, as they are."""

    is_pretrained = False

    def __init__(self, model: Any, found: Survey) -> None:
        self._model = model
        self.model_types: set[str] = set()  # of the model, and of its language model
        # The disk's key for each tensor that is written as it is.
        self.renamed = {key: key for key in found.entries}
        # For each of the others, the keys that `converted` needs together.
        self.batches: dict[str, tuple[str, ...]] = {}
        self.shapes: dict[str, torch.Size] = {k: e.shape for k, e in found.entries.items()}
        self.lacking: list[str] = []  # keys that a reader expects, and the model does not have
        self.extra: list[str] = []  # and the other way round

    def converted(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return batch

    def kept_wide(self, scale_name: str) -> dict[str, str]:
        """The linear layers that a reader cannot take in FP8, and why."""
        return {}

    def expert_pieces(self, name: str, format: str) -> Pieces | None:
        """The matrices on disk of a module's stacks of experts, if readers take those in FP8."""
        return None

    def check_readable(self, quantization: dict[str, Any], fp8: list[str]) -> None:
        """Raises if the model's own library would misread the export."""

    def lacking_layers(self) -> list[str]:
        """The linear layers that a reader builds, and the model does not have."""
        return []

    def disk_names(self, name: str) -> list[str]:
        """What a module is called on disk. One that is split there has several names."""
        return [name]

    def read_as(self, entry: str) -> set[str]:
        """What versions of transformers make of an entry of the skip list."""
        return {entry}

    def write_configs(self, folder: Path, quantization: dict[str, Any]) -> None:
        config: dict[str, Any] = {}
        if hasattr(getattr(self._model, "config", None), "to_json_string"):
            config = json.loads(self._model.config.to_json_string())
        write_json(folder / CONFIG, config | {"quantization_config": quantization})


def write_json(file: Path, document: dict[str, Any]) -> None:
    file.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")
