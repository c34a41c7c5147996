"""Changing a module's class in place.

A new module holding the same parameters would lose hooks, break `fully_shard` and offloading, and
be re-randomised by `init_weights()`.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

from torch import nn


@functools.cache
def combined(stock: Any, ours: type) -> type:
    """A module class `ours` slips in under `stock`'s own methods. A mixin goes in front."""
    if issubclass(ours, stock):
        return ours

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank, (*_ingredients(stock), ours), self.__getstate__()

    namespace: dict[str, Any] = {"__reduce_ex__": reduce}
    if issubclass(ours, nn.Module):
        if getattr(ours, "_replaces_forward", False):
            namespace["forward"] = ours.forward
        return type(stock.__name__, (stock, ours), namespace)
    namespace["__module__"] = stock.__module__  # transformers looks a model up by this and its name
    namespace["_fp8_stock"] = stock
    if hasattr(ours, "forward"):
        namespace["forward"] = _with_signature_of(stock.forward, ours.forward)
        namespace["_fp8_forward"] = staticmethod(namespace["forward"])  # to notice a patch
        namespace["_fp8_behind"] = stock  # as _fp8_stock, but a mixin with no forward keeps it
    return type(stock.__name__, (ours, stock), namespace)


def _with_signature_of(stock: Any, ours: Any) -> Any:
    """Trainer, torch.export and torch.fx read the names of forward's arguments."""

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return ours(self, *args, **kwargs)

    return forward


def _is_mixed(kind: type) -> bool:
    """Whether `combined` made it by putting a mixin in front."""
    return "_fp8_stock" in vars(kind)


def _ingredients(kind: type) -> tuple[type, ...]:
    """The stock class and then its mixins, all of which a pickle can name."""
    if not _is_mixed(kind):
        return (kind,)
    mixin, stock = kind.__bases__
    return (*_ingredients(stock), mixin)


def _blank(stock: type, *ours: type) -> object:
    return object.__new__(functools.reduce(combined, ours, stock))


def without(current: type, ours: type, stock: type) -> type:
    """Undoes the change, even beneath a class that `fully_shard` has since made."""
    if current is ours:
        return stock
    if not issubclass(current, ours):
        return current
    if _is_mixed(current):
        mixin, behind = current.__bases__
        return combined(without(behind, ours, stock), mixin)
    bases = tuple(without(base, ours, stock) for base in current.__bases__)
    namespace = dict(vars(current))
    # Hugging Face gives every subclass of a layer a wrapper around the forward that it inherited.
    if hasattr(namespace.get("forward"), "__wrapped__"):
        del namespace["forward"]
    return type(current.__name__, bases, namespace)


def remove_mixin(module: nn.Module, mixin: type) -> None:
    current: Any = type(module)
    mixed = next(kind for kind in current.__mro__ if _is_mixed(kind) and mixin in kind.__bases__)
    set_class(module, without(current, mixed, mixed._fp8_stock))


def _wrapped_forwards(module: nn.Module) -> Iterator[types.CellType]:
    """Where transformers' tensor-parallel wrappers keep the forward that they call."""
    wrapper = vars(module).get("_old_forward", vars(module).get("forward"))
    while isinstance(wrapper, types.FunctionType):
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        if "original_forward" not in cells or not wrapper.__module__.startswith("transformers."):
            return
        yield cells["original_forward"]
        wrapper = cells["original_forward"].cell_contents


def has_foreign_forward(module: nn.Module) -> bool:
    """An instance-level forward would hide ours. We can repair Accelerate's and transformers'."""
    if "forward" not in vars(module):
        return False
    inner = vars(module).get("_old_forward", module.forward)
    for cell in _wrapped_forwards(module):
        inner = cell.cell_contents
    return getattr(inner, "__func__", None) is not type(module).forward


def set_class(module: nn.Module, new: type[nn.Module]) -> None:
    old_forward = type(module).forward
    module.__class__ = new
    new_forward = types.MethodType(new.forward, module)
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is old_forward:
            vars(module)[name] = new_forward
    for cell in _wrapped_forwards(module):
        if getattr(cell.cell_contents, "__func__", None) is old_forward:
            cell.cell_contents = new_forward
