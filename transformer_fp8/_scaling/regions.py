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

from transformer_fp8._warnings import warn_once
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
_compiled_layer_exists = _compiled_in_region = False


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
    """Compiled code runs no Python: it can neither mark a region as used nor log its calls."""
    global _compiled_layer_exists, _compiled_in_region
    _compiled_layer_exists = True
    if _thread.region is not None:
        _compiled_in_region = True
    elif _compiled_in_region and _graph_task() != _NO_TASK:
        warn_once(
            "a compiled layer is being recomputed outside its fp8_autocast, perhaps in another "
            "precision. Use transformer_fp8.checkpoint, or give the layer a recipe with convert."
        )


@dataclass
class _Run:
    first: int
    last: int
    setting: Setting | None


class CallLog:
    """One layer's recent calls, merged into runs that share a setting."""

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=_LOGGED_RUNS)
        # The backward pass whose reentrant checkpoint last repeated a call, and that call's
        # setting.
        self._repeat: tuple[int, Setting | None] | None = None

    def __bool__(self) -> bool:
        return bool(self._runs)

    def setting_for_call(self) -> Setting | None:
        region, task = _thread.region, _graph_task()
        setting = None
        if region is not None:
            region.used = True
            setting = region.setting
        if task != _NO_TASK and self._runs:
            return self._recall(task, region is not None and region.task == task, setting)

        self._repeat = None
        number = _sequence_number()
        if self._runs and (run := self._runs[-1]).last <= number and run.setting == setting:
            run.last = number
        else:
            self._runs.append(_Run(number, number, setting))
        return setting

    def _recall(self, task: int, explicit: bool, setting: Setting | None) -> Setting | None:
        """Logs nothing: sequence numbers count for each thread, and backward may have its own."""
        if self._repeat is not None and self._repeat[0] != task:
            # A checkpoint nested in a reentrant one, whose backward is still running.
            return setting if explicit else self._repeat[1]
        node = torch._C._current_autograd_node()
        if node is None:
            return setting if explicit else self._runs[-1].setting
        number = node._sequence_nr()
        if "Checkpoint" not in node.name():
            # A node from inside the checkpointed region, made after the call.
            earlier = (run for run in self._runs if run.first <= number)
            found = max(earlier, key=lambda run: run.first, default=self._runs[0])
            return setting if explicit else found.setting
        # A reentrant checkpoint's node is made before the call.
        later = (run for run in self._runs if run.last > number)
        found = min(later, key=lambda run: run.last, default=self._runs[-1])
        self._repeat = (task, setting if explicit else found.setting)
        torch.autograd.Variable._execution_engine.queue_callback(self._forget_repeat)
        return self._repeat[1]

    def _forget_repeat(self) -> None:
        self._repeat = None
