"""Which `fp8_autocast` a call belongs to, even when it is recomputed during backward.

Recomputation runs outside the user's `with` block, perhaps on another thread. So each layer logs
the autograd sequence numbers at which it ran under each setting, and the node being run says which
of those calls is being repeated. These are private PyTorch calls: they all stay in this file.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from transformer_fp8.recipe import Recipe

_graph_task = torch._C._current_graph_task_id
_sequence_number = torch._C._autograd._get_sequence_nr
_NO_TASK = -1
_LOGGED_RUNS = 64


class Setting(NamedTuple):
    enabled: bool
    calibrating: bool
    recipe: Recipe | None
    group: str | None


class _Region:
    def __init__(self, setting: Setting | None, outer: _Region | None, task: int) -> None:
        self.setting = setting
        self.outer = outer
        self.task = task
        self.used = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.region: _Region | None = None


_thread = _Thread()
_compiled_layer_exists = False


def in_backward() -> bool:
    return not torch.compiler.is_compiling() and _graph_task() != _NO_TASK


def current() -> Setting | None:
    region = _thread.region
    return None if region is None else region.setting


def enter(setting: Setting | None) -> None:
    task = _NO_TASK if torch.compiler.is_compiling() else _graph_task()
    _thread.region = _Region(setting, _thread.region, task)


def leave() -> bool:
    """Returns whether any layer may have run inside."""
    region = _thread.region
    assert region is not None
    _thread.region = region.outer
    if torch.compiler.is_compiling():
        return True
    if region.used and region.outer is not None:
        region.outer.used = True
    return region.used or _compiled_layer_exists


@contextlib.contextmanager
def restored(setting: Setting | None) -> Iterator[None]:
    enter(setting)
    try:
        yield
    finally:
        leave()


def note_compiled_layer() -> None:
    """Compiled code runs no Python, so from now on an unused region proves nothing."""
    global _compiled_layer_exists
    _compiled_layer_exists = True


@dataclass
class _Run:
    first: int
    last: int
    setting: Setting | None


class CallLog:
    """One layer's recent calls, merged into runs that share a setting."""

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=_LOGGED_RUNS)

    def __bool__(self) -> bool:
        return bool(self._runs)

    def setting_for_call(self) -> Setting | None:
        region, task = _thread.region, _graph_task()
        setting = None
        if region is not None:
            region.used = True
            setting = region.setting
        if task != _NO_TASK and self._runs and (region is None or region.task != task):
            node = torch._C._current_autograd_node()
            if node is None:
                return self._runs[-1].setting
            number = node._sequence_nr()
            if "Checkpoint" not in node.name():
                # A node from inside the checkpointed region, made after the call.
                earlier = (run for run in self._runs if run.first <= number)
                return max(earlier, key=lambda run: run.first, default=self._runs[0]).setting
            # A reentrant checkpoint's node is made before the call. The repeat is logged too, for
            # checkpoints nested in this one.
            later = (run for run in self._runs if run.last > number)
            setting = min(later, key=lambda run: run.last, default=self._runs[-1]).setting

        number = _sequence_number()
        if self._runs and (run := self._runs[-1]).last <= number and run.setting == setting:
            run.last = number
        else:
            self._runs.append(_Run(number, number, setting))
        return setting
