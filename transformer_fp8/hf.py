"""For Hugging Face's `Trainer`, and for TRL's trainers."""

from __future__ import annotations

import contextlib
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers

from transformer_fp8._convert.like import convert_like
from transformer_fp8._convert.ties import break_ties
from transformer_fp8._core import checks
from transformer_fp8._core.specs import Grain
from transformer_fp8._core.warnings import warn
from transformer_fp8._delayed.saving import ScalingState
from transformer_fp8._diagnose.monitor import Monitor
from transformer_fp8._integrations import rollouts
from transformer_fp8._modules.base import Fp8Module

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


def prepare_trl(trainer: Any) -> None:
    """Fits one of TRL's trainers to its FP8 policy. Call it before `train` or `evaluate`.

    The reference model, if there is one, is converted like the policy, so that DPO's margin and
    GRPO's KL divergence start at zero. `break_ties` is applied to the policy, so that its first
    update is no larger than it should be. Rollouts during training cast each weight once, unless
    the policy is sharded: its casts would then be whole on every rank.

    Args:
        trainer: A trainer, such as `DPOTrainer` or `GRPOTrainer`, whose model is converted.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"prepare_trl takes a trainer, not {trainer!r:.80}")
    layers = [m for m in trainer.model.modules() if isinstance(m, Fp8Module) and m.recipe]
    if not layers:
        raise ValueError(
            "the trainer's model has no FP8 layer: convert it before building the trainer"
        )
    reference = getattr(trainer, "ref_model", None)
    is_precomputed = getattr(trainer.args, "precompute_ref_log_probs", False)
    if is_precomputed:
        _check_precomputed(trainer, reference)
    if reference is not None:
        convert_like(reference, trainer.model)
    break_ties(trainer.model)
    has_rollouts = hasattr(trainer.args, "num_generations")
    if has_rollouts or is_precomputed:
        _warn_of_shared_scales(layers)
    if has_rollouts and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        trainer.remove_callback(_RolloutCallback)
        trainer.add_callback(_RolloutCallback())


def _check_precomputed(trainer: Any, reference: Any) -> None:
    if reference is None:
        # Under FSDP, TRL loads a reference of its own, and drops it again.
        was_stock = trainer.is_fsdp_enabled and not hasattr(trainer.model, "peft_config")
    else:
        was_stock = not any(isinstance(module, Fp8Module) for module in reference.modules())
    if was_stock:
        raise ValueError(
            "with precompute_ref_log_probs=True, the trainer has already run a reference that is "
            "not in FP8. Build it with ref_model=transformer_fp8.convert_like(reference, model)."
        )


def _warn_of_shared_scales(layers: list[Any]) -> None:
    for layer in layers:
        if layer.recipe._plan.input.grain is Grain.TENSOR and not layer._grouped:
            warn(
                f"under {layer.recipe}, a token's log-probability depends on its batch, and this "
                "trainer compares them across batches. Float8RowwiseScaling() avoids that."
            )
            return


class _RolloutCallback(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._training = contextlib.ExitStack()

    def on_train_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
        self._training.close()  # if an earlier run raised
        self._training.enter_context(rollouts.holding_casts(model))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._training.close()


def _folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")
