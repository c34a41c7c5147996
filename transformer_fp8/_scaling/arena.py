"""Memory for delayed state, so that one kernel updates every layer.

Layers that share a device, recipe and group share a pool. A pool grows by chunks that never move,
which keeps CUDA graphs valid. A layer sees its rows through windows with a storage and a version
counter of their own: plain views would make torch.compile treat all layers as aliases.
"""

from __future__ import annotations

import weakref
from collections import defaultdict

import torch
from torch import Tensor

from transformer_fp8 import _plan
from transformer_fp8._extension import ops
from transformer_fp8._scaling.history import te_history
from transformer_fp8.recipe import DelayedScaling

_FIRST_CHUNK_ROWS = 256 * _plan.OPERANDS


def window(owner: Tensor, first: int, count: int) -> Tensor:
    """Elements of `owner`'s storage, as a flat tensor that keeps that storage alive."""
    size = owner.element_size()
    return owner.new_empty(0).set_(owner.untyped_storage()[first * size : (first + count) * size])


class Pool:
    def __init__(self, device: torch.device, recipe: DelayedScaling, group: str | None) -> None:
        self.device, self.recipe, self.group = device, recipe, group
        self.chunks: list[Tensor] = []  # the part of each that has been handed out
        self._newest: Tensor | None = None
        self._free: dict[int, list[tuple[int, int]]] = defaultdict(list)
        # Whole records, so that every row starts on a 16-byte boundary.
        self._stride = _plan.RECORD_SIZE * (1 - recipe.amax_history_len // -_plan.RECORD_SIZE)

    def take(self, count: int) -> tuple[Tensor, tuple[int, int]]:
        """Rows, and their chunk and place. They come back when nothing refers to them any more."""
        free = self._free[count]
        place = free.pop() if free else self._grow(count)
        rows = window(self.chunks[place[0]], place[1] * self._stride, count * self._stride)
        weakref.finalize(rows.untyped_storage(), free.append, place)
        return rows.view(count, -1)[:, : _plan.RECORD_SIZE + self.recipe.amax_history_len], place

    def _grow(self, count: int) -> tuple[int, int]:
        if self._newest is None or len(self.chunks[-1]) + count > len(self._newest):
            shape = (_FIRST_CHUNK_ROWS * 4 ** len(self.chunks), self._stride)
            self._newest = torch.empty(shape, dtype=torch.float32, device=self.device)
            self.chunks.append(self._newest[:0])
        first = len(self.chunks[-1])
        self.chunks[-1] = self._newest[: first + count]
        self.chunks[-1][first:].zero_()
        return len(self.chunks) - 1, first

    def update(self) -> None:
        recipe = self.recipe
        formats = [_plan.rule(recipe._fields, role)[0] for role in (_plan.INPUT, _plan.GRAD_OUTPUT)]
        most_recent = recipe.amax_compute_algo == "most_recent"
        for chunk in self.chunks:
            chosen = self._ask_callables(chunk)
            ops.update_scales(
                chunk, recipe.amax_history_len, *formats, recipe.margin, most_recent, *chosen
            )

    def _ask_callables(self, chunk: Tensor) -> tuple[Tensor | None, Tensor | None]:
        recipe = self.recipe
        algo, scaler = recipe.amax_compute_algo, recipe.scaling_factor_compute_algo
        if not callable(algo) and scaler is None:
            return None, None
        history = te_history(chunk[:, : _plan.RECORD_SIZE + recipe.amax_history_len])
        if callable(algo):
            amax = _one_per_column(algo(history), history[0], "amax_compute_algo")
        else:
            amax = history.amax(0) if algo == "max" else history[0]
        if scaler is None:
            return amax, None
        scale = chunk[:, _plan.SCALE].clone()
        limits = recipe.fp8_format.value
        for role, fp8_max in enumerate((limits.max_fwd, limits.max_fwd, limits.max_bwd)):
            old = scale[role :: _plan.OPERANDS]
            new = scaler(amax[role :: _plan.OPERANDS], old.clone(), fp8_max, recipe)
            old.copy_(_one_per_column(new, old, "scaling_factor_compute_algo"))
        return amax, scale


def _one_per_column(result: object, like: Tensor, name: str) -> Tensor:
    if not isinstance(result, Tensor) or result.numel() != like.numel():
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
        raise ValueError(
            f"{name} must return one value for each of {len(like)} columns, not {found}"
        )
    return result.reshape(-1).to(like)


_pools: weakref.WeakValueDictionary[tuple[object, ...], Pool] = weakref.WeakValueDictionary()


def pool_for(device: torch.device, recipe: DelayedScaling, group: str | None) -> Pool:
    return _pools.setdefault((device, recipe, group), Pool(device, recipe, group))


def pools() -> list[Pool]:
    return list(_pools.values())
