"""A rank's part of a split parameter, as state dicts hold it.

Distributed checkpoints (DCP) take a plain tensor to be the same on all ranks, and would keep one
rank's part and drop the others. So an entry has the whole shape, and tells DCP which pieces it
holds. A DTensor cannot: a stacked weight, such as gate and value, is cut section by section.
"""

from __future__ import annotations

from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from transformer_fp8._core import torch_internals
from transformer_fp8._core.groups import find_group
from transformer_fp8._core.torch_internals import (
    WrapperTensor,
    is_dtensor,
    local_origin,
    local_tensor,
    pytree,
)
from transformer_fp8._core.warnings import warn_once

aten = torch.ops.aten
# An attribute of a part that `torch.save` wrote: [version, rank, number of ranks].
_SAVED_MARK, _SAVED_VERSION = "tensor_parallel_part", 1
# With the pointwise operators, those that mean the same for a part as for the whole.
_PARTWISE = (
    *(aten.alias, aten.detach, aten.clone, aten.copy_, aten.empty_like, aten.zeros_like),
    *(aten.zero_, aten.fill_, aten.equal, aten.is_pinned, *torch_internals.MOVES),
)


class Cut(NamedTuple):
    """Each rank holds its share of every section, in order."""

    axis: int
    sections: tuple[int, ...]  # their lengths in the whole tensor
    size: int
    rank: int
    group: str | None

    def whole_shape(self, part: Tensor) -> list[int]:
        return [sum(self.sections) if i == self.axis else n for i, n in enumerate(part.shape)]


class Piece(NamedTuple):
    origin: tuple[int, ...]  # in the whole tensor
    values: Tensor


def pieces(part: Tensor, cut: Cut) -> Iterator[Piece]:
    """Views of the memory that this rank holds, which under FSDP2 is less than its part."""
    held = local_tensor(part)
    origin = list(local_origin(part)) if is_dtensor(part) else [0] * part.dim()
    first, end = origin[cut.axis], origin[cut.axis] + held.shape[cut.axis]
    in_part = in_whole = 0
    for section in cut.sections:
        share = section // cut.size
        start, stop = max(first, in_part), min(end, in_part + share)
        if start < stop and held.numel():
            origin[cut.axis] = in_whole + cut.rank * share + start - in_part
            yield Piece(tuple(origin), held.narrow(cut.axis, start - first, stop - start))
        in_part, in_whole = in_part + share, in_whole + section


def copy_from_whole(part: Tensor, cut: Cut, whole: Tensor) -> Tensor:
    for origin, values in pieces(part, cut):
        ranges = zip(origin, values.shape, strict=True)
        values.copy_(whole[tuple(slice(start, start + length) for start, length in ranges)])
    return part


def _check_rank(rank: int, size: int, cut: Cut, key: str) -> None:
    if (rank, size) != (cut.rank, cut.size):
        raise ValueError(
            f"{key} is the part of rank {rank} of {size}, but this layer is rank {cut.rank} of "
            f"{cut.size}. Load this rank's own part or the full_tensor(), or go through DCP."
        )


def part_from(entry: Any, parameter: Tensor, cut: Cut, key: str) -> Any:
    """This rank's part of a state dict's entry, which may be a `Shard`, whole or a part already."""
    if isinstance(entry, Shard):
        _check_rank(entry.cut.rank, entry.cut.size, cut, key)
        if entry.cut._replace(group=cut.group) != cut:
            raise ValueError(f"{key} is cut as {entry.cut[:2]}, but this layer as {cut[:2]}")
        return entry.part
    if (mark := getattr(entry, _SAVED_MARK, None)) is not None:
        version, *place = mark
        if version != _SAVED_VERSION:
            raise ValueError(f"{key} is a part of version {version}. Upgrade transformer_fp8.")
        rank, size = place
        _check_rank(rank, size, cut, key)
    if isinstance(entry, Tensor) and list(entry.shape) == cut.whole_shape(parameter):
        if is_dtensor(entry):  # torch's set_model_state_dict shards a full one for FSDP2
            entry = entry.full_tensor()  # type: ignore[attr-defined]
        device = entry.device if parameter.is_meta else None
        part = torch.empty_like(parameter.detach(), dtype=entry.dtype, device=device)
        return copy_from_whole(part, cut, entry.detach())
    return entry


class Shard(WrapperTensor):
    """Has the whole shape. `to_local()` gives this rank's part, and `full_tensor()` gathers."""

    part: Tensor
    cut: Cut

    def __new__(cls, part: Tensor, cut: Cut) -> Any:
        shard = cls.of_shape(cut.whole_shape(part), part.dtype, part.device)
        shard.part, shard.cut = part, cut
        return shard

    def to_local(self) -> Tensor:
        return self.part

    def full_tensor(self) -> Tensor:
        """All ranks must call it together."""
        part: Any = self.part
        own = (part.full_tensor() if is_dtensor(part) else part).contiguous()
        cut = self.cut
        if cut.group is None:
            raise RuntimeError("full_tensor() needs the tp_group: call set_tensor_parallel_group")
        parts = [torch.empty_like(own) for _ in range(cut.size)]
        dist.all_gather(parts, own, find_group(cut.group))
        shares = [section // cut.size for section in cut.sections]
        by_section = zip(*(each.split(shares, cut.axis) for each in parts), strict=True)
        return torch.cat([share for section in by_section for share in section], cut.axis)

    def dense(self) -> Tensor:
        raise _refusal("reading the values")

    def __repr__(self) -> str:  # type: ignore[override]
        whole = tuple(self.shape)
        return f"Shard(rank {self.cut.rank} of {self.cut.size}, whole shape {whole}, {self.part!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` writes this rank's part as an ordinary tensor, as Transformer Engine's."""
        warn_once(
            "torch.save writes only this rank's part of a tensor-parallel weight, even after "
            "full_state_dict=True. Save on every rank, use DCP, or take each entry's full_tensor()."
        )
        saved = self.part.detach()
        setattr(saved, _SAVED_MARK, [_SAVED_VERSION, self.cut.rank, self.cut.size])
        return saved.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        return Shard(self.part.clone(), self.cut)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        first = next(tensor for tensor in tensors if isinstance(tensor, Shard))
        if func is aten.copy_.default and args[0] is first:
            first.part.copy_(part_from(args[1], first.part, first.cut, "the source"))
            return first
        if func is aten.new_empty.default and list(args[1]) == list(first.shape):  # to stage it
            return Shard(aten.empty_like(first.part, **kwargs), first.cut)
        alike = all(t.cut == first.cut if isinstance(t, Shard) else t.dim() == 0 for t in tensors)
        if not (alike and (func.overloadpacket in _PARTWISE or torch.Tag.pointwise in func.tags)):
            raise _refusal(str(func))
        args, kwargs = pytree.tree_map_only(Shard, Shard.to_local, (args, kwargs))
        result = func(*args, **kwargs)
        return pytree.tree_map_only(Tensor, lambda part: Shard(part, first.cut), result)

    # DCP's protocol

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        held = pieces(self.part, self.cut)
        return [ChunkStorageMetadata(torch.Size(origin), values.shape) for origin, values in held]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(local_tensor(self.part))
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return dict(pieces(self.part, self.cut))[tuple(index.offset)]


# DCP may hand a state dict to another process, where an entry must still know its place.
ForkingPickler.register(Shard, lambda shard: (Shard, (shard.part, shard.cut)))


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} is not implemented for a state dict's entry of a tensor-parallel layer. Use its "
        "to_local() for this rank's part, or its full_tensor()."
    )
