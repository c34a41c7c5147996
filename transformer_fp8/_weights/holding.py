"""`hold_casts`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from transformer_fp8._weights.store import PLAIN, store_of


@contextlib.contextmanager
def hold_casts(model: nn.Module) -> Iterator[None]:
    """Inside, calls without gradients cast each weight once, and then use that cast again.

    It is for generating from a model that is still being trained, which would otherwise cast every
    weight for every token. The casts take a byte for each weight, even under FSDP, until the
    context ends. An optimizer's step or a write in place renews them, but a write through `.data`,
    such as PEFT's `merge_adapter`, must come before or after. Compiled code casts as usual.

    Args:
        model: A converted model. Its frozen layers have nothing to cast, and are not affected.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"hold_casts takes an nn.Module, not {model!r}")
    caches = [store.cache for store in map(store_of, model.modules()) if store is not PLAIN]
    for cache in caches:
        cache.holders += 1
    try:
        yield
    finally:
        for cache in caches:
            cache.holders -= 1
            if not cache.holders:
                cache.clear()
