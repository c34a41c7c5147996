"""Safetensors shards and their index, named as `save_pretrained` names them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from transformer_fp8._export.layout import write_json


class Header(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


def write_shards(
    folder: Path, parts: Iterable[dict[str, Tensor]], shard_bytes: int, parameters: int
) -> None:
    """Holds one shard in memory at a time. The tensors of a part stay together."""
    from safetensors.torch import save_file

    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    seen: set[str] = set()
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f"shard-{len(shards)}", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for part in parts:
        if twice := seen & part.keys():
            raise ValueError(f"two tensors would be written under the key {twice.pop()!r}")
        seen.update(part)
        size = sum(tensor.nbytes for tensor in part.values())
        if pending and pending_bytes + size > shard_bytes:
            flush()
            pending_bytes = 0
        pending.update(
            {key: value.to("cpu", copy=True).contiguous() for key, value in part.items()}
        )
        pending_bytes += size
        total_bytes += size
    flush()

    places: dict[str, str] = {}
    for index, keys in enumerate(shards):
        number = f"-{index + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        name = f"model{number}.safetensors"
        (folder / f"shard-{index}").rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        metadata = {"total_parameters": parameters, "total_size": total_bytes}
        contents = {"metadata": metadata, "weight_map": places}
        write_json(folder / "model.safetensors.index.json", contents)


def read_headers(folder: Path) -> dict[str, Header]:
    """Opening a shard also checks that it is as long as its header says."""
    from safetensors import safe_open

    headers = {}
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as shard:
            for key in shard.keys():  # noqa: SIM118
                part = shard.get_slice(key)
                headers[key] = Header(part.get_dtype(), tuple(part.get_shape()))
    return headers
