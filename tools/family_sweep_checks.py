"""The stages: convert, a training step, freeze, export, and every way to reopen a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import family_sweep_models as models
import torch
import transformers
from family_sweep_emulation import weight_names
from family_sweep_subject import (
    FP32_ERROR,
    OUTPUT,
    Results,
    Subject,
    error,
    require,
    require_none,
    tensors_in,
)
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import transformer_fp8 as te

# Our code, with every product in high precision.
EXACT = te.Float8CurrentScaling(override_linear_precision=(True, True, True))
# Rounding to E4M3 moves no value of its normal range by more than this.
WEIGHT_ERROR = 2**-4


def _require_same_keys(found: Results, expected: Results) -> None:
    require_none(expected.keys() - found.keys(), "missing")
    require_none(found.keys() - expected.keys(), "not expected")


def _require_same_bits(found: Results, expected: Results) -> None:
    _require_same_keys(found, expected)
    require_none((k for k, x in expected.items() if not torch.equal(found[k], x)), "bits differ")


def _rounded_keys(subject: Subject) -> set[str]:
    return {
        f"{name}.{weight}"
        for name in subject.layers
        for weight in weight_names(subject.stock.get_submodule(name))
    }


def check_convert(subject: Subject) -> None:
    model = te.convert(subject.copy())
    subject.layers = [layer.name for layer in te.summary(model).layers if layer.fp8]
    _require_same_bits(model.state_dict(), subject.stock.state_dict())
    for name in subject.layers:
        outputs = getattr(model.get_submodule(name), "out_features", None)
        require(outputs != models.VOCABULARY, f"{name} is a head, and was converted")
        require(outputs != models.EXPERTS, f"{name} is a router, and was converted")
    with te.fp8_autocast(enabled=False):
        _require_same_bits(subject.step(model), subject.trained)


def check_fusion(subject: Subject) -> None:
    """Without FP8's noise, a small mistake in a fused path shows."""
    model = te.convert(subject.copy(), EXACT)
    found = subject.step(model)
    _require_same_keys(found, subject.trained)
    subject.exact.hold(found)
    try:
        expected = subject.generate(subject.copy())
    except Exception:  # not every stock model generates
        return
    size = error(subject.generate(model), expected)
    require(size < FP32_ERROR, f"generation is off by {size:.2%}")


def check_training(subject: Subject) -> None:
    model = te.convert(subject.copy())
    found = subject.step(model)
    _require_same_keys(found, subject.trained)
    subject.errors["training"] = subject.training.hold(found)
    require(subject.errors["training"] > FP32_ERROR or not subject.layers, "nothing ran in FP8")
    torch.optim.Adam(model.parameters(), eps=1e-30, fused=True).step()
    before = dict(subject.stock.named_parameters())
    still = {key for key, after in model.named_parameters() if torch.equal(after, before[key])}
    require_none(still & subject.training.significant, "did not move")


def check_bf16(subject: Subject) -> None:
    """Models mix dtypes in their own ways, which FP32 hides."""
    model = subject.open(subject.folder / "plain", torch.bfloat16)
    try:
        expected = subject.infer(model)
    except RuntimeError:  # stock XLNet does not run in BF16
        return
    te.convert(model)
    with te.fp8_autocast(enabled=False):
        _require_same_bits(subject.infer(model), expected)
    found = subject.infer(model)
    require(found[OUTPUT].dtype == expected[OUTPUT].dtype, f"it returns {found[OUTPUT].dtype}")
    subject.inference.hold(found, error(expected[OUTPUT], subject.inference.expected[OUTPUT]))


def check_freeze(subject: Subject) -> None:
    model = te.freeze(subject.copy())
    found = subject.step(model)
    weights = _rounded_keys(subject)
    require_none(subject.trained.keys() - found.keys() - weights, "no gradient")
    subject.frozen_training.hold(found)
    subject.errors["frozen"] = subject.inference.hold(subject.infer(model))


def _open_frozen(subject: Subject, folder: Path) -> Any:
    return te.from_pretrained(folder, type(subject.stock), dtype=torch.float32)


def check_opening(subject: Subject) -> None:
    """A plain checkpoint opens as if it had been loaded and then frozen."""
    model = _open_frozen(subject, subject.folder / "plain")
    _require_same_bits(model.state_dict(), te.freeze(copy.deepcopy(subject.reopened)).state_dict())
    subject.inference.hold(subject.infer(model))


def _weights_on_a_gpu(subject: Subject, folder: Path) -> Results:
    """On a CPU transformers widens every weight, which hides faults. On a GPU it swaps the layers
    of a model on the meta device, and loads bytes and scales into those. Only running them needs
    the card."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        weights: Results = subject.open(folder).state_dict()
    for key in [key for key in weights if f"{key}_scale_inv" in weights]:
        scales = weights.pop(f"{key}_scale_inv").float()
        # A lone scale covers its axis. Experts without tiles have one for gate and one for up.
        for axis in (-2, -1) if scales.numel() > 1 else ():
            size = weights[key].shape[axis]
            scales = scales.repeat_interleave(size // scales.shape[axis], axis)
        weights[key] = weights[key].float() * scales
    return weights


def _restacked(model: Any) -> Results:
    """The reader of compressed-tensors makes each of Llama 4's experts an MLP."""
    weights: Results = model.state_dict()
    for name, experts in model.named_modules():
        if type(experts).__name__ == "SequentialLlama4TextExperts":
            firsts = [torch.cat([each.gate_proj.weight, each.up_proj.weight]) for each in experts]
            weights[f"{name}.gate_up_proj"] = torch.stack(firsts).detach().mT
            seconds = [each.down_proj.weight for each in experts]
            weights[f"{name}.down_proj"] = torch.stack(seconds).detach().mT
    return weights


def _require_close(
    found: Results, expected: Results, bound: Callable[[str], float], fault: str
) -> None:
    require_none(expected.keys() - found.keys(), f"{fault} lacks")
    for key, tensor in expected.items():
        size = error(found[key], tensor)
        require(size <= bound(key), f"{fault} reads {key} with an error of {size:.2%}")


def check_export(subject: Subject, format: str, recipe: te.Recipe, frozen: bool) -> None:
    folder = subject.folder / f"{format}-{frozen}"
    # transformers renames keys in one way for a model that it loaded, and in another for a new one.
    model = te.freeze(subject.copy(), recipe) if frozen else copy.deepcopy(subject.reopened)
    te.export(model, folder, recipe, format=format)

    saved = tensors_in(folder)
    narrow = {key for key, tensor in saved.items() if tensor.dtype == torch.float8_e4m3fn}
    subject.exported.append(len(narrow))
    scales = {key + ("_scale_inv" if format == "fp8" else "_scale") for key in narrow}
    # In FP8, Llama 4's stacks are published as a matrix for each expert and projection.
    split = {key for key in narrow - subject.keys if ".feed_forward.experts." in key}
    stacks = {key for key in subject.keys if split and ".feed_forward.experts." in key}
    keys = (subject.keys - stacks) | split | scales
    require_none(keys - saved.keys(), "not in the export")
    require_none(saved.keys() - keys, "save_pretrained does not write")

    if format == "fp8":
        widening = transformers.FineGrainedFP8Config(dequantize=True)
    else:
        widening = transformers.CompressedTensorsConfig(run_compressed=False)
    reopened = subject.open(folder, quantization_config=widening)
    original = subject.reopened.state_dict()
    read = {key: tensor for key, tensor in _restacked(reopened).items() if key in original}
    rounded = _rounded_keys(subject)
    _require_close(
        read, original, lambda key: WEIGHT_ERROR if key in rounded else 0, "the CPU reader"
    )
    if format == "fp8":
        _require_close(
            _weights_on_a_gpu(subject, folder), read, lambda _: FP32_ERROR, "the GPU reader"
        )
    ours = _open_frozen(subject, folder)
    values = dict(ours.named_parameters(remove_duplicate=False))
    _require_close(
        {key: tensor.detach() + 0 for key, tensor in values.items()},
        {key: read[key] for key in read if key in values},
        # With no weight in FP8 the checkpoint is a plain one, which is rounded as it opens.
        lambda key: WEIGHT_ERROR if key in rounded and not narrow else FP32_ERROR,
        "from_pretrained",
    )
    subject.inference.hold(subject.infer(reopened))
    subject.inference.hold(subject.infer(ours))


def _export(format: str, recipe: te.Recipe, frozen: bool) -> Callable[[Subject], None]:
    return partial(check_export, format=format, recipe=recipe, frozen=frozen)


STAGES: dict[str, Callable[[Subject], None]] = {
    "convert": check_convert,
    "fusion": check_fusion,
    "training": check_training,
    "bf16": check_bf16,
    "freeze": check_freeze,
    "open": check_opening,
    "fp8-tensor": _export("fp8", te.Float8CurrentScaling(), frozen=True),
    "fp8-block": _export("fp8", te.Float8BlockScaling(), frozen=False),
    "compressed-row": _export("compressed-tensors", te.Float8RowwiseScaling(), frozen=False),
    "compressed-block": _export("compressed-tensors", te.Float8BlockScaling(), frozen=True),
}
