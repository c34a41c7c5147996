"""`InferenceParams`: the key and value cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core import checks, options


class Step(NamedTuple):
    """For each sequence in the batch: its cache row, and its tokens before and in this step."""

    rows: list[int]
    past: list[int]
    new: list[int]

    @property
    def totals(self) -> list[int]:
        return [past + new for past, new in zip(self.past, self.new, strict=True)]


def on_device(integers: list[Any], device: torch.device) -> Tensor:
    """Through pinned memory, or the copy would wait for the stream."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return torch.tensor(integers, device=device)
    return torch.tensor(integers, device="cpu", pin_memory=True).to(device, non_blocking=True)


class InferenceParams:
    """Keys and values for decoding. Before each step call `pre_step({sequence id: new tokens})`.

    A sequence that a step leaves out is finished, and its room is reused. Without `pre_step`, set
    `sequence_len_offset` (and `batch_size_offset`) yourself, as before Transformer Engine 2.2.
    Memory is allocated on first use; the head sizes and `dtype`, if given, are checked then.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        *,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        **unsupported: Any,
    ) -> None:
        options.reject_unsupported("InferenceParams", unsupported)
        checks.check_sizes(max_batch_size=max_batch_size, max_sequence_length=max_sequence_length)
        checks.check_choice("qkv_format", qkv_format, ("bshd", "sbhd", "thd"))
        self.max_batch_size, self.max_sequence_length = max_batch_size, max_sequence_length
        self.max_ctx_len = max_ctx_len or max_sequence_length
        self._expected = {
            "num_heads_kv": num_heads_kv,
            "head_dim_k": head_dim_k,
            "head_dim_v": head_dim_v or head_dim_k,
            "dtype": dtype,
        }
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence, and keeps the memory."""
        self.sequence_len_offset = self.batch_size_offset = 0
        self._sequences: dict[int, tuple[int, int]] = {}
        self._step: Step | None = None

    def pre_step(self, step_dict: Mapping[int, int]) -> None:
        """Says, in batch order, which sequences the next call holds and how many tokens of each."""
        checks.check_sizes(
            0, **{f"the token count of sequence {id}": n for id, n in step_dict.items()}
        )
        known = {id: self._sequences[id] for id in step_dict if id in self._sequences}
        if len(step_dict) > self.max_batch_size:
            raise ValueError(
                f"{len(step_dict)} sequences exceed max_batch_size={self.max_batch_size}"
            )
        free = iter(sorted(set(range(self.max_batch_size)) - {row for row, _ in known.values()}))
        places = [known.get(id) or (next(free), 0) for id in step_dict]
        step = Step(
            [row for row, _ in places],
            [past for _, past in places],
            list(map(int, step_dict.values())),
        )
        self._step = self._checked(step)
        self._sequences = dict(
            zip(step_dict, zip(step.rows, step.totals, strict=True), strict=True)
        )

    def _checked(self, step: Step) -> Step:
        for what, used, limit in (
            ("max_batch_size", max(step.rows, default=0) + 1, self.max_batch_size),
            ("max_sequence_length", max(step.totals, default=0), self.max_sequence_length),
            ("max_ctx_len", max(step.new, default=0), self.max_ctx_len),
        ):
            if used > limit:
                raise ValueError(f"this step needs {what}={used}, but it is {limit}")
        return step

    def _current(self, batch: int | None = None, length: int | None = None) -> Step:
        """The step, checked against the padded input's size if there is one."""
        step = self._step
        if batch is None or length is None:
            if step is None:
                raise ValueError("thd input needs InferenceParams.pre_step")
            return step
        if step is None:
            rows = list(range(self.batch_size_offset, self.batch_size_offset + batch))
            return self._checked(Step(rows, [self.sequence_len_offset] * batch, [length] * batch))
        if len(step.new) != batch or max(step.new) > length:
            raise ValueError(
                f"pre_step announced {step.new} tokens, but the input has {batch} rows of {length}"
            )
        return step

    def _append(self, layer: int, step: Step, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores `[batch, new, heads, width]`, and returns rows that start with each sequence."""
        if layer not in self._tensors:
            found = (key.shape[2], key.shape[3], value.shape[3], key.dtype)
            for (name, expected), actual in zip(self._expected.items(), found, strict=True):
                if expected not in (None, actual):
                    raise ValueError(
                        f"InferenceParams has {name}={expected}, but the layer has {actual}"
                    )
            size = (self.max_batch_size, self.max_sequence_length)
            self._tensors[layer] = (
                key.new_zeros(*size, *key.shape[2:]),
                value.new_zeros(*size, *value.shape[2:]),
            )

        # Sequences in step with each other, in neighbouring rows, need neither a loop nor a copy.
        batch = len(step.rows)
        in_place = step.rows == list(range(step.rows[0], step.rows[0] + batch))
        rows: Any = slice(step.rows[0], step.rows[0] + batch)
        if not in_place:
            rows = on_device(step.rows, key.device)
        writes = list(zip(range(batch), step.rows, step.past, step.new, strict=True))
        if len({*zip(step.past, step.new, strict=True)}) == 1:
            writes = [(slice(None), rows, step.past[0], step.new[0])]  # type: ignore[list-item]
        for stored, fresh in zip(self._tensors[layer], (key, value), strict=True):
            for source, row, past, new in writes:
                stored[row, past : past + new] = fresh[source, :new].detach()
        length = self.max_sequence_length if in_place else max(step.totals)
        keys, values = (stored[rows, :length] for stored in self._tensors[layer])
        return keys, values
