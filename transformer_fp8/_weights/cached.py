"""What is kept of an ordinary weight's cast from one call to the next: all, or the scale."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer_fp8._core import codec, steps, torch_internals
from transformer_fp8._core.specs import (
    ALIGNMENT,
    ROLES,
    CastWeight,
    Grain,
    Precision,
    Recording,
    Role,
    ScaleSource,
)
from transformer_fp8._precision.layer import Call


class ScaleHints:
    """For weights that are not trained, whose cast then needs no pass to find the scale.

    The cast checks a hint against what it reads, so a stale one costs time and changes no bit.
    """

    def __init__(self) -> None:
        self._hints: dict[int, tuple[object, Tensor]] = {}

    def get(self, call: Call, parts: list[Tensor], index: int) -> Tensor | None:
        spec = call.plan.weight
        if (
            spec.grain is not Grain.TENSOR
            or spec.source is not ScaleSource.MEASURED
            or call.plan.forward is Precision.HIGH
            or torch.compiler.is_compiling()
            or torch_internals.making_fake_tensors()
        ):
            return None
        stamp = (spec, parts[0].device, [torch_internals.version(part) for part in parts])
        old_stamp, hint = self._hints.get(index, (None, None))
        if old_stamp != stamp:
            # Selective checkpointing expects a recomputation to run the same operators again.
            with torch.inference_mode(False), torch_internals.outside_dispatch_modes():
                hint = codec.measure([part.detach() for part in parts], spec)
            self._hints[index] = (stamp, hint)
        return hint


class _Kept(NamedTuple):
    stamp: object
    cast: CastWeight
    owners: list[weakref.ref[Tensor]]  # a new tensor may have an old one's address and version


class CastCache:
    """Casts that outlive a call: between microbatches, or for as long as somebody holds them."""

    def __init__(self) -> None:
        self._casts: dict[int, _Kept] = {}
        self.holders = 0

    def get(self, call: Call, parts: list[Tensor], index: int, refresh: bool) -> CastWeight | None:
        """Both layouts, between microbatches."""
        if torch.compiler.is_compiling() or call.plan.forward is Precision.HIGH:
            return None
        stamp, kept = _stamp(call, parts), self._casts.get(index)
        if refresh or kept is None or kept.owners or kept.stamp != stamp:
            kept = self._keep(index, _Kept(stamp, _cast(call, parts, index), []))
        return kept.cast

    def held(
        self, call: Call, weights: list[Tensor], parts: list[Tensor], index: int, grouped: bool
    ) -> CastWeight | None:
        """The forward layout alone. `parts` are the layer's `weights`, with rows as outputs."""
        if torch.compiler.is_compiling() or call.plan.forward is Precision.HIGH:
            return None
        # A write to any other tensor, such as a parametrization's result, could go unnoticed.
        if any(type(weight) is not nn.Parameter or weight.is_inference() for weight in weights):
            return None
        stamp, kept = _stamp(call, parts), self._casts.get(index)
        owners = [] if kept is None else [id(owner()) for owner in kept.owners]
        if kept is None or kept.stamp != stamp or owners != [id(weight) for weight in weights]:
            matrices = [_joined(part) for part in parts] if grouped else parts
            forward = _cast(call, matrices, index).forward
            # The operator wants both layouts, but with no backward pass it reads only the first.
            cast = CastWeight(forward, forward)
            kept = self._keep(index, _Kept(stamp, cast, [weakref.ref(w) for w in weights]))
        return kept.cast

    def _keep(self, index: int, kept: _Kept) -> _Kept:
        self._casts[index] = kept
        _filled.add(self)
        steps.after_each_step(_clear_all)
        return kept

    def clear(self) -> None:
        self._casts.clear()


def _stamp(call: Call, parts: list[Tensor]) -> object:
    contents = [(part.data_ptr(), torch_internals.version(part)) for part in parts]
    return call.plan.encoded, call.recording, contents


def _cast(call: Call, parts: list[Tensor], index: int) -> CastWeight:
    stored = call.records[index * ROLES + Role.WEIGHT] if call.records else None
    with torch.inference_mode(False):
        return codec.cast_weight(
            [part.detach() for part in parts],
            call.plan.weight,
            stored,
            record_amax=call.recording is not Recording.OFF,
        )


def _joined(part: Tensor) -> Tensor:
    """One expert or a stack of them, padded and joined as in csrc/layers/stack.cpp."""
    is_flipped = part.dim() > 2 and part.stride(1) == 1 and part.stride(2) > 1
    stored = part.mT if is_flipped else part
    if padding := -stored.shape[-2] % ALIGNMENT:
        stored = F.pad(stored, (0, 0, 0, padding))
    return stored.flatten(0, -2).t() if is_flipped else stored.flatten(0, -2)


_filled: weakref.WeakSet[CastCache] = weakref.WeakSet()


def _clear_all(_: torch.optim.Optimizer) -> None:
    """Fused optimizers, and those with master copies, change a weight but not its version."""
    for cache in list(_filled):
        cache.clear()
        _filled.discard(cache)
