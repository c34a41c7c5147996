"""transformers, which we never import first: a model of theirs has done that already."""

from __future__ import annotations

import sys

from torch import nn

from transformer_fp8._convert.integration import ExpertStacks, Published
from transformer_fp8._integrations import experts, fp32_modules, pretrained
from transformer_fp8._integrations.checkpoints import loaded
from transformer_fp8._integrations.fusion import apply
from transformer_fp8._integrations.loss import model as loss
from transformer_fp8._modules.base import Fp8Module


class HuggingFace:
    def linear_base(self, module: nn.Module) -> type[nn.Module] | None:
        conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
        return conv1d if conv1d is not None and isinstance(module, conv1d) else None

    def expert_stacks(self, module: nn.Module) -> ExpertStacks | None:
        return experts.stacks_of(module)

    def fp8_class(self, module: nn.Module) -> type[Fp8Module]:
        if experts.stacks_of(module) is not None:
            return experts.fp8_class(module)
        from transformer_fp8._integrations.conv1d import Conv1D

        return Conv1D

    def kept_wide(self, model: nn.Module) -> set[int]:
        return fp32_modules.kept_in_fp32(model)

    def fused_groups(self, model: nn.Module) -> list[list[nn.Module]]:
        return list(apply.groups(model))

    def has_published(self, model: nn.Module) -> bool:
        return loaded.has_fp8_layers(model)

    def published(self, model: nn.Module) -> list[Published]:
        return loaded.published(model)

    def adopting(self, model: nn.Module) -> None:
        loaded.strip(model)

    def converted(self, model: nn.Module, fuse: bool, fp8_eval: bool) -> None:
        if fuse:
            apply.fuse(model, fp8_eval)
        else:
            apply.unfuse(model)

    def check_fused_loss(self, model: nn.Module) -> None:
        loss.check(model)

    def set_fused_loss(self, model: nn.Module, wanted: bool) -> None:
        if wanted:
            loss.fuse(model)
        else:
            loss.unfuse(model)

    def frozen(self, model: nn.Module) -> None:
        pretrained.guard(model)

    def reverting(self, model: nn.Module) -> None:
        apply.unfuse(model)
        pretrained.unguard(model)
        loss.unfuse(model)

    def describe(self, model: nn.Module) -> list[str]:
        return apply.describe(model) + loss.describe(model)
