"""The layer and the loop of Transformer Engine's getting-started guide."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import transformer_fp8 as te
from transformer_fp8._bench import rivals
from transformer_fp8._bench.harness import Case, Machine, Rival, Work
from transformer_fp8._bench.layers import shapes, transformer_layer_of
from transformer_fp8._estimate.lone_layers import CausalLayer

_HEAD_WIDTH = 128
_HISTORY = 16


def published(machine: Machine) -> Iterator[Case]:
    """The input needs no gradient, the loss is a sum, and the weights' gradients pile up."""
    (shape,) = shapes(machine, [(256, 2, 1024, 4096)], [(2048, 8, 4096, 16384)])
    length, batch, hidden, ffn = shape
    sizes = hidden, ffn, max(1, hidden // _HEAD_WIDTH)
    input = torch.rand(length, batch, hidden, dtype=machine.dtype)

    def loop(layer: Any, autocast: Callable[[], Any], updates: bool = False) -> Work:
        layer.to(machine.dtype)

        def run() -> None:
            with autocast():
                loss = layer(input).sum()
            loss.backward()
            if updates:
                te.update_scales()

        return run

    def in_fp8(library: Any, recipe: object, updates: bool = False) -> Work:
        autocast = partial(library.fp8_autocast, fp8_recipe=recipe)
        return loop(transformer_layer_of(*sizes, library), autocast, updates)

    def transformer_engine() -> Work:
        library = importlib.import_module("transformer_engine.pytorch")
        recipes = importlib.import_module("transformer_engine.common.recipe")
        return in_fp8(library, recipes.DelayedScaling(amax_history_len=_HISTORY))

    delayed = partial(in_fp8, te, te.DelayedScaling(amax_history_len=_HISTORY))
    baseline = {"baseline": Rival(lambda: loop(CausalLayer(*sizes), contextlib.nullcontext))}
    others = {}
    if rivals.installed("transformer_engine") and not machine.is_cpu:
        others["Transformer Engine"] = Rival(transformer_engine, foreign=True)
    title = f"{batch} x {length} tokens, hidden {hidden}, MLP {ffn}"
    flops = 6 * length * batch * hidden * (4 * hidden + 2 * ffn + length)

    # Until its first update, a delayed cast measures before it writes.
    field = {
        "current": Rival(partial(in_fp8, te, te.Float8CurrentScaling())),
        "delayed": Rival(delayed, priced_as="current"),
    }
    yield Case(f"no optimizer, {title}", baseline | field | others, flops)
    # A case of its own, since an update reaches every layer in the process.
    field = {"delayed": Rival(partial(delayed, updates=True))}
    yield Case(f"with update_scales(), {title}", baseline | field | others, flops)
