"""FSDP2's all-gather in FP8.

A weight is a `ShardedWeight` at rest, which casts its shard with the whole weight's amax, and a
`GatheredWeight` while in use, which holds only the bytes.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _pytree as pytree

from transformer_fp8 import _plan
from transformer_fp8._extension import ops
from transformer_fp8._scaling.groups import find_group
from transformer_fp8._scaling.regions import in_backward

aten = torch.ops.aten
# What FSDP, DTensor and `.to()` do to a parameter's data. The result is still that parameter.
_VIEWS = (aten.detach, aten.alias, aten.view, aten.as_strided, aten.slice, aten.split, aten.t)
_COPIES = (
    aten.clone,
    aten._to_copy,
    aten.empty_like,
    aten.new_zeros,
    aten._pin_memory,
    aten.constant_pad_nd,
)
_MEASURED = (_plan.E4M3, _plan.MEASURED, 0, 0)


def _shell(kind: Any, like: Tensor, dtype: torch.dtype) -> Any:
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=like.device
    )


class _Amax:
    """The whole weight's amax, shared by a shard's views. None once the shard has been written."""

    value: Tensor | None = None


class ShardedWeight(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, plain: Tensor, amax: _Amax | None = None) -> ShardedWeight:
        shell: ShardedWeight = _shell(cls, plain, plain.dtype)
        return shell

    def __init__(self, plain: Tensor, amax: _Amax | None = None) -> None:
        self.plain, self.whole = plain, amax or _Amax()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(function._schema.arguments):
            if argument.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                for tensor in pytree.tree_leaves(written):
                    if isinstance(tensor, cls):
                        tensor.whole.value = None
        plain_args, plain_kwargs = pytree.tree_map_only(cls, lambda t: t.plain, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if function.overloadpacket in _VIEWS:
            return pytree.tree_map_only(Tensor, lambda t: cls(t, args[0].whole), result)
        return cls(result) if function.overloadpacket in _COPIES else result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> ShardedWeight:
        return ShardedWeight(inner["plain"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.plain})"

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], Tensor]:
        group = mesh.get_group()
        _gathered[module] = (weakref.ref(self), group.group_name)
        if self.whole.value is None:
            # Alone: after a load, the ranks need not know the same set of changed shards.
            _reduce([self], group)
        assert self.whole.value is not None

        # Rounding keeps order, so the rounded amax is the amax of the rounded weight.
        dtype = mp_policy.param_dtype or self.dtype
        _, _, margin, power_of_two = _plan.rule(module.recipe._fields, _plan.WEIGHT)
        amax = self.whole.value.to(dtype).view(1, 1)
        record = ops.cast([amax], (_plan.E4M3, _plan.MEASURED, margin, power_of_two), data=False)[2]
        data = ops.cast(
            [self.plain.to(dtype)], (_plan.E4M3, _plan.STORED, 0, 0), record, measure=False
        )[0]
        rows, cols = self.shape
        spare = -(-outer_size[0] // group.size()) - rows if cols == outer_size[1] else 0
        data = data[:rows, :cols]
        return ((F.pad(data, (0, 0, 0, spare)) if spare else data).contiguous(),), record

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], record: Tensor, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        if out is None:
            return GatheredWeight(outputs[0], record, dtype), outputs
        getattr(out, "_local_tensor", out).record = record
        return None


class GatheredWeight(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, codes: Tensor, record: Tensor, dtype: torch.dtype) -> GatheredWeight:
        shell: GatheredWeight = _shell(cls, codes, dtype)
        return shell

    def __init__(self, codes: Tensor, record: Tensor, dtype: torch.dtype) -> None:
        self.codes, self.record = codes, record

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.overloadpacket not in _VIEWS or function.overloadpacket is aten.split:
            raise RuntimeError(
                f"{function} needs a weight in high precision, but with fp8_all_gather=True it was "
                "gathered in FP8. Leave FP8 on, or convert without fp8_all_gather."
            )
        weight, *rest = args
        return cls(function(weight.codes, *rest, **kwargs or {}), weight.record, weight.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "record"], self.dtype

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], dtype: torch.dtype, *_: Any
    ) -> GatheredWeight:
        return GatheredWeight(inner["codes"], inner["record"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({tuple(self.shape)}, {self.dtype})"


# In order of each module's first use, which FSDP requires to be the same on every rank. The shards'
# own order is not: loading a checkpoint replaces a short one, on its rank alone.
_gathered: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[ShardedWeight], str]] = (
    weakref.WeakKeyDictionary()
)


def _reduce(shards: list[ShardedWeight], group: Any) -> None:
    records = [ops.cast([shard.plain], _MEASURED, data=False)[2] for shard in shards]
    amaxes = torch.stack(records)[:, _plan.AMAX].contiguous()
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    for shard, amax in zip(shards, amaxes, strict=True):
        shard.whole.value = amax


def _after_optimizer_step(*_: object) -> None:
    if _gathered and not in_backward():
        _reduce_by_group()


@torch.compiler.disable
def _reduce_by_group() -> None:
    """One all-reduce for each group, over the known weights that have changed."""
    changed: dict[str, list[ShardedWeight]] = {}
    for reference, name in list(_gathered.values()):
        if (shard := reference()) is not None and shard.whole.value is None:
            changed.setdefault(name, []).append(shard)
    for name in sorted(changed):
        if (group := find_group(name)) is not None:
            _reduce(changed[name], group)


def _replace(parameter: Tensor, data: Tensor) -> None:
    """In place, so that ties and optimizers keep hold of the parameter."""
    new = nn.Parameter(data, parameter.requires_grad)
    kept = {k: v for k, v in vars(parameter).items() if k not in ("plain", "whole", "_is_param")}
    vars(new).update(kept)
    torch.utils.swap_tensors(parameter, new)


def wrap(parameter: Tensor) -> None:
    if not isinstance(parameter, ShardedWeight):
        _replace(parameter, ShardedWeight(parameter.data))


def unwrap(parameter: Tensor) -> None:
    if isinstance(parameter, ShardedWeight):
        _replace(parameter, parameter.plain)


def plain(tensor: Any) -> Any:
    """For checkpoints: the same memory, without our class. Writes to it would go unseen, so the
    amax is measured again."""
    local = getattr(tensor, "_local_tensor", None)
    if isinstance(local, ShardedWeight):
        local.whole.value = None
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        return type(tensor).from_local(local.plain, tensor.device_mesh, tensor.placements, **layout)
    if isinstance(tensor if local is None else local, GatheredWeight):
        raise RuntimeError(
            "the weights are gathered in FP8: call reshard() on the FSDP module first"
        )
    return tensor.plain if isinstance(tensor, ShardedWeight) else tensor


register_optimizer_step_post_hook(_after_optimizer_step)
