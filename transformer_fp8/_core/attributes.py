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


class kept_at:
    """Reads and assigns a descendant's option.

    A subclass may have its own use for the name. So a value stays on the module itself if there is
    no such descendant, or if it is not one of `kinds`.
    """

    def __init__(self, path: str, *kinds: type) -> None:
        self._holder, _, self._option = path.rpartition(".")
        self._kinds, self.__doc__ = (*kinds, type(None)), f"The same as `{path}`."

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        if self._name in module.__dict__:
            return module.__dict__[self._name]
        return operator.attrgetter(f"{self._holder}.{self._option}")(module)

    def __set__(self, module: Any, value: Any) -> None:
        if not (hasattr(module, self._holder.partition(".")[0]) and isinstance(value, self._kinds)):
            vars(module)[self._name] = value
            return
        vars(module).pop(self._name, None)
        # A wrapper, such as FSDP1's, passes reads on but would keep a write to itself.
        inside = operator.attrgetter(self._holder)(module).modules()
        setattr(next(each for each in inside if self._option in vars(each)), self._option, value)
