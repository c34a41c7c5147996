"""Classes that Transformer Engine's programs import before they know whether they need them."""

from __future__ import annotations

from typing import Any, NoReturn


def unoffered(name: str, module: str, way_out: str) -> Any:
    """It can be imported, subclassed and given to `isinstance`, but nothing is an instance."""
    message = f"{module}.{name} is not implemented. {way_out}."

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(message)

    return type(name, (), {"__module__": module, "__doc__": message, "__new__": refuse})
