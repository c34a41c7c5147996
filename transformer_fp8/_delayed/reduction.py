"""Which place in a group's all-reduce buffer belongs to which layer."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core.extension import ops
from transformer_fp8._core.groups import buffer_device
from transformer_fp8._core.specs import ROLES
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._delayed.state import DelayedState

# The buffer has this many floats (192 KiB) on every rank, whatever layers the rank holds. So the
# ranks always agree on the collective's size, and it cannot hang.
CAPACITY = 16384 * ROLES
_LOCAL = -1  # the slot of a row that is not reduced


class Reduction:
    def __init__(self, members: list[DelayedState], group: Any) -> None:
        self._group = str(group.group_name)
        self._device = buffer_device(group, [s.pool.device for s in members if s.pool is not None])
        self._staged: list[Tensor] = []
        self._verdict: tuple[Tensor, Any] | None = None

        slots: dict[int, tuple[Tensor, list[int]]] = {}
        start = 0
        for state in members:
            count = state.products * ROLES
            if state.pool is not None:
                chunk, first = state.pool.chunks[state.place.chunk], state.place.first
                if id(chunk) not in slots:
                    slots[id(chunk)] = (chunk, [_LOCAL] * len(chunk))
                _, places = slots[id(chunk)]
                places[first : first + count] = range(start, start + count)
            start += count
        if start > CAPACITY:
            warn_once(f"only the first {CAPACITY // ROLES} layers of a group share their amax.")

        digest = hashlib.sha256(repr([(s.label, s.products) for s in members]).encode()).digest()
        # The fingerprint travels as two FP32 values, and each holds three bytes exactly.
        halves = [int.from_bytes(digest[at : at + 3], "little") for at in (0, 3)]
        self._fingerprint = self._send(halves, torch.float32)
        self._chunks = [chunk for chunk, _ in slots.values()]
        self._slots = [self._send(places, torch.int64) for _, places in slots.values()]

    def _send(self, values: list[int], dtype: torch.dtype) -> Tensor:
        """Through pinned memory, or the copy would wait for the stream."""
        pinned = self._device.type == "cuda"
        staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=pinned)
        self._staged.append(staged)  # a captured copy reads it at each replay
        return staged.to(self._device, non_blocking=True)

    def run(self) -> None:
        self._report()
        agreed = ops.reduce_amax(
            self._chunks, self._slots, self._fingerprint, CAPACITY, self._group
        )
        if not agreed.is_cuda:
            self._verdict = (agreed, None)
            self._report()
        elif self._verdict is None and not torch.cuda.is_current_stream_capturing():
            # Read a step or more late, so that the host never waits.
            copy = agreed.to("cpu", non_blocking=True)
            self._verdict = (copy, torch.cuda.current_stream(self._device).record_event())

    def _report(self) -> None:
        if self._verdict is None:
            return
        agreed, event = self._verdict
        if event is not None and (torch.cuda.is_current_stream_capturing() or not event.query()):
            return
        self._verdict = None
        if not agreed:
            warn_once(
                "the ranks of an fp8_group hold different layers, so each keeps its own scales. "
                "Training is still correct. To share them, pass a group whose ranks hold the same "
                "layers; to silence this, use DelayedScaling(reduce_amax=False)."
            )
