"""Blocks from pickles of version 1, whose norms, attention and MLP had their stock classes."""

from __future__ import annotations

from typing import Any

from transformer_fp8._convert import classes, record
from transformer_fp8._integrations.fusion import apply
from transformer_fp8._modules.base import Fp8Module


class FusedBlock:
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        block: Any = self
        record.update(block, family=None, unfused=None)
        classes.set_class(block, block._fp8_stock)
        layers = (module for module in block.modules() if isinstance(module, Fp8Module))
        apply.fuse(block, all(layer._precision.fp8_eval for layer in layers))
