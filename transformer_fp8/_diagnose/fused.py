"""Each fused module beside its own unfused path, on the input that it gets with FP8 off."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._diagnose import experts, runs
from transformer_fp8._diagnose.layer import EXCESS, RESULTS, rounding_floor
from transformer_fp8._diagnose.report import Finding
from transformer_fp8._integrations.fusion.base import Fused
from transformer_fp8._integrations.fusion.choice import FusedChoice
from transformer_fp8._precision import regions

CAUSE = "fused path"


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, Fused) and module._fp8_fusion is not None:
        yield module
        inner = (part for part in module.modules() if part is not module)
        yield from (part for part in inner if isinstance(part, FusedChoice) and part._fp8_fusion)
    else:
        for child in module.children():
            yield from _outermost(child)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """The two paths draw their dropout masks differently."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def _without_experts(module: nn.Module) -> Iterator[None]:
    """Rounding ahead of a router may change its choice, which would hide every other difference."""
    with contextlib.ExitStack() as stack:
        if not isinstance(module, FusedChoice):  # whose router sees the same input either way
            for part in filter(experts.are_experts, module.modules()):
                stack.enter_context(part.register_forward_hook(lambda _, __, output: output * 0))
        yield


def _step(
    module: nn.Module, batch: runs.Batch, setting: regions.Setting, *, fused: bool
) -> list[Tensor | None]:
    """The output, and the gradients of the input and of all the parameters."""
    args, kwargs = batch.for_model(module)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    with runs.unchanged(module), regions.restored(setting), torch.enable_grad():
        for switch in runs.switches(module):
            switch.suspended = not fused
        input = runs.floating((args, kwargs))[0].requires_grad_()
        output = runs.floating(module.forward(*args, **kwargs))[0]
        input_grad, *others = torch.autograd.grad(
            output, [input, *parameters], runs.noise_like(output), materialize_grads=True
        )
    flat = torch.cat([grad.flatten().float() for grad in others]) if others else None
    return [output.detach(), input_grad, flat]


def _symptom(module: nn.Module, batch: runs.Batch, setting: regions.Setting) -> str | None:
    with _without_experts(module):
        exact = _step(module, batch, runs.FP8_OFF, fused=False)
        unfused, fused = (_step(module, batch, setting, fused=each) for each in (False, True))
    for label, truth, plain, ours in zip(RESULTS, exact, unfused, fused, strict=True):
        if truth is None or plain is None or ours is None or runs.is_broken([truth, plain]):
            continue
        error, usual = runs.relative(ours, truth), runs.relative(plain, truth)
        if not error <= EXCESS * usual + rounding_floor(*runs.floating(exact[0])):
            return f"its {label} errs by {error:.1%} when fused, and by {usual:.1%} when not"
    return None


def judge(
    model: nn.Module, batch: runs.Batch, setting: regions.Setting
) -> tuple[int, list[Finding]]:
    """How many modules were judged, and what was found."""
    names = {id(module): name for name, module in runs.named_modules(model).items()}
    symptoms: dict[str, str | None] = {}

    def hook(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = runs.floating((args, kwargs))
        if name not in symptoms and inputs and inputs[0].numel():
            symptoms[name] = _symptom(module, runs.Batch(args, kwargs, None), setting)

    if not (modules := list(_outermost(model))):
        return 0, []
    with contextlib.ExitStack() as stack:
        stack.enter_context(_evaluating(model))
        for module in modules:
            judging = functools.partial(hook, names[id(module)])
            stack.enter_context(module.register_forward_pre_hook(judging, with_kwargs=True))
        runs.run(model, batch, runs.FP8_OFF)
    advice = "Convert with fuse=False, and run `transformer-fp8 check`."
    found = [Finding(CAUSE, name, f"{text}. {advice}") for name, text in symptoms.items() if text]
    return len(symptoms), found
