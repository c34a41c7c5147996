"""What the modules that take `tp_group` share. The collectives are in csrc/layers/parallel.cpp."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from transformer_fp8._core import checks, codec, torch_internals
from transformer_fp8._core.extension import ops
from transformer_fp8._core.groups import find_group, group_name
from transformer_fp8._core.specs import Split
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._parallel import optimizers, randomness
from transformer_fp8._parallel.shards import Cut, Shard, copy_from_whole, part_from

GetTracker = Callable[[], Any]
SPLITS = {None: Split.NONE, "column": Split.COLUMN, "row": Split.ROW}


class TensorParallel(nn.Module):
    # Class-level defaults: a converted or unpickled module never ran our __init__.
    tp_size = 1
    sequence_parallel = False
    parallel_mode: str | None = None
    get_rng_state_tracker: GetTracker | None = None
    rng_tracker_name: str | None = None
    _tp_group: str | None = None
    _tp_rank = 0
    _parallel: tuple[Any, ...] = ()  # the operators' last arguments

    def _join(
        self,
        tp_group: Any,
        tp_size: int,
        parallel_mode: str | None,
        sequence_parallel: bool | None,
        get_rng_state_tracker: GetTracker | None = None,
    ) -> None:
        checks.check_sizes(tp_size=tp_size)
        checks.check_choice("parallel_mode", parallel_mode, SPLITS)
        if get_rng_state_tracker is not None and not callable(get_rng_state_tracker):
            raise TypeError(
                f"get_rng_state_tracker must be a function, not {get_rng_state_tracker!r}"
            )
        self._tp_group = group_name(tp_group, "tp_group")
        if tp_group is not None:
            if tp_size not in (1, tp_group.size()):
                raise ValueError(f"tp_size={tp_size}, but tp_group has {tp_group.size()} ranks")
            tp_size, self._tp_rank = tp_group.size(), tp_group.rank()
        elif torch_internals.live_groups():
            self._tp_rank = dist.get_rank() % tp_size
        self.tp_size, self.parallel_mode = tp_size, parallel_mode
        self.sequence_parallel = bool(sequence_parallel) and tp_size > 1
        self.get_rng_state_tracker = get_rng_state_tracker
        self._encode()

    def _join_as_pair(
        self,
        tp_group: Any,
        tp_size: int,
        set_parallel_mode: bool,
        sequence_parallel: bool | None,
        get_rng_state_tracker: GetTracker | None,
    ) -> None:
        """For a module that splits one product by columns and the next by rows."""
        mode = "column" if set_parallel_mode else None
        self._join(tp_group, tp_size, mode, sequence_parallel, get_rng_state_tracker)
        if self.tp_size > 1 and not set_parallel_mode:
            raise ValueError(
                f"{type(self).__name__} on {self.tp_size} ranks needs set_parallel_mode=True"
            )

    def _encode(self) -> None:
        if self.tp_size > 1 and (self.parallel_mode or self.sequence_parallel):
            split = SPLITS[self.parallel_mode]
            self._parallel = codec.parallel_arguments(
                self._tp_group, self.tp_size, self._tp_rank, split, self.sequence_parallel
            )

    def _passed_on(self) -> dict[str, Any]:
        """The same options, for a child."""
        names = ("tp_group", "tp_size", "sequence_parallel", "get_rng_state_tracker")
        return {name: getattr(self, name) for name in names}

    def _parallel_repr(self) -> str:
        if not self._parallel:
            return ""
        split = f"parallel_mode={self.parallel_mode!r}, sequence_parallel={self.sequence_parallel}"
        return f", tp_size={self.tp_size}, {split}"

    @property
    def tp_group(self) -> Any:
        """The process group for tensor parallelism, or None."""
        return None if self._tp_group is None else find_group(self._tp_group)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives this layer, and the layers inside it, their group for tensor parallelism.

        Args:
            tp_group: A process group with as many ranks as the `tp_size` that the layer was built
                with.
        """
        name = group_name(tp_group, "tp_group")
        members = [module for module in self.modules() if isinstance(module, TensorParallel)]
        if tp_group is not None and tp_group.size() != self.tp_size:
            raise ValueError(
                f"tp_group has {tp_group.size()} ranks, but this {type(self).__name__} was built "
                f"with tp_size={self.tp_size}. Build it with tp_size={tp_group.size()}."
            )
        for module in (member for member in members if member.tp_size == self.tp_size):
            rank = module._tp_rank if tp_group is None else tp_group.rank()
            if rank != module._tp_rank and module._cuts() and module.get_rng_state_tracker is None:
                warn_once(
                    f"this process is rank {rank} of its tp_group, but holds the weights of rank "
                    f"{module._tp_rank}. Load weights now, or pass tp_group when building layers."
                )
            module._tp_group, module._tp_rank = name, rank
            module._encode()

    def _share(self, name: str, whole: int) -> int:
        if whole % self.tp_size:
            raise ValueError(f"{name} ({whole}) must be a multiple of tp_size ({self.tp_size})")
        return whole // self.tp_size

    def _summing_gradient(self, parameter: Tensor) -> Tensor:
        """For a parameter that each rank holds whole, and applies to its own tokens or heads."""
        if self._tp_group is None:
            raise RuntimeError(
                f"a layer with tp_size={self.tp_size} needs its group: pass tp_group, or call "
                "set_tensor_parallel_group"
            )
        summed: Tensor = ops.sum_gradient.default(parameter, self._tp_group)
        return summed

    def _all_tokens(self, own: Tensor) -> Tensor:
        """A tensor with the leading axes of `own`, once sequence parallelism has gathered it."""
        if not self.sequence_parallel:
            return own
        return own.new_empty(len(own) * self.tp_size, *own.shape[1:-1], 0)

    def _own_tokens(self, whole: Tensor | None) -> Tensor | None:
        """Of a tensor that has an entry for each token, those that sequence parallelism leaves."""
        if whole is None or not self.sequence_parallel:
            return whole
        return whole.chunk(self.tp_size)[self._tp_rank]

    def _tracked(self) -> contextlib.AbstractContextManager[Any]:
        """Inside it, random numbers come from the tracker, if there is one."""
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        name = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
        fork: contextlib.AbstractContextManager[Any] = self.get_rng_state_tracker().fork(*name)
        return fork

    def _uses_tracker(self) -> bool:
        """Whether one serves the weights' device. Megatron's leaves the host's generator alone."""
        if self.get_rng_state_tracker is None:
            return False
        generator = randomness.generator_of(next(self.parameters()).device)
        outer = generator.get_state()
        with self._tracked():
            return not torch.equal(generator.get_state(), outer)

    def _check_apart(self, ranks: Iterable[int], name: str) -> None:
        """For a group whose ranks are taken to hold the same part of the weights."""
        if self._tp_group is None:
            return
        shared = sorted(set(ranks) & set(dist.get_process_group_ranks(self.tp_group)))
        if len(shared) > 1:
            raise ValueError(
                f"ranks {shared} share both the tp_group and {name}, but hold different parts of "
                "the weights. Take the two groups from different axes of a device mesh."
            )

    # Split parameters

    def _split_axes(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        """For each of its own parameters that is split: the axis, and the sections of the part."""
        return {}

    def _cuts(self) -> dict[str, Cut]:
        size = self.tp_size
        if size == 1:
            return {}
        return {
            name: Cut(axis, tuple(n * size for n in sections), size, self._tp_rank, self._tp_group)
            for name, (axis, sections) in self._split_axes().items()
            if getattr(self, name) is not None
        }

    def _mark_split_parameters(self) -> None:
        """With Megatron's attributes, as Transformer Engine does."""
        for name, cut in self._cuts().items():
            marks = {
                "tensor_model_parallel": True,
                "partition_dim": cut.axis,
                "partition_stride": 1,
            }
            vars(getattr(self, name)).update(marks)
            optimizers.watch(self)

    @contextlib.contextmanager
    def _initialising(self) -> Iterator[None]:
        """Without a tracker, weights are drawn whole and then cut, so that one seed gives the same
        model on any number of ranks."""
        cuts = self._cuts()
        self._mark_split_parameters()  # FSDP2 replaces parameters, which loses their marks
        # Weights that are not split must be drawn alike on all ranks.
        if (cuts or self.tp_size == 1) and self._uses_tracker():
            with self._tracked():
                yield
            return
        parts: dict[str, Any] = {name: self._parameters[name] for name in cuts}
        try:
            for name, part in parts.items():
                whole = torch.empty(
                    cuts[name].whole_shape(part), dtype=part.dtype, device=part.device
                )
                self._parameters[name] = nn.Parameter(whole)
            yield
            with torch.no_grad():
                for name, part in parts.items():
                    copy_from_whole(part, cuts[name], getattr(self, name))
        finally:
            self._parameters.update(parts)

    def __getstate__(self) -> dict[str, Any]:
        """The operators' arguments may change, so no pickle holds them."""
        return {key: value for key, value in super().__getstate__().items() if key != "_parallel"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._encode()
        self._mark_split_parameters()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        for name, cut in self._cuts().items():
            destination[prefix + name] = Shard(destination[prefix + name], cut)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        for name, cut in self._cuts().items():
            if (key := prefix + name) in state_dict:
                state_dict[key] = part_from(state_dict[key], getattr(self, name), cut, key)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._mark_split_parameters()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._mark_split_parameters()
        return self


def is_split(module: object) -> bool:
    """Whether the module holds only its rank's part of a weight."""
    return isinstance(module, TensorParallel) and bool(module._cuts())


def check_whole(model: nn.Module, user: str) -> None:
    for name, module in model.named_modules():
        if isinstance(module, TensorParallel) and module._parallel:
            raise ValueError(
                f"{name or 'the model'} is spread over {module.tp_size} ranks, and {user} needs "
                "whole layers. Load its checkpoint into a model that has no tp_group."
            )
