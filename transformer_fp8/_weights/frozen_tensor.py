"""`FrozenWeight`: FP8 bytes that other code sees as a floating-point tensor.

Reading it decodes a temporary. Views and moves between devices stay frozen. Replacing its values
encodes them, and arithmetic in place raises, since FP8's steps would erase a small update.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from transformer_fp8._core import torch_internals
from transformer_fp8._core.specs import CastSpec
from transformer_fp8._core.torch_internals import WrapperTensor, pytree
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._weights import encoding
from transformer_fp8._weights.encoding import padded_shard
from transformer_fp8._weights.layouts import Layout

aten = torch.ops.aten
_REPLACEMENTS = (
    aten.copy_,
    aten.fill_,
    aten.zero_,
    aten.normal_,
    aten.uniform_,
    aten.index_put_,
    aten.index_copy_,
    aten.index_fill_,
    aten.masked_fill_,
)
_ADVICE = (
    "Merge the adapter into the original weights, or make any other change before freezing or "
    "after transformer_fp8.revert."
)
# The shares of a change that rounding may cost without a warning, and without an error.
_SILENT_LOSS, _LARGEST_LOSS = 0.1, 0.5


class Home(Protocol):
    """The layer that a weight belongs to."""

    def gathers_bytes(self) -> bool: ...

    def show_scales(self, scale_inv: Tensor) -> None: ...


@dataclasses.dataclass(eq=False)
class Frame:
    """A matrix of bytes and its scales, which a frozen weight shares with its views."""

    codes: Tensor  # with no gaps, by rows or by columns
    scale_inv: Tensor  # of the whole weight
    layout: Layout
    origin: tuple[int, int] = (0, 0)  # where `codes` begins in the whole weight
    whole: bool = True  # no other bytes depend on the scales
    power_of_two: bool = False
    home: Home | None = None
    moved: bool = False  # a copy on another device
    # What it takes to follow fully_shard, which chunks a weight and copies one chunk into zeros.
    chunk_shape: torch.Size | None = None
    blank: bool = False
    sharded: bool = False
    unsharded_origin: tuple[int, int] = (0, 0)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        """In the layout of the bytes, so that a view of them is a view of this."""
        values = torch.empty_like(self.codes, dtype=dtype)
        if values.numel() and not values.is_meta:
            values.copy_(encoding.decode(self.codes, self.scale_inv, self.layout, self.origin))
        return values

    def encoded(self, values: Tensor) -> tuple[Tensor, Tensor]:
        spec = CastSpec(grain=self.layout.grain, power_of_two=self.power_of_two)
        return encoding.encode([values], spec, self.layout.flipped)

    def store(self, codes: Tensor, scale_inv: Tensor) -> None:
        self.codes.copy_(codes)
        self.scale_inv.copy_(scale_inv)
        # DDP overwrites buffers with those of rank 0, which need not fit the bytes that this rank
        # has just encoded. So the layer's buffer becomes a mere copy.
        if dist.is_available() and dist.is_initialized() and self.home is not None:
            self.scale_inv = scale_inv
            self.home.show_scales(scale_inv.clone())

    def replaced(self, codes: Tensor, scale_inv: Tensor) -> Frame:
        return dataclasses.replace(
            self, codes=torch.empty_like(self.codes).copy_(codes), scale_inv=scale_inv
        )


class FrozenWeight(WrapperTensor):
    codes: Tensor
    frame: Frame

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Accelerate's offloading rebuilds a parameter so, from its state-dict entry as floats."""
        if isinstance(data, cls):
            return cls.of(data.frame, data.dtype, data.codes).as_parameter()
        codes = data.to(torch.int8)
        readable = data.numel() and not data.is_meta
        is_bytes = readable and data.abs().max() > 1 and torch.equal(codes.to(data.dtype), data)
        return nn.Parameter(codes if is_bytes else data, requires_grad=False)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def of(cls, frame: Frame, dtype: torch.dtype, view: Tensor | None = None) -> FrozenWeight:
        """The frame's matrix, or what a `view` of its bytes shows."""
        codes = frame.codes if view is None else view
        weight: FrozenWeight = cls.shaped_like(codes, dtype)
        weight.codes, weight.frame = codes, frame
        return weight

    @property
    def scale_inv(self) -> Tensor:
        return self.frame.scale_inv

    @property
    def origin(self) -> tuple[int, int]:
        return self.frame.origin

    @property
    def scale_layout(self) -> Layout:
        return self.frame.layout

    def _offset(self) -> int:
        return int(self.codes.storage_offset() - self.frame.codes.storage_offset())

    def _view_of(self, matrix: Tensor) -> Tensor:
        return matrix.as_strided(self.codes.shape, self.codes.stride(), self._offset())

    def dense(self) -> Tensor:
        return self._view_of(self.frame.decoded(self.dtype))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, `reshape`, `to` and the like arrive whole.
        if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        written = torch_internals.written_tensors(function, args, kwargs)
        if targets := [tensor for tensor in written if isinstance(tensor, cls)]:
            return _write(function, targets, args, kwargs)
        if args and isinstance(args[0], cls):
            result = args[0]._without_decoding(function, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        args, kwargs = pytree.tree_map_only(cls, cls.dense, (args, kwargs))
        return function(*args, **kwargs)

    def _without_decoding(self, function: Any, args: Any, kwargs: Any) -> Any:
        frame, packet = self.frame, function.overloadpacket
        if function is aten.view.dtype:
            if args[0] == self.dtype:
                return self.of(frame, self.dtype, self.codes)
            return self.codes.view(args[0]) if args[0] in encoding.BYTE_DTYPES else NotImplemented
        if function.is_view:
            views = function(self.codes, *args, **kwargs)
            if packet is aten.split and dist.is_available() and dist.is_initialized():
                by_rows = views[0].shape[1:] == frame.codes.shape[1:]
                frame.chunk_shape = views[0].shape if by_rows else None
            return pytree.tree_map_only(Tensor, lambda v: self.of(frame, self.dtype, v), views)
        if packet is aten.is_pinned:
            return function(self.codes, *args, **kwargs)
        if kwargs.get("dtype") not in (None, self.dtype):
            return NotImplemented
        if packet in torch_internals.MOVES:
            if packet is aten._to_copy and kwargs.get("device") in (None, self.device):
                return NotImplemented
            options = {k: v for k, v in kwargs.items() if k not in ("dtype", "memory_format")}
            codes, scale_inv = (
                function(t, *args, **options) for t in (frame.codes, frame.scale_inv)
            )
            moved = dataclasses.replace(frame, codes=codes, scale_inv=scale_inv, moved=True)
            return self.of(moved, self.dtype, self._view_of(codes))
        if packet is aten.new_zeros and self._is_room_for_a_shard(torch.Size(args[0])):
            shard = dataclasses.replace(
                frame,
                codes=self.codes.new_zeros(args[0]),
                whole=False,
                moved=False,
                blank=True,
                sharded=True,
                unsharded_origin=frame.unsharded_origin if frame.sharded else frame.origin,
            )
            return self.of(shard, self.dtype)
        return NotImplemented

    def _is_room_for_a_shard(self, shape: torch.Size) -> bool:
        """Whether fully_shard is asking for these zeros, and not, say, an adapter."""
        pads = self.frame.sharded and shape[1:] == self.shape[1:] and shape > self.shape
        return pads or shape == self.frame.chunk_shape

    def _take_chunk(self, chunk: FrozenWeight) -> None:
        self.codes.copy_(chunk.codes)
        row, col = chunk.origin
        self.frame.origin = (row + chunk._offset() // chunk.frame.codes.stride(0), col)
        self.frame.blank = False

    def _describe(self) -> str:
        return f"this {tuple(self.shape)} weight is frozen in FP8"

    def _encode_change(self, old: Tensor, new: Tensor) -> tuple[Tensor, Tensor] | None:
        """Both are the whole frame's values. None means that nothing has changed."""
        if old.is_meta or torch.equal(old, new):
            return None
        if not self.frame.whole:
            raise RuntimeError(
                f"{self._describe()}, and shares its scales with other shards or parts, so it "
                "cannot be written alone. Use load_state_dict."
            )
        codes, scale_inv = self.frame.encoded(new)
        stored = encoding.decode(codes, scale_inv, self.frame.layout).to(new.dtype).float()
        lost = (stored - new).norm() / (new.float() - old).norm()
        if lost > _LARGEST_LOSS:
            raise RuntimeError(
                f"{self._describe()}, whose steps would erase most of this change. {_ADVICE}"
            )
        if lost > _SILENT_LOSS:
            warn_once(
                f"rounding to FP8 cost over {_SILENT_LOSS:.0%} of a change to a frozen weight. "
                f"{_ADVICE}"
            )
        return codes, scale_inv

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """Libraries move, widen, merge and initialise a weight by assigning to this."""
        if isinstance(new, FrozenWeight):
            self._become(new)
            return
        if new.shape != self.shape or not (new.is_floating_point() or new.dtype == torch.int8):
            raise RuntimeError(
                f"{self._describe()}, and cannot become {new.dtype} of shape {tuple(new.shape)}. "
                "Call transformer_fp8.revert first."
            )
        if self.is_meta and not new.is_meta:
            raise RuntimeError(f"{self._describe()} on the meta device. Call to_empty first.")
        # In a new frame, since the caller may have kept the old `.data`.
        frame = self.frame
        with torch.no_grad():
            if new.dtype == torch.int8:
                frame = frame.replaced(frame.codes, frame.scale_inv)
                self._view_of(frame.codes).copy_(new)
            elif not new.is_meta:
                old = frame.decoded(self.dtype).to(new.dtype)
                values = old.clone()
                self._view_of(values).copy_(new)
                if (change := self._encode_change(old, values)) is not None:
                    frame = frame.replaced(*change)
            dtype = new.dtype if new.is_floating_point() else self.dtype
            view = self.codes if frame is self.frame else self._view_of(frame.codes)
            self._become(self.of(frame, dtype, view).to(new.device))

    def _become(self, other: Any) -> None:
        self.take_layout_of(other)
        frame, home = other.frame, self.frame.home
        self.codes = other.codes
        self.frame = frame if frame.home is home else dataclasses.replace(frame, home=home)
        if home is not None and self.is_parameter():
            home.show_scales(self.scale_inv)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad and self.is_parameter():
            raise no_gradient(self)
        # fully_shard moves a weight to its device with nn.Parameter's default, meaning no change.
        return self if self.frame.moved else super().requires_grad_(requires_grad)

    requires_grad = property(Tensor.requires_grad.__get__, requires_grad_)  # type: ignore[attr-defined, assignment, arg-type]

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Asked for by code that is about to hand the memory to a kernel or a collective."""
        return self.clone().contiguous(*args, **kwargs)

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:  # type: ignore[override]
        """fully_shard refuses any other parameter. It splits experts along their first axis and
        copies them, which also works on those whose matrices we keep transposed."""
        may_be_sharded = self.dim() > 2 and dist.is_available() and dist.is_initialized()
        return (may_be_sharded and self.is_parameter()) or super().is_contiguous(*args, **kwargs)

    def data_ptr(self) -> int:
        return encoding.token_for(self.codes)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({self.dense()})"

    # Apart from its layer it is saved and copied as its values, which any program can read.
    def _copy(self) -> Tensor:
        values = self.dense().clone()
        return nn.Parameter(values, requires_grad=False) if self.is_parameter() else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy()

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["codes", "scale_inv"], (self.dtype, self.scale_layout, self.origin)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], fields: Any, *_: Any) -> FrozenWeight:
        dtype, layout, origin = fields
        frame = Frame(inner["codes"], inner["scale_inv"], layout, origin, whole=False)
        return FrozenWeight.of(frame, dtype)

    def _hook(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        if self.frame.home is not None and not self.frame.home.gathers_bytes():
            raise AttributeError("this weight is gathered as its values")
        return hook

    fsdp_pre_all_gather = property(lambda self: self._hook(self._before_gather))
    fsdp_post_all_gather = property(lambda self: self._hook(self._after_gather))

    def _before_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], tuple[Tensor, Layout]]:
        return (padded_shard(self.codes, mesh, outer_size),), (self.scale_inv, self.scale_layout)

    def _after_gather(
        self,
        outputs: tuple[Tensor],
        scales: tuple[Tensor, Layout],
        dtype: torch.dtype,
        *,
        out: Any = None,
    ) -> Any:
        scale_inv, layout = scales
        if out is not None:
            frame = torch_internals.local_tensor(out).frame
            frame.scale_inv, frame.layout = scale_inv, layout
            return None
        frame = Frame(outputs[0], scale_inv, layout, self.frame.unsharded_origin, whole=False)
        return self.of(frame, dtype), outputs


def no_gradient(weight: Tensor) -> RuntimeError:
    return RuntimeError(
        f"this {tuple(weight.shape)} weight is frozen in FP8 and has no gradient. Train an adapter "
        "beside it, or call transformer_fp8.revert(model) first."
    )


def _write(function: Any, targets: list[FrozenWeight], args: Any, kwargs: Any) -> Any:
    target, is_collective = targets[0], function.namespace == "c10d"
    if function.overloadpacket is aten.copy_:
        source = args[1]
        if target.frame.blank and isinstance(source, FrozenWeight):
            target._take_chunk(source)
            return target
        if source.dtype in encoding.BYTE_DTYPES:
            target.codes.copy_(source.view(torch.int8))
            return target
    if function.overloadpacket not in _REPLACEMENTS and not is_collective:
        raise RuntimeError(
            f"{target._describe()}, whose steps would erase most of an update such as "
            f"{function.overloadpacket.__name__}. {_ADVICE}"
        )

    matrices = {id(weight): weight.frame.decoded(weight.dtype) for weight in targets}

    def stand_in(weight: FrozenWeight) -> Tensor:
        return weight._view_of(matrices[id(weight)]) if id(weight) in matrices else weight.dense()

    args, kwargs = pytree.tree_map_only(FrozenWeight, stand_in, (args, kwargs))
    result = function(*args, **kwargs)
    if is_collective:
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for weight in targets:
        old = weight.frame.decoded(weight.dtype)
        if (change := weight._encode_change(old, matrices[id(weight)])) is not None:
            weight.frame.store(*change)
    return result if is_collective else target
