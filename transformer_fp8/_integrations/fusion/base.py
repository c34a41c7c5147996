"""What the fused modules share. Each goes in front of a stock class, whose name it keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import record
from transformer_fp8._core import torch_internals
from transformer_fp8._precision.switch import Switch

CHANGED = "its code or settings have changed since convert"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (bool, int, float, str, type(None))

# What is fused or not, and if not, why.
Status = tuple[str, str | None]
Settings = tuple[tuple[str, Any], ...]


class Fused:
    _fp8_stock: Any  # the stock class that the module had
    _fp8_forward: Any  # this class's forward, before anyone patches it
    _fp8_switch: Switch
    _fp8_fusion: Any = None  # what `_recognise` found. With None, the module is as stock.

    @classmethod
    def _recognise(cls, module: Any, stock: Any, family: str) -> Any:
        """How to fuse a module whose own class is `stock`, or None."""
        raise NotImplementedError

    def _fp8_status(self) -> list[Status]:
        raise NotImplementedError

    def _fp8_start(self, fusion: Any) -> None:
        module: Any = self
        vars(self).update(_fp8_fusion=fusion, _fp8_switch=Switch(record.of(module).fp8_eval))

    def _fp8_stop(self) -> None:
        _drop_ours(vars(self))

    def _fp8_is_on(self) -> bool:
        module: Any = self
        return self._fp8_fusion is not None and self._fp8_switch.is_on(module.training)

    def __getstate__(self) -> dict[str, Any]:
        stock: Any = super()
        state = dict(stock.__getstate__())
        _drop_ours(state)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It is recognised afresh: the release of transformers that opens it may be another."""
        super().__setstate__(state)  # type: ignore[misc]
        module: Any = self
        family = record.of(module).family
        self._fp8_start(family and self._recognise(self, self._fp8_stock, family))


def _drop_ours(attributes: dict[str, Any]) -> None:
    attributes.pop("_fp8_fusion", None)
    attributes.pop("_fp8_switch", None)


class _StandIn:
    # Hugging Face's checkpointing wrapper acts only if it is `type(self).forward`. The real
    # module's call is checkpointed already, so the wrapper must not act on this one too.
    forward = None

    def __init__(self, module: Any, replaced: dict[str, Any]) -> None:
        object.__setattr__(self, "_stands_for", module)
        for name, value in replaced.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stands_for, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stands_for, name, value)


class _EagerStandIn(_StandIn):
    """A user's attention function may test its class, or look it up. Dynamo cannot trace that."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._stands_for)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._stands_for

    def __hash__(self) -> int:
        return hash(self._stands_for)


def stand_in(module: Any, replaced: dict[str, Any]) -> Any:
    """What a stock forward is given as `self`: the module, with some children replaced."""
    kind = _StandIn if torch.compiler.is_compiling() else _EagerStandIn
    return kind(module, replaced)


def is_patched(module: Fused) -> bool:
    """Whether the class that we made has since been given another forward."""
    kind: Any = type(module)
    return kind.forward is not kind._fp8_forward


def settings_of(module: object, *others: str) -> Settings:
    """The plain attributes, which a probe's findings depend on, but for `others`."""
    attributes = vars(module) if isinstance(module, nn.Module) else {}
    return tuple(
        (name, value)
        for name, value in attributes.items()
        if isinstance(value, _PLAIN)
        and not name.startswith("_")
        and name not in ("training", *others)
    )


def still_has(module: object, settings: Settings) -> bool:
    return all(getattr(module, name, None) == value for name, value in settings)


def child(module: Any, path: str) -> Any:
    """None if there is none."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


def is_ordinary(input: object) -> bool:
    """Whether the operators take it as it is."""
    return (
        isinstance(input, Tensor)
        and input.dtype in _DTYPES
        and input.dim() > 0
        and not input.is_nested
        and not torch_internals.is_dtensor(input)
    )


def under_autocast(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)


def watcher(
    bypassed: Iterable[tuple[str, Any]],
    is_watched: Callable[[Any], bool] = torch_internals.is_watched,
) -> str | None:
    """Why these named modules must be called."""
    if torch_internals.has_global_hooks():
        return "a global module hook is installed"
    for name, module in bypassed:
        if is_watched(module):
            return f"{name} has hooks"
    return None
