"""Giving one linear layer our class, and giving it its own back."""

from __future__ import annotations

from typing import Any

from transformer_fp8._convert import classes, record, selection
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights.store import store_of


def swap(name: str, module: Any) -> Fp8Module:
    if not isinstance(module, Fp8Module):
        stock: Any = type(module)
        ours: Any = selection.fp8_class(module)
        classes.set_class(module, classes.combined(stock, ours))
        record.update(module, converted=True, stock=stock, ours=ours)
        module._start(None, name)
    elif not record.of(module).converted:
        record.update(module, converted=True, earlier_recipe=module.recipe)
    swapped: Fp8Module = module
    return swapped


def restore(module: Any) -> None:
    store_of(module).release(module)
    done = record.of(module)
    if not done.converted:
        return
    record.update(module, converted=False, stock=None, ours=None, earlier_recipe=None)
    if done.stock is None:
        module._precision.configure(done.earlier_recipe, None, fp8_eval=True)
        return
    module._stop()
    swapped = classes.combined(done.stock, done.ours)
    classes.set_class(module, classes.without(type(module), swapped, done.stock))
