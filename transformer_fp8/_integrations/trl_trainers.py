"""`prepare_trl`. It imports transformers, so only `transformer_fp8.hf` imports it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import transformers

from transformer_fp8._convert.like import convert_like
from transformer_fp8._convert.ties import break_ties
from transformer_fp8._core.specs import Grain
from transformer_fp8._core.warnings import warn
from transformer_fp8._integrations import rollouts
from transformer_fp8._modules.base import Fp8Module

_PRECOMPUTED_COLUMNS = ("ref_chosen_logps", "ref_logps")  # DPO's and KTO's
_CONVERT_FIRST = (
    "Convert the policy before you build the trainer, and pass any ref_model through "
    "transformer_fp8.convert_like."
)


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
    args, reference = trainer.args, getattr(trainer, "ref_model", None)
    is_precomputed = getattr(args, "precompute_ref_log_probs", False)
    has_rollouts = hasattr(args, "num_generations")
    if reference is not None:
        convert_like(reference, trainer.model)
    if is_precomputed:
        _check_precomputed(trainer, reference)
    if (reference is not None or is_precomputed) and not all(m._precision.fp8_eval for m in layers):
        warn(
            "with fp8_eval=False, the policy rounds differently in training and in evaluation, so "
            "the reference can match only one of them."
        )
    rescores = has_rollouts and (args.beta != 0 or getattr(args, "num_iterations", 1) > 1)
    if is_precomputed or rescores:
        _warn_of_shared_scales(layers)
    break_ties(trainer.model)
    if has_rollouts and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        trainer.remove_callback(_RolloutCallback)
        trainer.add_callback(_RolloutCallback())


def _check_precomputed(trainer: Any, reference: Any) -> None:
    """TRL has run the reference already, or has found an earlier run's results by its weights."""
    problem = "with precompute_ref_log_probs=True, the trainer has stored log-probabilities"
    if reference is None and trainer.is_fsdp_enabled and not hasattr(trainer.model, "peft_config"):
        raise ValueError(
            f"{problem} from a stock reference. Under FSDP, pass a converted ref_model."
        )
    if reference is None and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return  # the policy cannot run until training has prepared it
    data, args = trainer.train_dataset, trainer.args
    size = args.precompute_ref_batch_size or args.per_device_train_batch_size
    batch = trainer.data_collator([data[row] for row in range(min(size, len(data)))])
    batch = {k: v.to(args.device) if torch.is_tensor(v) else v for k, v in batch.items()}
    stored = next(batch[column] for column in _PRECOMPUTED_COLUMNS if column in batch)
    fresh, _ = trainer.compute_ref_log_probs(reference or trainer.model, batch)
    if not torch.allclose(fresh.float(), stored.float(), rtol=1e-6, atol=1e-5):
        files = " and ".join(file["filename"] for file in data.cache_files[-1:])
        raise ValueError(
            f"{problem} that the FP8 reference does not give: {stored[0]:.6g} where it gives "
            f"{fresh[0]:.6g}. {_CONVERT_FIRST} Then delete {files or 'the cache of the data set'}, "
            "which TRL would otherwise use again."
        )


def _warn_of_shared_scales(layers: list[Any]) -> None:
    for layer in layers:
        recipe = layer.recipe
        shares = recipe._plan.input.grain in (Grain.TENSOR, Grain.TILE)
        if shares and not (layer._grouped or recipe._high_products[0]):
            warn(
                f"under {recipe}, a token's log-probability depends on its batch, and this "
                "trainer compares them across batches. Float8RowwiseScaling() avoids that.",
                stacklevel=3,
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
