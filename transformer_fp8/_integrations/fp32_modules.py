"""The modules that a Hugging Face model's class says must not lose precision."""

from __future__ import annotations

import re

from torch import nn

from transformer_fp8._core.models import plain_name

_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def kept_in_fp32(model: nn.Module) -> set[int]:
    """Their ids. As in transformers, an entry is a pattern for any part of a parameter's name."""
    kept = set()
    for owner in model.modules():
        # A wrapper such as PEFT's passes on the attributes of the model inside.
        lists = (getattr(owner, name) for name in _LISTS if hasattr(type(owner), name))
        entries = [entry.replace("*", ".*") for entries in lists for entry in entries or ()]
        if entries:
            pattern = re.compile("|".join(entries))
            for path, module in owner.named_modules():
                if pattern.search(plain_name(path).removesuffix(".base_layer") + ".weight"):
                    kept.add(id(module))
    return kept
