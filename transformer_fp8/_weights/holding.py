"""`hold_casts`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._weights.store import PLAIN, store_of


@contextlib.contextmanager
def hold_casts(model: nn.Module) -> Iterator[None]:
    """Inside, calls without gradients cast each weight once, and then use that cast again.

    It is for generating from a model that is still being trained, which would otherwise cast every
    weight for every token. The casts take a byte for each weight, until the context ends. An
    optimizer's step or a write in place renews them, but a write through `.data`, such as PEFT's
    `merge_adapter`, must come before or after.

    Args:
        model: A converted model. Only ordinary parameters are held. Frozen weights have nothing to
            cast. Weights that are sharded, parametrized or made under `inference_mode` are cast at
            each call as usual, and so are all those in compiled code.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"hold_casts takes an nn.Module, not {model!r}")
    layers = [module for module in model.modules() if store_of(module) is not PLAIN]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no FP8 layer: convert it first")
    # While they run, FSDP2's weights look ordinary, but each call gathers them anew.
    whole = [m for m in layers if not any(map(is_dtensor, m.parameters(recurse=False)))]
    caches = [store_of(layer).cache for layer in whole]
    for cache in caches:
        cache.holders += 1
    try:
        yield
    finally:
        for cache in caches:
            cache.holders -= 1
            if not cache.holders:
                cache.clear()
