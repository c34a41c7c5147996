"""The alias's layers: subclasses of ours that answer to Transformer Engine's module name.

They cannot be ours themselves. Models and Lightning tell its layers by `__module__`, and PEFT
refuses to merge into any instance of its `Linear`, which would take in every converted layer.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from transformer_fp8._core.devices import working_device
from transformer_fp8._integrations.transformer_engine import conversion


def aliased(public: Any) -> Any:
    """The subclass for a public layer, and anything else as it is."""
    is_layer = isinstance(public, type) and issubclass(public, nn.Module)
    return (
        _subclass(public) if is_layer and public.__module__ == "transformer_fp8.pytorch" else public
    )


@functools.cache
def _subclass(ours: Any) -> type:
    @functools.wraps(ours.__init__)
    def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        # These programs count on a card being the default.
        device = working_device()
        with contextlib.nullcontext() if device == torch.get_default_device() else device:
            ours.__init__(self, *args, **kwargs)
        for part in self.modules():
            part.__class__ = aliased(type(part))
        conversion.note_new(self, args, kwargs)

    def load(self: nn.Module, *args: Any) -> None:
        conversion.note_loaded(self)
        ours._load_from_state_dict(self, *args)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not _subclass(ours):
            return ours.__reduce_ex__(self, protocol)
        return _blank_alias, (ours,), self.__getstate__()

    namespace = {
        "__module__": "transformer_engine.pytorch",
        "__doc__": ours.__doc__,
        "_alias_of": ours,
    }
    methods = {"__init__": construct, "_load_from_state_dict": load, "__reduce_ex__": reduce}
    return type(ours.__name__, (ours,), namespace | methods)


def _blank_alias(ours: type) -> object:
    """So a pickle names our classes only, and loads where no alias has been made."""
    return object.__new__(_subclass(ours))
