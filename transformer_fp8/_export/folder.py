"""A checkpoint folder that appears whole or not at all."""

from __future__ import annotations

import json
import shutil
import uuid
from pathlib import Path
from typing import Any

from torch import Tensor

_CONFIG = "config.json"


class Folder:
    """Holds one shard in memory at a time."""

    def __init__(self, target: Path, shard_bytes: int) -> None:
        if target.exists() and not target.is_dir():
            raise NotADirectoryError(f"{str(target)!r} is a file, not a folder")
        if taken := [*target.glob(_CONFIG), *target.glob("model*.safetensors*")]:
            raise FileExistsError(
                f"{str(target)!r} already holds a model ({taken[0].name}). Remove it, or export to "
                "another folder."
            )
        self._target, self._shard_bytes = target, shard_bytes
        # Inside a folder that exists, which may be a mount point; otherwise beside it.
        home = target if target.exists() else target.parent
        self._partial = home / f".partial-export-{uuid.uuid4().hex}"
        self._partial.mkdir(parents=True)
        self._shards: list[list[str]] = []
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = self._total_bytes = 0

    def add(self, key: str, tensor: Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > self._shard_bytes:
            self._flush()
        self._pending[key] = tensor.to("cpu", copy=True).contiguous()
        self._pending_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def _flush(self) -> None:
        from safetensors.torch import save_file

        save_file(self._pending, self._partial / str(len(self._shards)), {"format": "pt"})
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def finish(self, documents: dict[str, Any]) -> None:
        self._flush()
        count = len(self._shards)
        places: dict[str, str] = {}
        for index, keys in enumerate(self._shards):
            name = f"model{f'-{index + 1:05d}-of-{count:05d}' * (count > 1)}.safetensors"
            (self._partial / str(index)).rename(self._partial / name)
            places |= dict.fromkeys(keys, name)
        if count > 1:
            contents = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            documents = documents | {"model.safetensors.index.json": contents}
        for name, document in documents.items():
            (self._partial / name).write_text(json.dumps(document, indent=2) + "\n")

        if self._partial.parent != self._target:
            self._partial.rename(self._target)
            return
        # Readers start from the config, so it comes last. A user's own generation config stays.
        for file in sorted(self._partial.iterdir(), key=lambda file: file.name == _CONFIG):
            if not (self._target / file.name).exists():
                file.rename(self._target / file.name)

    def clean_up(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)
