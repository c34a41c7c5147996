"""The weights that `from_pretrained` rounded, read again from their files."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_fp8._convert import record
from transformer_fp8._core.torch_internals import is_dtensor, local_origin, local_tensor
from transformer_fp8._integrations.checkpoints import files
from transformer_fp8._weights import encoding
from transformer_fp8._weights.frozen import FrozenStore
from transformer_fp8._weights.store import store_of


def original_weight(layer: Any) -> Tensor | None:
    """The whole weight that was rounded into this frozen layer, on the layer's device.

    None if there was none, if its file is gone, or if it no longer rounds to the layer's bytes.
    Of a sharded layer, only this rank's bytes are compared: there is no collective.
    """
    origin, store = record.of(layer).origin, store_of(layer)
    if origin is None or not isinstance(store, FrozenStore):
        return None
    file, key, dtype = origin
    codes, scale_inv = store.stored(layer)
    own = local_tensor(codes)
    try:
        with files.opened(file) as tensors:
            weight: Tensor = tensors.get_tensor(key)
    except (OSError, ValueError):
        return None
    if weight.shape != codes.shape or own.is_meta:
        return None
    weight = weight.to(own.device, dtype, copy=True)
    again, its_scale = encoding.encode([weight], encoding.stored_spec(layer.recipe), layer._flipped)
    top, left, *_ = local_origin(codes) if is_dtensor(codes) else (0, 0)
    again = again[top : top + own.shape[0], left : left + own.shape[1]]
    same = torch.equal(again, own) and torch.equal(its_scale, scale_inv.to(own.device))
    return weight if same else None
