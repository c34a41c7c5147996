"""The names under which pickles find our classes and functions. A name here is kept for good.

Public ones are found in `transformer_fp8` itself, and the others in this module. So private modules
are free to move.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from torch import nn

from transformer_fp8._attention.cache import Step
from transformer_fp8._attention.packing import Packing
from transformer_fp8._convert.classes import _blank
from transformer_fp8._convert.record import Record, Root
from transformer_fp8._convert.summary import LayerSummary, Summary
from transformer_fp8._delayed.meta import TensorMeta
from transformer_fp8._diagnose.quantize import QuantizedTensor
from transformer_fp8._diagnose.ranking import LayerGroup
from transformer_fp8._diagnose.report import Finding, LayerReport, Report
from transformer_fp8._export.account import Exported
from transformer_fp8._integrations.experts import Experts, Llama4Experts
from transformer_fp8._integrations.fusion.attention import FusedAttention
from transformer_fp8._integrations.fusion.block import FusedBranches
from transformer_fp8._integrations.fusion.choice import FusedChoice
from transformer_fp8._integrations.fusion.mlp import FusedFeedForward, FusedMLP
from transformer_fp8._integrations.fusion.norm import FusedNorm
from transformer_fp8._integrations.fusion.version_1 import FusedBlock
from transformer_fp8._integrations.loss.model import FusedLoss
from transformer_fp8._integrations.pretrained import SavesValues, warn_if_saved_by_parent
from transformer_fp8._integrations.transformer_engine.layers import _blank_alias
from transformer_fp8._modules.fused import te_init
from transformer_fp8._modules.multihead import _L2Normalization
from transformer_fp8._modules.pickling import Version1
from transformer_fp8._precision.regions import Setting
from transformer_fp8._weights.gathered_tensors import ShardedWeight
from transformer_fp8.recipe import _Limits

_KEPT = (
    Experts,
    Exported,
    Finding,
    FusedAttention,
    FusedBlock,
    FusedBranches,
    FusedChoice,
    FusedFeedForward,
    FusedLoss,
    FusedMLP,
    FusedNorm,
    LayerGroup,
    LayerReport,
    LayerSummary,
    Llama4Experts,
    Packing,
    QuantizedTensor,
    Record,
    Report,
    Root,
    SavesValues,
    Setting,
    ShardedWeight,
    Step,
    Summary,
    TensorMeta,
    _L2Normalization,
    _Limits,
    _blank,
    _blank_alias,
    te_init,
    warn_if_saved_by_parent,
)
# Version 1 named the private modules of its day. These are gone, or hold other things now.
_VERSION_1_MODULES = (
    "_attention.core",
    "_attention.multihead",
    "_attention.transformer",
    "_autocast",
    "_convert.blocks",
    "_convert.conv1d",
    "_layers",
    "_layers.fused",
    "_layers.linear",
    "_layers.norm",
    "_parallel.all_gather",
    "_quantize",
    "_scaling",
    "_scaling.layer",
    "_scaling.meta",
    "_scaling.regions",
    "_scaling.saving",
)
Scaling = _Amax = Version1


def __getattr__(name: str) -> Any:
    if name == "Conv1D":  # on demand, since it imports transformers
        from transformer_fp8._integrations.conv1d import Conv1D

        return Conv1D
    package = sys.modules["transformer_fp8"]
    if name in package.__all__:
        return getattr(package, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _version_1_name(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(sys.modules[__name__], name)


def settle_names(package: types.ModuleType) -> None:
    for name in package.__all__:
        if isinstance(public := getattr(package, name), type) and "._" in public.__module__:
            # Models tell Transformer Engine's layers by a module name that holds "pytorch".
            home = ".pytorch" if issubclass(public, nn.Module) else ""
            public.__module__ = package.__name__ + home
    for kept in _KEPT:
        kept.__module__ = __name__
    for name in _VERSION_1_MODULES:
        alias = types.ModuleType(f"{package.__name__}.{name}")
        vars(alias)["__getattr__"] = _version_1_name
        sys.modules[alias.__name__] = alias
