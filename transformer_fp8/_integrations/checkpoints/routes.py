"""Where transformers will put each tensor of a checkpoint, by its own renamings and converters."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from transformers import core_model_loading as hf

# These move elements and compute nothing, so that scales can take the same way as their bytes.
_REARRANGEMENTS = {
    "Chunk",
    "Concatenate",
    "Conv3dToLinear",
    "ErnieFuseAndSplitTextVisionExperts",
    "Interleave",
    "MergeModulelist",
    "PermuteForRope",
    "Split",
    "SplitModulelist",
    "Transpose",
    "VisionFuseAndPermuteForRope",
}


@dataclasses.dataclass
class Route:
    """Tensors that are loaded together: one that is at most renamed, or those of one converter."""

    target: str  # the first, if the converter splits
    converter: Any
    sources: dict[str, str | None] = dataclasses.field(default_factory=dict)  # key: its pattern

    @property
    def first_key(self) -> str:
        return next(iter(self.sources))

    def computing_step(self) -> str | None:
        steps = (type(step).__name__ for step in getattr(self.converter, "operations", ()))
        return next((step for step in steps if step not in _REARRANGEMENTS), None)

    def only_stacks(self) -> bool:
        """Whether it does the same to tensors of any size, and gives one."""
        return self.converter is not None and all(
            type(step).__name__ in ("Concatenate", "MergeModulelist", "Transpose")
            and not getattr(step, "check_dims", False)
            for step in self.converter.operations
        )

    def joins(self) -> bool:
        """Whether it puts different kinds of matrix end to end, such as gate and up."""
        return len(set(self.sources.values())) > 1

    def follow(self, model: Any, tensor_of: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """What each target would get, if the checkpoint held these tensors."""
        if self.converter is None:
            return {self.target: tensor_of(self.first_key)}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources.items():
            converter.add_tensor(self.target, key, pattern, tensor_of(key))
        return unlisted(converter.convert(self.target, model=model, config=model.config))


def unlisted(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: t[0] if isinstance(t, list) else t for name, t in tensors.items()}


def places(model: Any) -> dict[str, Tensor]:
    return {name: t for name, t in model.state_dict().items() if isinstance(t, Tensor)}


def routes(model: Any, keys: Iterable[str], conversions: list[Any]) -> dict[str, Route]:
    """By first target. Keys that the model has no place for are left out."""
    conversions = copy.deepcopy(conversions)  # they remember what they have matched
    renamings = [each for each in conversions if isinstance(each, hf.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, hf.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    own, prefix = places(model), model.base_model_prefix
    found: dict[str, Route] = {}
    for key in sorted(keys, key=hf.dot_natural_key):
        target, pattern = hf.rename_source_key(key, renamings, converters, prefix, own)
        if target not in own and key in own:
            target, pattern = hf.rename_source_key(key, [], [], prefix, own)
        if target in own:
            route = found.setdefault(target, Route(target, by_pattern.get(pattern)))
            route.sources[key] = pattern
    return found
