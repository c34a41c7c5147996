"""The one list of delayed states in this process, and what is known about them as a whole."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Generic, NamedTuple, TypeVar

from transformer_fp8.recipe import DelayedScaling

State = TypeVar("State")


class Binding(NamedTuple):
    recipe: DelayedScaling
    group: str | None


class Registry(Generic[State]):
    def __init__(self) -> None:
        # In order of construction, which is how ranks agree on which layer is which.
        self._states: weakref.WeakValueDictionary[int, State] = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        # An update is planned once and reused, until one of these two counters changes.
        self.layout_version = 0  # which states there are, and where
        self.ownership_version = 0  # which optimizer updates which
        # The latest training context in which no layer ran. On other ranks some may have.
        self.idle_context: Binding | None = None

        # Both outlive their layers. Otherwise the timing of garbage collection could decide whether
        # a rank joins a collective.
        self.used_groups: weakref.WeakSet[Any] = weakref.WeakSet()
        # For each group, the layers that have trained though no optimizer is known to hold them.
        self.unclaimed: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()

    def add(self, state: State) -> int:
        serial = next(self._serials)
        self._states[serial] = state
        weakref.finalize(state, self.layout_changed).atexit = False
        self.ownership_changed()
        return serial

    def remove(self, serial: int) -> None:
        self._states.pop(serial, None)
        self.claim(serial)
        self.layout_changed()

    def states(self) -> list[State]:
        return list(self._states.values())

    def layout_changed(self) -> None:
        self.layout_version += 1

    def ownership_changed(self) -> None:
        self.ownership_version += 1

    def note_idle_context(self, binding: Binding) -> None:
        if binding != self.idle_context:
            self.idle_context = binding
            self.layout_changed()

    def note_unclaimed(self, serial: int, group: Any) -> None:
        serials = self.unclaimed.setdefault(group, set())
        if serial not in serials:
            serials.add(serial)
            self.ownership_changed()

    def claim(self, serial: int) -> None:
        for serials in self.unclaimed.values():
            serials.discard(serial)
        self.ownership_changed()
