"""Attributes that Transformer Engine's programs read, and that we keep somewhere else."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any


class derived:
    """Like `property`, but a subclass that already uses the name can still assign it."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._compute(instance)


def kept_at(path: str) -> Any:
    """A property that reads and assigns a descendant's attribute."""
    holder, _, name = path.rpartition(".")

    def assign(module: Any, value: Any) -> None:
        # A wrapper, such as FSDP1's, passes reads on but would keep a write to itself.
        inside = operator.attrgetter(holder)(module).modules()
        setattr(next(each for each in inside if name in vars(each)), name, value)

    return property(operator.attrgetter(path), assign, doc=f"The same as `{path}`.")
