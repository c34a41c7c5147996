"""Whether a module that multiplies nothing itself takes its FP8 path, as its layers would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from transformer_fp8._core import torch_internals
from transformer_fp8._precision import recomputation, regions


class Switch:
    def __init__(self, fp8_eval: bool) -> None:
        self.fp8_eval = fp8_eval
        self.suspended = False  # `compare` runs the stock path beside the fused one
        self._log = recomputation.CallLog()
        self._answers: dict[str, bool] = {}

    def is_on(self, training: bool) -> bool:
        if self.suspended:
            return False
        compiling = torch.compiler.is_compiling()
        setting = regions.current() if compiling else self._log.setting_for_call()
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
        """The answer, or in a recomputation the last forward pass's, whose path it must repeat."""
        if torch.compiler.is_compiling():
            return answer
        if torch_internals.in_backward():
            return self._answers.get(question, answer)
        self._answers[question] = answer
        return answer
