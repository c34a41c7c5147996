"""Which setting a call had, when it is made again during backward.

Recomputation runs outside the user's `with` block, perhaps on another thread. So a layer logs its
calls by the number of the next autograd node, and the node being run says which of them is meant.
There are three kinds of call:

- Reentrant: it was made inside an `autograd.Function`, whose node is older than the call.
- By hooks: it was made under `saved_tensors_hooks`, and a younger node asks for what it saved.
- Any other, which a younger `autograd.Function` may repeat, as reversible networks do. These count
  only if there is no better match, since evaluation on another thread makes them too.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from transformer_fp8._core import torch_internals
from transformer_fp8._core.extension import native
from transformer_fp8._precision.regions import Region, Setting

_LOGGED_RUNS, _LOGGED_OTHER_RUNS = 1024, 64
_LOGGED_THREADS = 16
WAY_OUT = "Use transformer_fp8.checkpoint, or enter fp8_autocast inside the checkpointed function."


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()  # a thread's id is used again once it has ended


_thread = _Thread()


class _Match(NamedTuple):
    setting: Setting | None
    distance: float  # in nodes; infinite if the call itself has been forgotten


@dataclass
class _Run:
    first: int
    last: int
    setting: Setting | None


class _Runs:
    """Calls in order, merged where they share a setting."""

    def __init__(self, limit: int = _LOGGED_RUNS) -> None:
        self._limit = limit
        self._runs: deque[_Run] = deque()
        self._forgotten = -1  # the last call that has been dropped

    def add(self, number: int, setting: Setting | None) -> None:
        if self._runs and self._runs[-1].setting == setting:
            self._runs[-1].last = number
            return
        self._runs.append(_Run(number, number, setting))
        if len(self._runs) > self._limit:
            self._forgotten = self._runs.popleft().last

    def latest(self) -> _Run:
        return self._runs[-1]

    def first_after(self, node: int) -> _Match | None:
        if node < self._forgotten:
            return _Match(None, math.inf)
        found = None
        for run in reversed(self._runs):
            if run.last <= node:
                break
            found = _Match(run.setting, max(0, run.first - node))
        return found

    def last_before(self, node: int) -> _Match | None:
        for run in reversed(self._runs):
            if run.first <= node:
                return _Match(run.setting, max(0, node - run.last))
        return None if self._forgotten < 0 else _Match(None, math.inf)


@dataclass
class _Calls:
    """Those of one thread, since each numbers its own nodes."""

    reentrant: _Runs = field(default_factory=_Runs)
    by_hooks: _Runs = field(default_factory=_Runs)
    others: _Runs = field(default_factory=lambda: _Runs(_LOGGED_OTHER_RUNS))

    def add(self, region: Region | None, in_function: bool, pack_hook: object) -> None:
        # A call needs no entry if its context was entered inside the code that will be repeated,
        # since the repeat enters that context again.
        number = torch_internals.next_node_number()
        setting = None if region is None else region.setting
        if in_function and not (region is not None and region.in_function):
            self.reentrant.add(number, setting)
        if pack_hook is not None and not (region is not None and region.pack_hook is pack_hook):
            self.by_hooks.add(number, setting)
        elif pack_hook is None and (not in_function or (region is not None and region.in_function)):
            self.others.add(number, setting)

    def match(self, node: int, is_function: bool) -> _Match | None:
        before = self.by_hooks.last_before(node)
        if before is not None and not torch_internals.in_non_reentrant_recomputation():
            other = self.others.last_before(node)
            before = None if other is not None and other.distance < before.distance else before
        after = self.reentrant.first_after(node) if is_function else None
        if before is None or after is None:
            return before or after
        if not torch_internals.in_non_reentrant_recomputation():
            return after
        # A reentrant checkpoint inside the other kind may be the node that asks.
        if torch_internals.in_function_forward() and after.distance < before.distance:
            return after
        return before


class CallLog:
    """One layer's calls."""

    def __init__(self) -> None:
        self._called = self._varied = False
        self._latest: Setting | None = None
        self._threads: dict[object, _Calls] = {}
        # For each thread, the backward pass in which it repeats calls, and the repeats. A
        # checkpoint nested in a reentrant one repeats those in turn, in a backward pass of its own.
        self._repeats: dict[object, tuple[int, _Calls]] = {}
        # If the latest call was of the third kind, outside any backward pass: its thread and run.
        self._open: tuple[object, _Run] | None = None

    def __bool__(self) -> bool:
        return self._called

    def setting_for_call(self, region: Region | None) -> Setting | None:
        """For a call made in `region`: its setting, or that of the call which it repeats."""
        setting = None
        if region is not None:
            region.used = True
            setting = region.setting
        # Most calls are like the one before, and only make its run longer.
        number, latest = native.ordinary_node_number(), self._open
        if number is not None and latest is not None:
            token, run = latest
            if token is _thread.token and run.setting == setting:
                run.last = number
                return setting

        self._open, backward_pass = None, torch_internals.backward_pass()
        if backward_pass != torch_internals.NO_BACKWARD and self._called:
            return self._repeat(region, backward_pass)

        if setting != self._latest:
            self._latest, self._varied = setting, self._called
        self._called = True
        self._repeats.clear()  # a backward pass that failed has left its own
        if (calls := self._threads.get(_thread.token)) is None:
            calls = self._threads[_thread.token] = _Calls()
            for oldest in list(self._threads)[:-_LOGGED_THREADS]:
                self._threads.pop(oldest, None)
        calls.add(region, torch_internals.in_function_forward(), torch_internals.pack_hook())
        if number is not None:
            self._open = (_thread.token, calls.others.latest())
        return setting

    def _repeat(self, region: Region | None, backward_pass: int) -> Setting | None:
        token = _thread.token
        outer_pass, repeats = self._repeats.get(token, (backward_pass, None))
        if region is None or region.backward_pass != backward_pass:
            nested = repeats is not None and outer_pass != backward_pass
            setting = self._recall([repeats] if repeats and nested else [*self._threads.values()])
            region = Region(setting, None)
            region.in_function, region.pack_hook = False, None

        in_function, pack_hook = torch_internals.in_function_forward(), torch_internals.pack_hook()
        if self._varied and (in_function or pack_hook is not None):
            if repeats is None:
                repeats = _Calls()
                self._repeats[token] = (backward_pass, repeats)
                torch_internals.after_backward(lambda: self._forget_repeats(token))
            repeats.add(region, in_function, pack_hook)
        return region.setting

    def _forget_repeats(self, token: object) -> None:
        self._repeats.pop(token, None)

    def _recall(self, logs: list[_Calls]) -> Setting | None:
        node = torch_internals.running_node()
        if not self._varied or node is None:
            return self._latest
        matches = [match for calls in logs if (match := calls.match(*node)) is not None]
        if not matches:
            others = (calls.others.last_before(node[0]) for calls in logs)
            matches = [match for match in others if match is not None]
        if not matches:
            fault = "none of its calls belongs to this part of the graph"
        elif any(match.distance == math.inf for match in matches):
            fault = "its setting has changed too many times since that call"
        elif any(match.setting != matches[0].setting for match in matches):
            fault = "several threads have run it, under different settings"
        else:
            return matches[0].setting
        raise RuntimeError(
            f"transformer_fp8 cannot tell in which precision to recompute a layer: {fault}. "
            f"{WAY_OUT}"
        )
