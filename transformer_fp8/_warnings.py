"""Warnings that a training loop must not repeat."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

_given: set[Hashable] = set()


def warn_once(message: str, *, where: Hashable = None) -> None:
    if (message, where) not in _given:
        _given.add((message, where))
        warnings.warn(f"transformer_fp8: {message}", RuntimeWarning, stacklevel=3)
