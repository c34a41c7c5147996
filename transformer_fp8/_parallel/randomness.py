"""Random numbers that differ between ranks which hold different parts of a tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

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


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


@torch.compiler.disable(reason="dropout on a rank's own part of a tensor reseeds the generator")
def drawn_apart(
    draw: Callable[[], Tensor],
    device: torch.device,
    place: tuple[int, ...],
    tracked: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> Tensor:
    """Calls `draw` with a stream that differs with `place`, and with the seed inside `tracked`.

    It starts from the host's generator. So no card is waited for, every kind of recomputation
    rewinds it, and the ranks' own generators stay in step.
    """
    generator = generator_of(device)
    with tracked():
        seed = generator.initial_seed()
    start = int(torch.randint(2**62, (), device="cpu"))
    outer = generator.get_state()
    generator.manual_seed(hash((start, seed, *place)) % 2**63)
    try:
        return draw()
    finally:
        generator.set_state(outer)


class CudaRNGStatesTracker:
    """Named streams of random numbers, so that ranks can draw different values where needed.

    The layers take a function that returns one, as `get_rng_state_tracker`. A stream covers both
    the CPU's generator and the current GPU's.
    """

    def __init__(self) -> None:
        self._states: dict[str, State] = {}

    def reset(self) -> None:
        """Forgets every stream."""
        self._states = {}

    def get_states(self) -> dict[str, State]:
        """Gives a dict from each stream's name to its present state, for `set_states`."""
        return dict(self._states)

    def set_states(self, states: dict[str, State]) -> None:
        """Replaces all the streams.

        Args:
            states: What `get_states` returned.
        """
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Starts a new stream.

        Args:
            name: A name that is not in use. The layers draw from `"model-parallel-rng"` by default.
            seed: The stream's seed.
        """
        if name in self._states:
            raise ValueError(f"the tracker already has a stream named {name!r}")
        self._states[name] = tuple(
            torch.Generator(generator.device).manual_seed(seed).get_state()
            for generator in _generators()
        )

    @contextlib.contextmanager
    def fork(self, name: str = _DEFAULT_NAME) -> Iterator[None]:
        """A context inside which PyTorch's random numbers come from one of the streams.

        Args:
            name: The name that the stream was given in `add`.
        """
        if name not in self._states:
            raise ValueError(f"the tracker has no stream named {name!r}. Call add({name!r}, seed).")
        outer = _swap(self._states[name])
        try:
            yield
        finally:
            self._states[name] = _swap(outer)
