"""Checks of arguments. Each error names the value."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_sizes(lowest: int = 1, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < lowest:
            raise ValueError(f"{name} must be an integer of at least {lowest}, not {size!r}")


def check_range(lowest: float, highest: float | None, **values: Any) -> None:
    for name, value in values.items():
        limit = value if highest is None else highest
        if not (isinstance(value, int | float) and lowest <= value <= limit):
            expected = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
            raise ValueError(f"{name} must be {expected}, not {value!r}")
