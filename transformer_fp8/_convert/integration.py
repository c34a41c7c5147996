"""Where knowledge of another library joins in. `_integrations` fills the list."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from transformer_fp8._modules.base import Fp8Module


class Published(NamedTuple):
    """A weight that somebody else has rounded to FP8."""

    layer: Any
    key: str  # for errors
    data: Tensor
    scale: Tensor  # in any form that checkpoints have
    dtype: torch.dtype  # that the layer should show
    attribute: str = "weight"


class ExpertStacks(NamedTuple):
    """How a module holds its experts: as parameters of shape [experts, out, in]."""

    names: tuple[str, ...]  # one for each product
    flipped: bool  # they are [experts, in, out]
    obstacle: str | None = None  # why our layer cannot stand in for it


class Integration(Protocol):
    def linear_base(self, module: nn.Module) -> type[nn.Module] | None:
        """The library's own class of linear layer, if the module is one."""

    def expert_stacks(self, module: nn.Module) -> ExpertStacks | None:
        """None unless the module is the library's own kind of experts."""

    def fp8_class(self, module: nn.Module) -> type[Fp8Module]:
        """Our layer for either kind of module."""

    def kept_wide(self, model: nn.Module) -> set[int]:
        """The ids of the modules that the model's class wants in FP32."""

    def fused_groups(self, model: nn.Module) -> list[list[nn.Module]]:
        """The layers that one operator runs together, if all are converted. Each may be wrapped."""

    def has_published(self, model: nn.Module) -> bool: ...

    def published(self, model: nn.Module) -> list[Published]:
        """The layers that the library holds in FP8. Raises if any cannot be adopted."""

    def adopting(self, model: nn.Module) -> None:
        """Makes those layers stock ones, whose weights are then replaced."""

    def converted(self, model: nn.Module, fuse: bool, fp8_eval: bool) -> None: ...

    def check_fused_loss(self, model: nn.Module) -> None:
        """Raises if the model has no loss to fuse."""

    def set_fused_loss(self, model: nn.Module, wanted: bool) -> None: ...

    def frozen(self, model: nn.Module) -> None: ...

    def reverting(self, model: nn.Module) -> None: ...

    def describe(self, model: nn.Module) -> list[str]:
        """Lines for `summary`."""


integrations: list[Integration] = []
