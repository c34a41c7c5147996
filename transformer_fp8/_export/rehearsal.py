"""Has transformers prepare a skeleton for the export, as it would before reading one.

Its quantisers change both the model and the mapping of keys, and what they lose they initialise.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

from transformer_fp8._export.forms import COMPRESSED_TENSORS, FP8


def rehearse(
    skeleton: Any, quantization: dict[str, Any], disk_keys: Collection[str], fp8: list[str]
) -> None:
    """Raises if the export would be misread. It spoils the skeleton."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming
    from transformers.quantizers import AutoHfQuantizer

    kind, format = type(skeleton).__name__, quantization["quant_method"]
    _check_nothing_is_replaced(skeleton, format, fp8)
    # The other reader needs a library that writing does not, and treats conversions as this does.
    config = copy.deepcopy(quantization) if format == FP8 else {"quant_method": FP8}
    reader = AutoHfQuantizer.from_config(config, pre_quantized=True)
    own = {tuple(step.source_patterns) for step in get_model_conversion_mapping(skeleton)}
    try:
        if format == FP8 and fp8:
            reader.preprocess_model(skeleton)
        steps = get_model_conversion_mapping(skeleton, hf_quantizer=reader)
    except ValueError as error:
        raise ValueError(f"transformers cannot read {kind} in FP8: {error}") from error
    if format != FP8:
        return

    known = skeleton.state_dict()
    places = {key.rpartition(".")[0] for key in known if key.endswith("scale_inv")}
    if faults := places ^ set(fp8):
        raise ValueError(
            f"on a GPU, transformers would read {min(faults)} in the wrong precision. Pass "
            f"format={COMPRESSED_TENSORS!r}."
        )
    # These find other vendors' names for scales. A key that the model has is safe from them.
    added = [
        s for s in steps if isinstance(s, WeightRenaming) and tuple(s.source_patterns) not in own
    ]
    for key in (key for key in disk_keys if key not in known):
        if any(step.rename_source_key(key)[1] for step in added):
            raise ValueError(
                f"transformers' reader of format={FP8!r} would take {key} for a weight's scale, "
                f"and lose it. Pass format={COMPRESSED_TENSORS!r}."
            )


def _check_nothing_is_replaced(skeleton: Any, format: str, fp8: list[str]) -> None:
    """Experts in FP8 are written with the keys of what replaces them."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    for name, module in skeleton.named_modules():
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        if patch is not None and format in patch["quantization_methods"] and name not in fp8:
            other = COMPRESSED_TENSORS if format == FP8 else FP8
            raise ValueError(
                f"transformers' reader of format={format!r} replaces {name} "
                f"({type(module).__name__}) with layers that have other keys. Pass "
                f"format={other!r}."
            )
