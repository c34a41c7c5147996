"""`InferenceParams`: the key and value cache."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_fp8._core import checks, options
from transformer_fp8._core.attributes import derived
from transformer_fp8._core.devices import working_device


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


class CacheManager(NamedTuple):
    """The tensors of an `InferenceParams`, as its `cache_manager` gives them.

    Attributes:
        cache: Maps a layer's number to its keys and values, each of shape
            `[batch, tokens, heads, width]`. Beam search may replace them.
    """

    cache: dict[int, tuple[Tensor, Tensor]]


class InferenceParams:
    """A cache of self-attention's keys and values, for generating a token at a time.

    Pass one cache to all layers, as `inference_params`, and call `pre_step` before each step.
    Without `pre_step`, set the attribute `sequence_len_offset` to the number of cached tokens
    yourself, and `batch_size_offset` to the first row in use, as before Transformer Engine 2.2.

    A layer's memory is allocated on first use. The head sizes and `dtype` are optional, and are
    checked against the layer then.

    Args:
        max_batch_size: The most sequences that the cache can hold at once.
        max_sequence_length: The most tokens that a sequence can have, its prompt included.
        num_heads_kv: The number of key and value heads on this rank.
        head_dim_k: The width of a key head.
        dtype: The dtype of the keys and values.
        head_dim_v: The width of a value head. The default is `head_dim_k`.
        max_ctx_len: The most tokens that one step may add to a sequence. The default is
            `max_sequence_length`.
        qkv_format: `"bshd"`, `"sbhd"` or `"thd"`. It has no effect, since each layer uses its own
            layout.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
    """

    is_paged = False
    num_heads_kv = derived(lambda cache: cache._expected["num_heads_kv"])
    head_dim_k = derived(lambda cache: cache._expected["head_dim_k"])
    head_dim_v = derived(lambda cache: cache._expected["head_dim_v"])
    dtype = derived(lambda cache: cache._expected["dtype"])
    batch_size = derived(lambda cache: len(cache._sequences))
    cache_manager = derived(lambda cache: CacheManager(cache._tensors))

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
        self._sequences: dict[int, tuple[int, int]] = {}  # each one's row and length, by its id
        self._step: Step | None = None

    def pre_step(self, step_dict: Mapping[int, int]) -> None:
        """Announces the sequences and the new tokens of the next step.

        Args:
            step_dict: Maps each sequence's id to its number of new tokens, in the order of the
                batch. A new id starts a sequence. One that is left out is finished, and its room is
                reused.
        """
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

    @derived
    def sequences(self) -> Mapping[int, int]:
        """Each sequence's length, with the tokens of the latest `pre_step`."""
        return MappingProxyType({id: length for id, (_, length) in self._sequences.items()})

    @derived
    def sequences_pre_step(self) -> Mapping[int, int]:
        """Each sequence's length, without the tokens of the latest `pre_step`."""
        past = self._step.past if self._step else []
        return MappingProxyType(dict(zip(self._sequences, past, strict=True)))

    def get_seqlens_pre_step(self) -> Tensor:
        """Gives the sequences' lengths before this step, for `apply_rotary_pos_emb`.

        Returns:
            An int32 tensor of `max_batch_size` entries, in the order of the batch and then zeros.
        """
        return self._for_each_row(list(self.sequences_pre_step.values()))

    @derived
    def cu_seqlens_q(self) -> Tensor:
        """The running total of the step's new tokens, with `max_batch_size + 1` entries."""
        return self._running_total(self._step.new if self._step else [])

    @derived
    def cu_seqlens_kv(self) -> Tensor:
        """The running total of the whole sequences' lengths, with `max_batch_size + 1` entries."""
        return self._running_total(list(self.sequences.values()))

    def _running_total(self, counts: list[int]) -> Tensor:
        rows = counts + [0] * (self.max_batch_size - len(counts))
        return self._for_each_row([0, *itertools.accumulate(rows)])

    def _for_each_row(self, integers: list[int]) -> Tensor:
        devices = (keys.device for keys, _ in self._tensors.values())
        padding = [0] * (self.max_batch_size - len(integers))
        return on_device(integers + padding, next(devices, working_device())).int()

    def allocate_memory(self, layer_number: int) -> None:
        """Allocates a layer's keys and values now, instead of on first use.

        The cache must have been given `num_heads_kv`, `head_dim_k` and `dtype`.

        Args:
            layer_number: The `layer_number` that the layer was built with.
        """
        if absent := [name for name, value in self._expected.items() if value is None]:
            raise ValueError(f"allocate_memory needs InferenceParams to be given {absent[0]}")
        size = (self.max_batch_size, self.max_sequence_length, self.num_heads_kv)
        like: Any = {"dtype": self.dtype, "device": working_device()}
        self._tensors[layer_number] = (
            torch.zeros(*size, self.head_dim_k, **like),
            torch.zeros(*size, self.head_dim_v, **like),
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
        found = (key.shape[2], key.shape[3], value.shape[3], key.dtype)
        for (name, expected), actual in zip(self._expected.items(), found, strict=True):
            if expected not in (None, actual):
                raise ValueError(
                    f"InferenceParams has {name}={expected}, but the layer has {actual}"
                )
        if layer not in self._tensors:
            size = (self.max_batch_size, self.max_sequence_length)
            self._tensors[layer] = (
                key.new_zeros(*size, *key.shape[2:]),
                value.new_zeros(*size, *value.shape[2:]),
            )
        elif self._tensors[layer][0].device != key.device:  # allocate_memory had to guess
            keys, values = self._tensors[layer]
            self._tensors[layer] = keys.to(key.device), values.to(key.device)

        # Sequences in step with each other, in neighbouring rows, need neither a loop nor a copy.
        batch = len(step.rows)
        in_place = step.rows == list(range(step.rows[0], step.rows[0] + batch))
        rows: Any = slice(step.rows[0], step.rows[0] + batch)
        if not in_place:
            rows = on_device(step.rows, key.device)
        writes = list(zip(range(batch), step.rows, step.past, step.new, strict=True))
        if len(set(step.past)) == 1 and len(set(step.new)) == 1:
            writes = [(slice(None), rows, step.past[0], step.new[0])]  # type: ignore[list-item]
        for stored, fresh in zip(self._tensors[layer], (key, value), strict=True):
            for source, row, past, new in writes:
                stored[row, past : past + new] = fresh[source, :new].detach()
        length = self.max_sequence_length if in_place else max(step.totals)
        keys, values = (stored[rows, :length] for stored in self._tensors[layer])
        return keys, values
