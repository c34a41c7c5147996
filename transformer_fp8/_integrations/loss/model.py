"""The model's own forward, run with stand-ins for its head and its loss function."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer_fp8._convert import classes
from transformer_fp8._core import torch_internals
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._integrations.fusion.base import stand_in
from transformer_fp8._integrations.loss import head as heads
from transformer_fp8._integrations.loss.logits import HeadCall, SkippedLogits, Squashing, as_tensors
from transformer_fp8._integrations.pretrained import is_pretrained
from transformer_fp8._modules.loss import linear_cross_entropy
from transformer_fp8._precision import regions

_CAUSAL_LOSS = ("transformers.loss.loss_utils", "ForCausalLMLoss")
_OTHER_CODE = "its forward does more with the logits than scale them, cap them and take their loss"


class FusedLoss:
    """Goes in front of a causal model's class, whose name it keeps."""

    _fp8_behind: Any
    _fp8_head: str  # the attribute that holds it
    _fp8_labels_at: int  # among forward's positional arguments
    _fp8_loss_suspended = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stock = self._fp8_behind.forward
        at = self._fp8_labels_at
        labels = args[at] if at < len(args) else kwargs.get("labels")
        if labels is None or not self._fp8_wants_fusion():
            return stock(self, *args, **kwargs)
        if (reason := _obstacle(self)) is not None:
            _warn_of_logits(type(self).__name__, reason)
            return stock(self, *args, **kwargs)

        step = _Step(self)
        replaced = {self._fp8_head: _HeadStandIn(step), "loss_function": step.loss}
        output = stock(stand_in(self, replaced), *args, **kwargs)
        if step.is_fused:
            return output
        _warn_of_logits(type(self).__name__, _OTHER_CODE)
        return as_tensors(output)

    def _fp8_wants_fusion(self) -> bool:
        model: Any = self
        setting = regions.current()
        is_on = (setting is None or setting.enabled) and not self._fp8_loss_suspended
        return is_on and model.training and torch.is_grad_enabled()


def _obstacle(model: Any) -> str | None:
    function = model.loss_function
    if tuple(getattr(function, name, None) for name in ("__module__", "__name__")) != _CAUSAL_LOSS:
        return "it has a loss_function of its own"
    if torch_internals.is_replica(model):
        return "DataParallel gathers them"
    return heads.obstacle(getattr(model, model._fp8_head))


@torch.compiler.assume_constant_result  # so that it runs while a compiler traces
def _warn_of_logits(name: str, reason: str) -> None:
    warn_once(
        f"fused_loss=True cannot skip the logits of {name}, because {reason}. The loss is right, "
        "but takes the stock memory."
    )


class _Step:
    """What one forward pass does with its head."""

    def __init__(self, model: Any) -> None:
        self.head, self.stock_loss = getattr(model, model._fp8_head), model.loss_function
        self.is_fused = False

    def loss(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Any:
        """As transformers' `ForCausalLMLoss`."""
        targets = shift_labels
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        if not _is_fusable(logits, targets, vocab_size):
            options = num_items_in_batch, ignore_index, shift_labels
            return self.stock_loss(as_tensors(logits), labels, vocab_size, *options, **others)
        call, (inner, outer, _) = logits._call, logits._squashing

        def loss_of(product: heads.Product) -> Tensor:
            input = product.input
            loss = linear_cross_entropy(
                input,
                product.weight,
                targets.to(input.device).reshape(input.shape[:-1]),
                linear_bias=product.bias,
                reduction="mean" if num_items_in_batch is None else "sum",
                ignore_index=ignore_index,
                logit_scale=inner if outer is None else inner * outer,
                softcap=outer,
            )
            # Divide before the head returns: FSDP may round its result, and a sum overflows FP16.
            if isinstance(num_items_in_batch, Tensor):
                loss = loss / num_items_in_batch.to(loss.device)
            elif num_items_in_batch is not None:
                loss = loss / num_items_in_batch
            call.note_fused(product, loss)
            return loss

        self.is_fused = True
        return heads.call_for_loss(self.head, call.input, loss_of)


def _is_fusable(logits: Any, targets: Tensor, vocab_size: int) -> bool:
    return (
        isinstance(logits, SkippedLogits)
        and logits._is_open()
        and not logits._call.is_fused
        and logits.shape[-1] == vocab_size
        and logits._call.input[..., 0].numel() == targets.numel()
    )


class _HeadStandIn:
    def __init__(self, step: _Step) -> None:
        self._head = step.head

    def __call__(self, input: Tensor) -> SkippedLogits:
        return SkippedLogits(HeadCall(self._head, input, self._head.out_features), Squashing())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


def _head_name(module: Any) -> str | None:
    """For a model that has a head of its own and takes labels."""
    if not is_pretrained(module) or "labels" not in _arguments(type(module)):
        return None
    head = module.get_output_embeddings()
    return next((name for name, child in module.named_children() if child is head), None)


def _arguments(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def check(model: nn.Module) -> None:
    found = [module for module in model.modules() if _head_name(module) is not None]
    if not found:
        raise ValueError(
            "fused_loss=True needs a Hugging Face causal model whose head is one linear layer, and "
            f"{type(model).__name__} holds none. In your own model, call linear_cross_entropy."
        )
    for module in found:
        if not isinstance(module, FusedLoss) and classes.has_foreign_forward(module):
            raise ValueError(
                f"fused_loss=True cannot reach {type(module).__name__}, whose forward was replaced "
                "on the instance. Convert before accelerator.prepare and other wrappers."
            )


def fuse(model: nn.Module) -> None:
    for module in model.modules():
        if (name := _head_name(module)) is None:
            continue
        vars(module).update(_fp8_head=name, _fp8_labels_at=_arguments(type(module)).index("labels"))
        if not isinstance(module, FusedLoss):
            stock: Any = type(module)
            classes.set_class(module, classes.combined(stock, FusedLoss))


def unfuse(model: nn.Module) -> None:
    for module in _fused(model):
        del module._fp8_head, module._fp8_labels_at
        classes.remove_mixin(module, FusedLoss)


@contextlib.contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """For a tool that reads the logits."""
    with contextlib.ExitStack() as stack:
        for module in _fused(model):
            if not module._fp8_loss_suspended:
                module._fp8_loss_suspended = True
                stack.callback(delattr, module, "_fp8_loss_suspended")
        yield


def describe(model: nn.Module) -> list[str]:
    reasons = [_obstacle(module) or _own_loss_code(module) for module in _fused(model)]
    return [
        f"Not fused: the loss, because {why}." if why else "Fused: the loss." for why in reasons
    ]


def _own_loss_code(model: Any) -> str | None:
    """A first step would find this out too."""
    names = inspect.unwrap(type(model).forward).__code__.co_names
    return None if {"loss_function", "super"} & set(names) else "it computes a loss of its own"


def _fused(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FusedLoss)]
