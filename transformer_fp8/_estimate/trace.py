"""Runs a step on meta tensors, prices each operator, and follows the memory that is live."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core import torch_internals
from transformer_fp8._estimate import aten_prices, attention_prices, block_prices, our_prices
from transformer_fp8._estimate.cards import Card
from transformer_fp8._estimate.costs import CannotEstimate, Cost, Label, Priced, tensors_in
from transformer_fp8._estimate.values import KnownValues

# A recurrence written as a Python loop over tokens would keep us for many minutes.
_MOST_CALLS = 200_000


class Trace(NamedTuple):
    costs: dict[Label, Cost]
    peak_bytes: int  # of what the steps allocate


def trace(step: Callable[[], object], card: Card) -> Trace:
    """Of the second call of `step`, since the first may set up scales and caches."""
    tracer = _Tracer(card)
    with (
        _cuda_choices(),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch_internals.intercepting(tracer.call),
    ):
        step()
        tracer.start_counting()
        step()
    return Trace(dict(tracer.costs), tracer.peak_bytes)


class _Tracer:
    def __init__(self, card: Card) -> None:
        self.costs: dict[Label, Cost] = defaultdict(Cost)
        self.peak_bytes = 0
        self._card, self._rates = card, card.rates
        self._values = KnownValues()
        self._counting = False
        self._calls = self._live_bytes = 0

    def start_counting(self) -> None:
        self._counting, self._calls, self.peak_bytes = True, 0, self._live_bytes

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise CannotEstimate(f"a step calls over {_MOST_CALLS:,} operators: try fewer tokens")
        result = self._values.call(operator, args, kwargs)
        if operator.is_view:
            return result
        inputs, outputs = tensors_in(args, *kwargs.values()), tensors_in(result)
        self._note_allocations(inputs, outputs)
        if self._counting and any(tensor.is_meta for tensor in outputs or inputs):
            arguments = torch_internals.arguments_with_defaults(operator, args, kwargs)
            for label, cost in self._price(operator, arguments, result):
                self.costs[label] = self.costs[label].plus(cost)
        return result

    def _price(self, operator: Any, arguments: aten_prices.Arguments, result: Any) -> Priced:
        name, known = operator.overloadpacket.__name__, self._values.of
        if name in block_prices.OPERATORS:
            return block_prices.price(name, arguments, self._rates, known)
        if operator.namespace == "transformer_fp8":
            return our_prices.price(operator, arguments, result, self._card)
        if attention_prices.has_price(operator):
            return attention_prices.price(operator, arguments, result, self._rates, known)
        return aten_prices.price(operator, arguments, result, self._rates)

    def _note_allocations(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        # PyTorch keeps one Python object for a storage, for as long as the storage lives.
        storages = {tensor.untyped_storage() for tensor in outputs if tensor.is_meta}
        for storage in storages - {tensor.untyped_storage() for tensor in inputs}:
            self._live_bytes += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes()).atexit = False
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _free(self, size: int) -> None:
        self._live_bytes -= size


@contextlib.contextmanager
def _cuda_choices() -> Iterator[None]:
    """These operators choose their kernels by device, and on meta tensors would be unfused."""
    with torch_internals.temporary_library("aten") as library:
        library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        library.impl("dropout", _dropout, "AutogradMeta")
        yield


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    bias = None if attn_mask is None else attn_mask.detach()
    return torch_internals.cudnn_attention(query, key, value, bias, dropout_p, is_causal, scale)


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return input
    output, _ = torch.native_dropout(input, p, train)
    return output
