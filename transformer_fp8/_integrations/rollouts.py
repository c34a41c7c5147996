"""Noticing that a Hugging Face model generates, so as to hold its weights' casts meanwhile."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from transformer_fp8._integrations.pretrained import is_pretrained
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._weights.holding import hold_casts

# For each model that is generating: what ends its hold, at the latest when its KV cache is freed.
_ends: weakref.WeakKeyDictionary[nn.Module, weakref.finalize] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def holding_casts(model: nn.Module) -> Iterator[None]:
    """Around any number of rollouts, and the training between them."""
    # PEFT and TRL call a model's `forward` past its hooks, but never its backbone's.
    outermost: Any = next(filter(is_pretrained, model.modules()), None)
    if outermost is None or not any(
        isinstance(m, Fp8Module) for m in outermost.base_model.modules()
    ):
        yield
        return
    backbone = outermost.base_model
    with backbone.register_forward_pre_hook(_before_forward, with_kwargs=True):
        try:
            yield
        finally:
            _end(backbone)


def _before_forward(backbone: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    # The KV cache's keyword differs between releases of transformers.
    caches = (value for value in kwargs.values() if hasattr(value, "get_seq_length"))
    cache = None if torch.is_grad_enabled() else next(caches, None)
    held = _ends[backbone].peek() if backbone in _ends else None
    if held is not None and held[0] is cache:
        return
    _end(backbone)
    if cache is not None:
        hold = contextlib.ExitStack()
        hold.enter_context(hold_casts(backbone))
        _ends[backbone] = weakref.finalize(cache, hold.close)


def _end(backbone: nn.Module) -> None:
    if (end := _ends.pop(backbone, None)) is not None:
        end()
