"""A model's modules under the names that readers know, however it is wrapped or spread."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from transformer_fp8._core.torch_internals import (
    WRAPPED_MODULE_NAMES,
    is_dtensor,
    saved_tensor_names,
)
from transformer_fp8._export import adapters
from transformer_fp8._weights.store import store_of

_REPLICATING = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Holder(NamedTuple):
    """A module, and the PEFT layer around it if there is one."""

    name: str
    module: nn.Module
    adapter: nn.Module | None = None

    def key(self, attribute: str) -> str:
        return f"{self.name}.{attribute}" if self.name else attribute

    def tensors(self) -> dict[str, Tensor]:
        """What the stock module would save."""
        scales = store_of(self.module).scale_names(self.module)
        names = saved_tensor_names(self.module)
        return {name: getattr(self.module, name) for name in names if name not in scales}


def _is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def is_spread(model: nn.Module) -> bool:
    return any(
        _is_fsdp1(module)
        or isinstance(module, nn.parallel.DistributedDataParallel)
        or hasattr(module, "reshard")
        or any(is_dtensor(p) for p in module.parameters(recurse=False))
        for module in model.modules()
    )


def _inside(module: nn.Module) -> nn.Module | None:
    """What a wrapper stands for. Anyone may call a child `module`, so that name proves nothing."""
    for name, child in module.named_children():
        if name == "module":
            averages = hasattr(child, "save_pretrained") and len(module._modules) == 1
            if isinstance(module, _REPLICATING) or (averages and not module._parameters):
                return child
        elif name in WRAPPED_MODULE_NAMES:
            return child
    return adapters.inside(module)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DDP, FSDP1, checkpointing, torch.compile and PEFT's models."""
    while (inner := _inside(module)) is not None:
        module = inner
    return module


def holders(model: nn.Module) -> Iterator[Holder]:
    """In the order of a state dict. FSDP1 gathers a unit for as long as its members are visited.

    A DTensor is left for `whole` to gather.
    """
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
    return _visit("", model)


def _visit(name: str, module: nn.Module) -> Iterator[Holder]:
    if adapters.is_layer(module):
        base = module
        while adapters.is_layer(base):
            base = unwrapped(base.get_submodule("base_layer"))
        with _gathered(module.modules()):
            yield Holder(name, base, module)
        return
    with _gathered([module]):
        if (inner := _inside(module)) is not None:
            yield from _visit(name, inner)
            return
        holder = Holder(name, module)
        yield holder
        for attribute, child in module._modules.items():
            if child is not None:
                yield from _visit(holder.key(attribute), child)


@contextlib.contextmanager
def _gathered(modules: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for unit in filter(_is_fsdp1, modules):
            summon = unit.summon_full_params
            stack.enter_context(summon(unit, recurse=False, writeback=False))  # type: ignore[operator]
        yield


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
