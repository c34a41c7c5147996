"""For Hugging Face's `Trainer`, whose checkpoints would otherwise drop the delayed scales."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers

from transformer_fp8._scaling.saving import ScalingState

__all__ = ["ScalingCallback"]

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


def _folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")
