"""Query, key and value: from the caller's layouts to the one that the kernels take."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from transformer_fp8._attention.cache import InferenceParams
from transformer_fp8._attention.tokens import Pairing, Side, Tokens
from transformer_fp8._core import checks


def unstacked(
    separate: tuple[Tensor | None, Tensor | None, Tensor | None],
    qkv: Tensor | None,
    kv: Tensor | None,
    axis: int,
) -> list[Tensor]:
    """Query, key and value, from whichever of the five arguments hold them."""
    checks.check_choice("qkv_interleave_dim", axis, (-3, -2))
    names = ("query_layer", "key_layer", "value_layer", "qkv_layer", "kv_layer")
    pairs = zip(names, (*separate, qkv, kv), strict=True)
    given = {name: tensor for name, tensor in pairs if tensor is not None}
    if tuple(given) not in (names[:3], ("qkv_layer",), ("query_layer", "kv_layer")):
        raise ValueError(
            "attention takes query_layer, key_layer and value_layer, or query_layer and kv_layer, "
            f"or qkv_layer alone, but was given {', '.join(given) or 'none'}"
        )
    tensors = []
    for name, tensor in given.items():
        count = {"qkv_layer": 3, "kv_layer": 2}.get(name)
        if count is None:
            tensors.append(tensor)
        elif tensor.dim() >= 4 and tensor.shape[axis] == count:
            tensors.extend(tensor.unbind(axis))
        else:
            raise ValueError(
                f"{name} must have {count} entries at qkv_interleave_dim={axis}, beside its "
                f"tokens, heads and width, not shape {tuple(tensor.shape)}"
            )
    return tensors


class Filled(NamedTuple):
    """Whole rows of the cache, for kernels that can be told how much of each to read."""

    key: Tensor
    value: Tensor
    counts: list[int]


class Operands(NamedTuple):
    """Tensors are [batch, tokens, heads, width]. A side with segments is packed into one row."""

    query: Tensor
    key: Tensor
    value: Tensor
    queries: Side
    keys: Side
    pairing: Pairing
    cached: bool = False
    filled: Filled | None = None

    @property
    def packed(self) -> bool:
        return self.queries.segments is not None

    @property
    def padded(self) -> bool:
        return self.queries.grid_keep is not None or self.keys.grid_keep is not None

    @property
    def matched(self) -> bool:
        """Whether each sequence is known to have as many queries as keys."""
        if self.packed or self.padded:
            return self.pairing in (Pairing.SAME, Pairing.SAME_TAIL)
        return self.query.shape[1] == self.key.shape[1]

    def trains(self, sinks: Tensor | None) -> bool:
        tensors = (self.query, self.key, self.value, sinks)
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)

    def autocast(self) -> Operands:
        """What `torch.autocast` does for PyTorch's attention. The choice of kernel must see it."""
        kind = self.query.device.type
        if kind == "meta" or not torch.is_autocast_enabled(kind):
            return self
        dtype = torch.get_autocast_dtype(kind)
        query, key, value = (
            t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t
            for t in (self.query, self.key, self.value)
        )
        filled = self.filled
        if filled is not None and (key.dtype, value.dtype) != (self.key.dtype, self.value.dtype):
            filled = Filled(key, value, filled.counts)
        return self._replace(query=query, key=key, value=value, filled=filled)

    def on_grid(self) -> Operands:
        """With a row for each packed sequence, which is what a bias is indexed by."""
        query, queries = _gridded(self.query, self.queries)
        key, keys = _gridded(self.key, self.keys)
        value, _ = _gridded(self.value, self.keys)
        return self._replace(query=query, key=key, value=value, queries=queries, keys=keys)


def _gridded(tensor: Tensor, side: Side) -> tuple[Tensor, Side]:
    if side.segments is None:
        return tensor, side
    return side.to_grid(tensor[0]), Side("bshd", side.segments.grid_keep())


def laid_out(query: Tensor, key: Tensor, value: Tensor, tokens: Tokens) -> Operands:
    queries, keys = tokens.queries, tokens.keys
    rows = (queries.to_rows(query), keys.to_rows(key), keys.to_rows(value))
    return Operands(*rows, queries, keys, tokens.pairing)


def with_cache(
    query: Tensor, key: Tensor, value: Tensor, tokens: Tokens, cache: InferenceParams, layer: int
) -> Operands:
    """Stores the new keys and values, and gives all of them."""
    assert tokens.step is not None
    queries, keys = tokens.queries, tokens.keys
    key, value = cache._append(layer, tokens.step, keys.to_grid(key), keys.to_grid(value))
    counts = tokens.step.totals
    used_key, used_value = key[:, : max(counts)], value[:, : max(counts)]
    if torch.is_grad_enabled() and query.requires_grad:  # the next step writes to the rows
        used_key, used_value = used_key.clone(), used_value.clone()
    return Operands(
        queries.to_rows(query),
        used_key,
        used_value,
        queries,
        Side("bshd", tokens.cached_keep),
        Pairing.UNRELATED,
        cached=True,
        filled=None if tokens.cache_masked else Filled(key, value, counts),
    )
