"""Which place in a group's all-reduce buffer belongs to which layer."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from transformer_fp8._extension import ops
from transformer_fp8._plan import OPERANDS
from transformer_fp8._scaling.groups import buffer_device
from transformer_fp8._warnings import warn_once

if TYPE_CHECKING:
    from transformer_fp8._scaling.layer import Scaling

# The same on every rank whatever it holds, so that the collective cannot hang. 192 KiB.
CAPACITY = 16384 * OPERANDS


def _send(values: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Through pinned memory, or the copy would wait for the stream."""
    staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)


class Reduction:
    def __init__(self) -> None:
        self.version = -1
        self._verdict: tuple[Tensor, Any] | None = None

    def lay_out(self, members: list[Scaling], group: Any, version: int) -> None:
        device = buffer_device(group)
        slots: dict[int, tuple[Tensor, list[int]]] = {}
        start = 0
        for scaling in members:
            count = scaling.products * OPERANDS
            if scaling.pool is not None:
                chunk, first = scaling.pool.chunks[scaling.place[0]], scaling.place[1]
                places = slots.setdefault(id(chunk), (chunk, [-1] * len(chunk)))[1]
                places[first : first + count] = range(start, start + count)
            start += count
        if start > CAPACITY:
            warn_once(f"only the first {CAPACITY // OPERANDS} layers of a group share their amax.")

        digest = hashlib.sha256(repr([(s.label, s.products) for s in members]).encode()).digest()
        # 24 bits are exact in a float.
        halves = [int.from_bytes(digest[at : at + 3], "little") for at in (0, 3)]
        self._fingerprint = _send(halves, torch.float32, device)
        self._chunks = [chunk for chunk, _ in slots.values()]
        self._slots = [_send(places, torch.int64, device) for _, places in slots.values()]
        self.version = version

    def run(self, group: Any) -> None:
        self._report()
        agreed = ops.reduce_amax(
            self._chunks, self._slots, self._fingerprint, CAPACITY, group.group_name
        )
        if not agreed.is_cuda:
            self._verdict = (agreed, None)
            self._report()
        elif self._verdict is None and not torch.cuda.is_current_stream_capturing():
            # Read a step or more late, so that the host never waits.
            copy = agreed.to("cpu", non_blocking=True)
            self._verdict = (copy, torch.cuda.current_stream().record_event())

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
