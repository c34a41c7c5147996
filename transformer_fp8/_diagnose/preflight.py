"""The causes of a difference that have nothing to do with FP8."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from transformer_fp8._diagnose.emulation import weight_names
from transformer_fp8._diagnose.report import Finding
from transformer_fp8._diagnose.runs import Run, is_broken, named_modules, relative
from transformer_fp8._weights.store import store_of

# E4M3 rounds no normal value by more than this.
_FROZEN_TOLERANCE = 2.0**-4
# Frozen weights stay rounded with FP8 off, which moves a deep model's output by several per cent.
_FROZEN_MODEL = 0.25
_FP16_NORMAL = 2.0**-14


def _tensors(model: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    for layer, module in named_modules(model).items():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in store_of(module).scale_names(module):
                yield layer, name, module


def _value(module: nn.Module, name: str) -> tuple[Tensor, bool]:
    """Also whether it is rounded to FP8."""
    store, tensor = store_of(module), getattr(module, name)
    is_rounded = store.rounded and any(name in names for names in weight_names(module))
    return store.dense(tensor), is_rounded


def parameters(reference: nn.Module, candidate: nn.Module) -> Iterator[Finding]:
    theirs, ours = ({(l, n): m for l, n, m in _tensors(model)} for model in (reference, candidate))  # noqa: E741
    other_dtypes = []
    for layer, name in theirs | ours:
        if (layer, name) not in ours or (layer, name) not in theirs:
            lacking = "reference" if (layer, name) in ours else "candidate"
            yield Finding("parameters", layer, f"the {lacking} has no {name}.")
            continue
        if theirs[layer, name] is ours[layer, name]:
            continue
        (expected, lossy), (actual, also) = (
            _value(side[layer, name], name) for side in (theirs, ours)
        )
        if expected.dtype != actual.dtype:
            other_dtypes.append((layer, name, expected.dtype, actual.dtype))
        if fault := _difference(actual.to(expected.device), expected, lossy or also):
            yield Finding("parameters", layer, f"its {name} {fault}")
    if other_dtypes:
        layer, name, expected_dtype, actual_dtype = other_dtypes[0]
        more = f", as for {len(other_dtypes) - 1} more tensors" * (len(other_dtypes) > 1)
        text = f"its {name} is {actual_dtype}, but the reference's is {expected_dtype}{more}."
        yield Finding("dtype", layer, text)


def _difference(actual: Tensor, expected: Tensor, lossy: bool) -> str | None:
    def matches(values: Tensor) -> bool:
        if values.shape != expected.shape:
            return False
        if lossy:
            return relative(values, expected) <= _FROZEN_TOLERANCE
        # A copy into a coarser dtype is still a copy.
        pairs = (values.to(expected.dtype), expected), (values, expected.to(values.dtype))
        return any(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs)

    if matches(actual):
        return None
    if actual.dim() == 2 and matches(actual.t()):
        return "is the reference's, transposed."
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, but the reference's has {tuple(expected.shape)}."
    if is_broken([actual.float()]):
        return "holds non-finite values."
    largest = (actual.double() - expected.double()).abs().max()
    return f"differs from the reference's, by up to {largest:.3g}. Was it copied?"


def settings(reference: nn.Module, candidate: nn.Module, random: bool) -> Iterator[Finding]:
    has_fp32 = any(p.dtype == torch.float32 for p in reference.parameters())
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if has_fp32 and any(backend.fp32_precision in ("tf32", "bf16") for backend in backends):
        yield Finding(
            "TF32",
            None,
            "TF32 is on, so FP32 products may keep only about three digits, in the reference too. "
            'Call torch.set_float32_matmul_precision("highest").',
        )
    theirs, ours = named_modules(reference), named_modules(candidate)
    for name, module in ours.items():
        # A layer that was just swapped in is in train mode, and mostly that changes nothing.
        matters = not name or isinstance(module, nn.Dropout) or hasattr(module, "running_mean")
        if matters and name in theirs and module.training != theirs[name].training:
            training = "candidate" if module.training else "reference"
            yield Finding("train mode", name, f"only the {training} is in train mode.")
            break
    if random:
        active = (
            name
            for name, module in (*theirs.items(), *ours.items())
            if module.training and isinstance(module, nn.Dropout) and module.p > 0
        )
        yield Finding(
            "dropout",
            next(active, None),
            "the forward pass draws random numbers, so no two calls agree. Call eval() on both.",
        )


def non_finite(model: nn.Module, traced: Run, which: str) -> Finding:
    for name, (_, broken, broken_input) in traced.trace.items():
        if broken:
            own = named_modules(model)[name].named_parameters(recurse=False)
            bad = next((key for key, p in own if is_broken([p.detach().float().abs()])), None)
            why = f"Its {bad} is not finite." if bad else "Its input is still finite."
            if broken_input:
                why = "It is already in the input, so it comes from the code just before."
            text = f"the first NaN or inf of {which} appears here. {why}"
            return Finding("non-finite", name, text)
    return Finding("non-finite", None, f"the output of {which} holds NaN or inf.")


def gradients(run: Run, which: str) -> Iterator[Finding]:
    """Of a pass with FP8 off."""
    grads = {name: c.grad for name, c in reversed(run.captures.items()) if c.grad is not None}
    for name, grad in grads.items():
        if is_broken([grad.abs()]):
            text = f"in the {which}, even with FP8 off, the gradient that reaches it is not finite."
            yield Finding("non-finite", name, text)
            return
    if grads and all(
        g.dtype == torch.half and g.abs().max() < _FP16_NORMAL for g in grads.values()
    ):
        text = (
            "every gradient is below FP16's normal range, before any cast. Use GradScaler or BF16."
        )
        yield Finding("gradient underflow", next(iter(grads)), text)


def structure(reference: Run, candidate: Run, any_frozen: bool) -> Iterator[Finding]:
    """Both ran with FP8 off."""
    if reference.output is None or candidate.output is None:
        return
    limit = max(1e-3, 8 * torch.finfo(candidate.output.dtype).eps, _FROZEN_MODEL * any_frozen)

    def differs(actual: Tensor | None, expected: Tensor | None, slack: float = 1) -> bool:
        if actual is None or expected is None:
            return actual is not expected
        return actual.shape != expected.shape or relative(actual, expected) > limit * slack

    advice = "even with FP8 off. Compare the models' settings and code."
    if differs(candidate.output, reference.output):
        shared = (name for name in candidate.trace if name in reference.trace)
        first = (n for n in shared if differs(candidate.trace[n][0], reference.trace[n][0]))
        yield Finding("model", next(first, None), f"outputs differ from here on, {advice}")
    elif differs(candidate.loss, reference.loss, 1 + 3 * any_frozen):
        yield Finding("model", None, f"the losses differ, {advice}")
    elif broken := list(gradients(candidate, "candidate")):
        yield from broken
    else:
        # A gradient that is zero in theory is all noise, so only its absence can be judged.
        for name, capture in reversed(reference.captures.items()):
            ours = candidate.captures.get(name)
            if capture.grad is not None and ours is not None and ours.grad is None:
                yield Finding("model", name, f"no gradient reaches it in the candidate, {advice}")
                return
