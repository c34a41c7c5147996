"""A checkpoint's files: what tensors they hold, and which scale belongs to which."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

E4M3 = "F8_E4M3"
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
# Activations and cached keys are scaled as they come, so their published scales are not needed.
_UNUSED = (
    r"(input|output|[qkv]|kv|prob)_(scale|zero_point)"
    r"|\w*activation_scale|input_scale_ub|qscale_act"
)
# What may lie beside an FP8 weight, and has no place in a stock model.
COMPANIONS = rf"(^|\.)(\w*_scale_inv|\w*_scale|scale|qscale_weight|weight_zero_point|{_UNUSED})$"


class Entry(NamedTuple):
    file: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    @property
    def is_8_bit(self) -> bool:
        return self.dtype.startswith("F8_") or self.dtype in ("I8", "U8")


@contextlib.contextmanager
def opened(file: str) -> Iterator[Any]:
    try:
        with safetensors.safe_open(file, "pt") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        raise ValueError(f"'{file}' is damaged: {error}") from error


class Files(contextlib.ExitStack):
    """Only headers are read at first. Pickled files are left to transformers."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[str, Entry] = {}
        self._readers: dict[str, Any] = {}
        self._by_module: dict[str, list[str]] = {}

    def add(self, file: str) -> None:
        if not file.endswith(".safetensors"):
            _check_pickle(file)
            return
        reader = self._readers[file] = self.enter_context(opened(file))
        for key in reader.keys():  # noqa: SIM118
            if key in self.entries:
                raise ValueError(f"'{key}' is in both '{self.entries[key].file}' and '{file}'")
            header = reader.get_slice(key)
            self.entries[key] = Entry(file, header.get_dtype(), tuple(header.get_shape()))
            module, _, name = key.rpartition(".")
            self._by_module.setdefault(module, []).append(name)

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._readers[self.entries[key].file].get_tensor(key)
        return tensor

    def scale_key(self, key: str, taken: Container[str]) -> str | None:
        """Of a weight's scale, or None for a wide weight. `taken` are the model's own tensors."""
        entry, is_weight = self.entries[key], key.rpartition(".")[2] == "weight"
        prefix = key.removesuffix("weight")
        scales = [f"{key}_scale_inv", f"{key}_scale"]
        if is_weight and entry.is_8_bit:
            scales = [prefix + name for name in _WEIGHT_SCALES]
        found = [scale for scale in scales if scale in self.entries and scale not in taken]
        if not entry.is_8_bit:
            if found:
                raise ValueError(f"'{found[0]}' needs FP8 bytes, but '{key}' is {entry.dtype}")
            return None
        if entry.dtype != E4M3:
            raise ValueError(f"'{key}' is {entry.dtype}, and only {E4M3} bytes can be opened")
        if not found:
            raise ValueError(f"'{key}' is in FP8, but has no '{scales[0]}' or '{scales[1]}'")
        if len(found) > 1:
            raise ValueError(f"'{key}' has two scales: '{found[0]}' and '{found[1]}'")
        if is_weight:
            self._check_neighbours(prefix, taken)
        return found[0]

    def _check_neighbours(self, prefix: str, taken: Container[str]) -> None:
        """Anything else, such as a zero point or a smoothing factor, would change the product."""
        for name in self._by_module[prefix.removesuffix(".")]:
            key = prefix + name
            if key in taken or name in _WEIGHT_SCALES or re.fullmatch(_UNUSED, name):
                continue
            if name == "weight_zero_point" and not self.read(key).float().any():
                continue
            if re.search("^weight_|scale", name):
                raise ValueError(f"'{key}' belongs to a scheme that we do not read")


def _check_pickle(file: str) -> None:
    try:
        tensors = torch.load(file, map_location="meta", weights_only=True)
    except Exception as error:  # an unpickler raises whatever its input leads it to
        raise ValueError(f"'{file}' is damaged, or holds more than tensors: {error}") from error
    for key, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize == 1:
            raise ValueError(f"'{key}' is in FP8, which we read only from safetensors: '{file}'")
