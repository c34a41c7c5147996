"""For Hugging Face's `Trainer`, and for TRL's trainers."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers

from transformer_fp8._core import checks
from transformer_fp8._delayed.saving import ScalingState
from transformer_fp8._diagnose.monitor import Monitor
from transformer_fp8._integrations.trl_trainers import prepare_trl

__all__ = ["MonitorCallback", "ScalingCallback", "prepare_trl"]

_FILE = "fp8_scaling.safetensors"


class ScalingCallback(transformers.TrainerCallback):
    """Saves `ScalingState` in each checkpoint, and loads it on resuming.

    It looks in `TrainingArguments.resume_from_checkpoint`, or else under `output_dir`.
    """

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if args.should_save:
            safetensors.torch.save_file(
                ScalingState(model).state_dict(), _folder(args, state) / _FILE
            )

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
    ) -> None:
        if state.global_step == 0:
            return
        given = args.resume_from_checkpoint
        path = (Path(given) if isinstance(given, str) else _folder(args, state)) / _FILE
        if path.exists():
            ScalingState(model).load_state_dict(safetensors.torch.load_file(path))
        else:
            message = f"transformer_fp8: {path} is missing, so the delayed scales start afresh."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class MonitorCallback(transformers.TrainerCallback):
    """Runs a `Monitor`, and logs through `trainer` to whatever it reports to.

    Args:
        trainer: The `Trainer` that is given this callback.
        every: The number of steps from one sample to the next.
        per_layer: Whether to log every layer's figures, and not only the worst over all layers.
    """

    def __init__(self, trainer: Any, every: int = 100, per_layer: bool = False) -> None:
        checks.check_sizes(every=every)
        self._trainer, self._every = trainer, every
        self._prefix = "fp8/" if per_layer else "fp8/worst/"

    def on_train_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
        self._monitor = Monitor(model, self._every)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if metrics := self._monitor.step():
            # Logging clears this flag, and the step's loss would go unlogged.
            due = control.should_log
            self._trainer.log({k: v for k, v in metrics.items() if k.startswith(self._prefix)})
            control.should_log = due

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._monitor.close()


def _folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")
