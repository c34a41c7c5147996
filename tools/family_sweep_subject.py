"""A stock model, what stock code makes of it, and how far from that rounding alone can lead."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import family_sweep_emulation as emulation
import family_sweep_models as models
import torch
from safetensors.torch import load_file
from torch import Tensor

Results = dict[str, Tensor]
OUTPUT = "the output"

# FP32's rounding in a well-conditioned model, where sums are taken in another order.
FP32_ERROR = 1e-4
# An error may be this many times the largest that an emulation makes, in so many draws.
MARGIN, DRAWS = 1.5, 8


class Wrong(Exception):
    pass


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Wrong(fault)


def require_none(names: Iterable[str], fault: str) -> None:
    if found := sorted(map(str, names)):
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        raise Wrong(f"{fault}: {found[0]}{more}")


def error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return float("inf")
    return float((found.double() - expected).norm() / expected.double().norm().clamp(min=1e-300))


def tensors_in(folder: Path) -> dict[str, Tensor]:
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


class Yardstick:
    """Holds results to the errors of an emulation. Most need only its first draw."""

    def __init__(self, expected: Results, draw: Callable[[int], Results]) -> None:
        self.expected, self._draw = expected, draw
        self._errors: list[dict[str, float]] = []
        sizes = {key: float(x.square().mean().sqrt()) for key, x in expected.items()}
        usual = sorted(sizes.values())[len(sizes) // 2]
        # The rest are zero but for rounding, as the gradient of a key's bias is.
        self.significant = {key for key, size in sizes.items() if size > 1e-3 * usual} | {OUTPUT}

    def _emulated_error(self, key: str, draw: int) -> float:
        if draw == len(self._errors):
            found = self._draw(draw)
            self._errors.append({k: error(found[k], x) for k, x in self.expected.items()})
        return self._errors[draw][key]

    def hold(self, found: Results, other_error: float = 0.0) -> float:
        """Returns the output's error."""
        for key in sorted(self.significant & found.keys()):
            size = error(found[key], self.expected[key])
            bounds = (self._emulated_error(key, draw) + other_error for draw in range(DRAWS))
            if not (size <= FP32_ERROR or any(size <= MARGIN * bound for bound in bounds)):
                most = max(errors[key] for errors in self._errors)
                raise Wrong(f"{key} is off by {size:.2%}, and the emulation's by {most:.2%}")
        return error(found[OUTPUT], self.expected[OUTPUT])


class Subject:
    """Building one runs none of our code, so we are not to blame if that fails."""

    def __init__(self, name: str, folder: Path) -> None:
        self.stock, self.folder = models.build(name), folder
        self.inputs = models.batch(name, self.stock)
        self.trained, inferred = self.step(self.copy()), self.infer(self.copy())
        require(all(x.isfinite().all() for x in self.trained.values()), "it gives NaN or inf")
        self.copy().save_pretrained(folder / "plain")
        self.keys = set(tensors_in(folder / "plain"))
        self.reopened = self.open(folder / "plain")
        found = self.infer(copy.deepcopy(self.reopened))
        require(error(found[OUTPUT], inferred[OUTPUT]) < FP32_ERROR, "its own save reopens wrongly")

        self.layers: list[str] = []  # those that convert takes
        self.errors: dict[str, float] = {}  # of the output, by stage
        self.exported: list[int] = []  # how many weights each export holds in FP8
        self.exact = Yardstick(
            self.trained, lambda draw: self.step(emulation.jittered(self.stock, draw))
        )
        self.training = Yardstick(
            self.trained, lambda draw: self.step(emulation.converted(self.stock, self.layers, draw))
        )
        self.frozen_training = Yardstick(
            self.trained, lambda draw: self.step(emulation.frozen(self.stock, self.layers, draw))
        )
        self.inference = Yardstick(
            inferred, lambda draw: self.infer(emulation.frozen(self.stock, self.layers, draw))
        )

    def copy(self) -> Any:
        return copy.deepcopy(self.stock)

    def open(self, folder: Path, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        model, report = type(self.stock).from_pretrained(
            folder, dtype=dtype, output_loading_info=True, **options
        )
        for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
            require_none(report[kind], f"transformers reports {kind}")
        return model

    def _output(self, model: Any) -> Tensor:
        torch.manual_seed(0)
        inputs = {
            key: x.to(model.dtype) if torch.is_tensor(x) and x.is_floating_point() else x
            for key, x in self.inputs.items()
        }
        output: Tensor = model(**inputs)[0]
        return output

    @torch.no_grad()
    def infer(self, model: Any) -> Results:
        return {OUTPUT: self._output(model.eval())}

    def step(self, model: Any) -> Results:
        """The output, and each gradient of a loss that weighs every output differently."""
        model.train().zero_grad()
        output = self._output(model)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
        output.backward(weights.to(output.dtype))
        grads = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
        return {OUTPUT: output.detach(), **grads}

    def generate(self, model: Any) -> Tensor:
        """The logits of a prompt's last token, and of one more that reads the cache."""
        torch.manual_seed(0)
        inputs = {
            k: x for k, x in self.inputs.items() if k not in ("use_cache", "decoder_input_ids")
        }
        options = {"max_new_tokens": 2, "do_sample": False, "use_cache": True}
        found = model.eval().generate(
            **inputs, **options, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(found.logits)
