"""What a layer asks of its weights' store, and the store of ordinary parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transformer_fp8._core.specs import CastWeight, Grain
from transformer_fp8._core.torch_internals import (
    local_tensor,
    with_local_tensor,
)
from transformer_fp8._precision.layer import Call
from transformer_fp8._weights import encoding, loading
from transformer_fp8._weights.cached import CastCache, ScaleHints
from transformer_fp8._weights.layouts import Layout, layout_of
from transformer_fp8.recipe import Recipe

Layer = Any  # an Fp8Module, whose class is built on this package


class Operands(NamedTuple):
    """A product's weight, with rows as outputs: its parts, and their cast if there is one."""

    parts: list[Tensor]
    cast: CastWeight | None
    hint: Tensor | None = None  # without a cast: the scale record that the parts had before


class PlainStore:
    """Parameters in high precision. The other stores override what differs."""

    kind = "plain"  # names the store in pickles
    note = ""  # for `summary`
    stock_product = True  # with FP8 off, the stock layer's product serves
    rounded = False  # its values are in FP8 even with FP8 off, and have no gradient

    def __init__(self) -> None:
        self.cache, self.hints = CastCache(), ScaleHints()

    def operands(
        self, layer: Layer, call: Call, parts: list[Tensor], index: int, first: bool | None
    ) -> Operands:
        """For product number `index`. `first` is `is_first_microbatch`."""
        is_fixed = not parts[0].requires_grad and type(parts[0]) is nn.Parameter
        weights, parts = parts, [part.mT for part in parts] if layer._flipped else parts
        if first is not None:
            return Operands(parts, self.cache.get(call, parts, index, first))
        if not torch.is_grad_enabled() and self.cache.holders:
            return Operands(parts, self.cache.held(call, weights, parts, index, layer._grouped))
        return Operands(parts, None, self.hints.get(call, parts, index) if is_fixed else None)

    def grain_of(self, layer: Layer, parts: list[Tensor], index: int) -> Grain | None:
        """Of the scales that `operands` will hand out with these parts, if they are in FP8."""
        return None

    def dense(self, tensor: Tensor) -> Tensor:
        """One of the layer's parameters as an ordinary tensor, or a DTensor of one."""
        return tensor.detach()

    def scale_names(self, layer: Layer) -> list[str]:
        """The buffers that belong to the store, and not to the stock layer."""
        return []

    # What nn.Module does to parameters

    def registering(self, layer: Layer, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter

    def removing(self, layer: Layer, name: str) -> None:
        pass

    def buffer_registered(self, layer: Layer, name: str) -> None:
        pass

    @contextlib.contextmanager
    def converting(self, layer: Layer, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Around `.to()` and its relatives."""
        yield
        self.cache.clear()

    @contextlib.contextmanager
    def initialising(self, layer: Layer) -> Iterator[None]:
        """Around `reset_parameters`."""
        yield

    def save(self, layer: Layer, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Rewrites the layer's entries of a state dict."""

    @contextlib.contextmanager
    def loading(self, layer: Layer, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
        """Around the copying of entries, which it first rewrites into its own form."""
        self.widen(layer, state_dict, prefix)
        yield

    def widen(self, layer: Layer, state_dict: dict[str, Any], prefix: str) -> None:
        """Rewrites those of the layer's entries that are in FP8 into their values."""
        for names in layer._weight_names() if self is not PLAIN else ():
            if (stored := loading.read_bytes(layer, names, state_dict, prefix)) is None:
                continue
            parts, scale_inv, _ = stored
            like, dtype = Layout(flipped=layer._flipped), getattr(layer, names[0]).dtype
            layout = layout_of(scale_inv, encoding.shape_of(parts), like)
            for name, part, origin in zip(names, parts, loading.origins(parts), strict=True):
                values = encoding.decode(local_tensor(part), scale_inv, layout, origin)
                state_dict[prefix + name] = with_local_tensor(part, values.to(dtype).contiguous())

    def pickled(self, layer: Layer, state: dict[str, Any]) -> dict[str, Any]:
        """Its own fields. It may also rewrite `state`, the layer's attributes."""
        return {}

    @classmethod
    def unpickled(cls, layer: Layer, fields: dict[str, Any]) -> PlainStore:
        return cls()

    # Changing the store. Each check raises before anything has changed.

    def check_recipe(self, layer: Layer, name: str, recipe: Recipe) -> None:
        pass

    def check_release(self, layer: Layer, name: str) -> None:
        pass

    def release(self, layer: Layer) -> None:
        """Leaves the layer with ordinary parameters and a plain store."""


PLAIN = PlainStore()


def store_of(module: nn.Module) -> PlainStore:
    """For any module. One that is not ours holds ordinary parameters."""
    store: PlainStore = vars(module).get("_store", PLAIN)
    return store
