"""What is kept of an ordinary weight's cast from one call to the next: all, or the scale."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from transformer_fp8._core import codec, steps, torch_internals
from transformer_fp8._core.specs import (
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


class CastCache:
    """Casts that outlive a call: between microbatches, or for as long as somebody holds them."""

    def __init__(self) -> None:
        self._casts: dict[int, tuple[object, CastWeight]] = {}
        self.holders = 0

    def get(
        self, call: Call, parts: list[Tensor], index: int, refresh: bool, for_backward: bool = True
    ) -> CastWeight | None:
        if torch.compiler.is_compiling() or call.plan.forward is Precision.HIGH:
            return None
        contents = [(part.data_ptr(), torch_internals.version(part)) for part in parts]
        stamp = (call.plan.encoded, call.recording, for_backward, contents)
        old_stamp, cast = self._casts.get(index, (None, None))
        if refresh or old_stamp != stamp:
            stored = call.records[index * ROLES + Role.WEIGHT] if call.records else None
            with torch.inference_mode(False):
                cast = codec.cast_weight(
                    [part.detach().flatten(0, -2) for part in parts],
                    call.plan.weight,
                    stored,
                    record_amax=call.recording is not Recording.OFF,
                )
            if not for_backward:  # the operator wants both layouts, but will not read the second
                cast = CastWeight(cast.forward, cast.forward)
            self._casts[index] = (stamp, cast)
            _filled.add(self)
            steps.after_each_step(_clear_all)
        return cast

    def clear(self) -> None:
        self._casts.clear()


_filled: weakref.WeakSet[CastCache] = weakref.WeakSet()


def _clear_all(_: torch.optim.Optimizer) -> None:
    """Fused optimizers, and those with master copies, change a weight but not its version."""
    for cache in list(_filled):
        cache.clear()
        _filled.discard(cache)
