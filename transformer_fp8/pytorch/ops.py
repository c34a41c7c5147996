"""Transformer Engine's fusible operations. Each class can be imported, and raises when used."""

import functools
from typing import Any

from transformer_fp8._integrations.transformer_engine.unoffered import unoffered

__all__: list[str] = []


@functools.cache
def __getattr__(name: str) -> Any:
    if not name[:1].isupper():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return unoffered(name, __name__, "In place of `ops`, use LayerNormLinear or LayerNormMLP")
