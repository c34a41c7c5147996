"""transformers' own mapping between the keys of a model and the keys of its checkpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor


class Conversions:
    def __init__(self, skeleton: Any, model: Any) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._loading, self._skeleton = loading, skeleton
        self._reading = get_model_conversion_mapping(skeleton)
        # As in `save_pretrained`: a model that was loaded goes back to the names that it came with.
        used = getattr(model, "_weight_conversions", None)
        saving = [stock for step in used or () for stock in self._without_quantiser(step)]
        # An adapter or a `key_mapping` leaves steps there that no reader would take.
        known = set(map(_identity, self._reading))
        # Experts that came as one tensor go out as published, the only way that they can be FP8.
        needed = {_identity(step) for step in self._converters(self._reading) if _stacks(step)}
        if used is not None and needed <= set(map(_identity, saving)) <= known:
            skeleton._weight_conversions = saving
        else:
            saving = get_model_conversion_mapping(skeleton, add_legacy=False)
        self._saving_converters = [step.reverse_transform() for step in self._converters(saving)]
        self._saving_converters.reverse()

    def _converters(self, steps: list[Any]) -> list[Any]:
        return [step for step in steps if isinstance(step, self._loading.WeightConverter)]

    def _without_quantiser(self, step: Any) -> list[Any]:
        """A quantiser adds steps for its scales, and wraps the model's own. Undoing those would
        quantise the weights again."""
        sources = _patterns(step._original_source_patterns)
        if not isinstance(step, self._loading.WeightConverter):
            targets = step._original_target_patterns
            return [] if any("weight_scale" in target for target in targets) else [step]
        return [
            stock
            for stock in self._converters(self._reading)
            if _patterns(stock._original_source_patterns) <= sources
            and _patterns(stock._original_target_patterns)
            == _patterns(step._original_target_patterns)
            and stock.scope_prefix == step.scope_prefix
        ][:1]

    def batches(self, keys: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """For each key that is more than renamed, the keys that are converted with it."""
        found = defaultdict(list)
        for key in keys:
            target, pattern = self._loading.rename_source_key(key, [], self._saving_converters)
            if pattern is not None:
                found[target].append(key)
        return {key: tuple(batch) for batch in found.values() for key in batch}

    def reverted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            return self._loading.revert_weight_conversion(self._skeleton, tensors)
        except Exception as error:
            raise ValueError(
                f"transformers cannot give {type(self._skeleton).__name__}'s weights the form "
                f"that they have on disk: {error!r}"
            ) from error

    def finds_scale(self, disk_key: str, scale_name: str) -> bool:
        """Whether a scale that is written beside this weight reaches the same layer."""
        converters = self._converters(self._reading)
        renamings = [step for step in self._reading if step not in converters]
        scale_key = disk_key.removesuffix("weight") + scale_name
        weight, _ = self._loading.rename_source_key(disk_key, renamings, converters)
        scale, pattern = self._loading.rename_source_key(scale_key, renamings, converters)
        beside = weight.removesuffix("weight") + scale_name
        return disk_key.endswith(".weight") and pattern is None and scale == beside

    def read_as(self, entry: str) -> set[str]:
        """Entries of the skip list are renamed like keys: with a final dot, or in 5.17 without."""
        results = set()
        for ending in ("", "."):
            name = entry + ending
            for step in self._reading:
                name, _ = step.rename_source_key(name)
            results.add(name.removesuffix(ending))
        return results


def _stacks(converter: Any) -> bool:
    return any(type(step).__name__ == "MergeModulelist" for step in converter.operations)


def _identity(step: Any) -> tuple[Any, ...]:
    sources, targets = step._original_source_patterns, step._original_target_patterns
    return tuple(sources), tuple(targets), step.scope_prefix


def _patterns(patterns: list[str]) -> set[str]:
    return {pattern.removesuffix("$") for pattern in patterns}
