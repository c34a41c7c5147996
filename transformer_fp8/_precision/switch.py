"""Whether a module that multiplies nothing itself takes its FP8 path, as its layers would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from transformer_fp8._core import torch_internals
from transformer_fp8._precision import recomputation, regions


def _as_region(answer: bool) -> regions.Region:
    """An answer is logged as the setting of a context that was entered ahead of everything."""
    region = regions.Region(regions.Setting(answer, False, None, None), None)
    region.backward_pass = torch_internals.NO_BACKWARD
    region.in_function, region.pack_hook = False, None
    return region


_ANSWERS = {answer: _as_region(answer) for answer in (False, True)}


class Switch:
    def __init__(self, fp8_eval: bool) -> None:
        self.fp8_eval = fp8_eval
        self.suspended = False  # `compare` runs the stock path beside the fused one
        self._log = recomputation.CallLog()
        self._answers: dict[str, recomputation.CallLog] = {}

    def is_on(self, training: bool) -> bool:
        if self.suspended:
            return False
        compiling = torch.compiler.is_compiling()
        setting = (
            regions.current() if compiling else self._log.setting_for_call(regions.innermost())
        )
        return (training or self.fp8_eval) if setting is None else setting.enabled

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Calls made inside leave no trace."""
        before = self._log, self._answers, self.suspended
        self._log, self._answers = recomputation.CallLog(), {}
        try:
            yield
        finally:
            self._log, self._answers, self.suspended = before

    def held(self, question: str, answer: bool) -> bool:
        """The answer, or in a recomputation that of the call whose path it must repeat."""
        if torch.compiler.is_compiling():
            return answer
        if question not in self._answers:
            self._answers[question] = recomputation.CallLog()
        setting = self._answers[question].setting_for_call(_ANSWERS[answer])
        return setting is not None and setting.enabled
