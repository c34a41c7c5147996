"""Random numbers that differ between the ranks of a tensor-parallel group."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

_DEFAULT_NAME = "model-parallel-rng"
State = tuple[Tensor, ...]


def _generators() -> list[torch.Generator]:
    """The host's, and the current card's."""
    if not torch.cuda.is_available():
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def _swap(state: State) -> State:
    old = tuple(generator.get_state() for generator in _generators())
    for generator, new in zip(_generators(), state, strict=True):
        generator.set_state(new)
    return old


class CudaRNGStatesTracker:
    """Named streams of random numbers, with Transformer Engine's methods. It serves a CPU too."""

    def __init__(self) -> None:
        self._states: dict[str, State] = {}

    def reset(self) -> None:
        self._states = {}

    def get_states(self) -> dict[str, State]:
        return dict(self._states)

    def set_states(self, states: dict[str, State]) -> None:
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self._states:
            raise ValueError(f"the tracker already has a stream named {name!r}")
        self._states[name] = tuple(
            torch.Generator(generator.device).manual_seed(seed).get_state()
            for generator in _generators()
        )

    @contextlib.contextmanager
    def fork(self, name: str = _DEFAULT_NAME) -> Iterator[None]:
        """Inside it, random numbers come from the named stream."""
        if name not in self._states:
            raise ValueError(f"the tracker has no stream named {name!r}. Call add({name!r}, seed).")
        outer = _swap(self._states[name])
        try:
            yield
        finally:
            self._states[name] = _swap(outer)
