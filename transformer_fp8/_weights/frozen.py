"""The store of weights that exist only in FP8."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transformer_fp8._core.specs import CastSpec, CastWeight, Grain, Operand, Precision
from transformer_fp8._core.torch_internals import (
    is_dtensor,
    local_tensor,
    with_local_tensor,
)
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._precision.layer import Call
from transformer_fp8._weights import encoding, frozen_shards, layouts, loading
from transformer_fp8._weights.frozen_tensor import Frame, FrozenWeight, no_gradient
from transformer_fp8._weights.layouts import Layout
from transformer_fp8._weights.loading import Saved, scale_name
from transformer_fp8._weights.store import Layer, Operands, PlainStore, store_of
from transformer_fp8.recipe import Recipe


class _Home(NamedTuple):
    layer: weakref.ref[nn.Module]
    scale_name: str

    def gathers_bytes(self) -> bool:
        layer = self.layer()
        return layer is None or frozen_shards.gathers_bytes(layer)

    def show_scales(self, scale_inv: Tensor) -> None:
        if (layer := self.layer()) is not None and self.scale_name in layer._buffers:
            layer._buffers[self.scale_name] = scale_inv
            if isinstance(store := store_of(layer), FrozenStore):
                store.note_scales(layer)


class FrozenStore(PlainStore):
    """Each weight is a `FrozenWeight`, beside a buffer that holds its scales.

    For nn.Module's own methods it turns them into int8 parameters, the form that is saved. Code
    that writes to `_parameters` may leave such bytes there too, or ordinary values.
    """

    kind = note = "frozen"
    stock_product = False
    rounded = True

    def __init__(self, dtype: torch.dtype, trainable: set[str], grain: Grain) -> None:
        super().__init__()
        self.dtype = dtype
        self.trainable = trainable  # the parameters that had gradients before
        self.grain = grain  # kept, since the shape of a small weight's scales may fit several
        self.scale_dtype = torch.float32  # that the scales were published in
        self.free_scales = False
        self.built_frozen = False
        self._as_bytes = False
        # Where this rank's part begins, under tensor parallelism.
        self._split_at: tuple[int, int] | None = None

    @classmethod
    def by_casting(cls, layer: Layer, spec: CastSpec) -> FrozenStore:
        """Takes over a layer's ordinary weights."""
        store = cls._for(layer, spec.grain)
        for names in layer._weight_names():
            parts = [getattr(layer, name) for name in names]
            data, scale_inv = encoding.encode(parts, spec, layer._flipped)
            pieces = list(data.split([len(part) for part in parts]))
            if len(pieces) > 1:
                pieces = [piece.clone() for piece in pieces]
            store._hold(layer, names, pieces, scale_inv)
        layer._store = store
        return store

    @classmethod
    def around(cls, layer: Layer, weights: dict[str, Saved]) -> FrozenStore:
        """Takes over a layer whose weights these bytes replace."""
        first = next(iter(weights.values()))
        like = Layout(layer._frozen_spec(layer.recipe).grain, layer._flipped)
        grain = layouts.layout_of(first.scale_inv, encoding.shape_of(first.parts), like).grain
        if layer.recipe is None or grain is not like.grain:
            _take_recipe(layer, grain)
        store = cls._for(layer, grain)
        store.scale_dtype = first.scale_dtype
        for name, saved in weights.items():
            store._hold(layer, [name], saved.parts, saved.scale_inv)
        layer._store = store
        return store

    @classmethod
    def _for(cls, layer: Layer, grain: Grain) -> FrozenStore:
        trainable = {name for name, p in layer.named_parameters(recurse=False) if p.requires_grad}
        return cls(getattr(layer, layer._weight_names()[0][0]).dtype, trainable, grain)

    def operands(
        self, layer: Layer, call: Call, parts: list[Tensor], index: int, first: bool | None
    ) -> Operands:
        weight = parts[0]
        if isinstance(weight, FrozenWeight) and _is_exporting():
            # A saved program holds each weight apart from its layer, and so as its values.
            parts = [part.clone() for part in parts]
            if not self.free_scales and weight.dim() == 2:
                return super().operands(layer, call, parts, index, None)
            # A fresh cast would choose other scales, and round them a second time.
            scales = layer._buffers[self.scale_names(layer)[index]]
            data = encoding.encode_with(encoding.stacked(parts), scales, weight.scale_layout)
            parts = list(data.split([len(part) for part in parts]))
            weight = parts[0]
        if isinstance(weight, FrozenWeight):
            if weight.requires_grad:
                raise no_gradient(weight)
            codes = [part.codes for part in parts]  # type: ignore[attr-defined]
            scale_inv: Tensor | None = weight.scale_inv
            stored = weight.scale_layout.grain
            if self._split_at is not None and weight.scale_inv.dim():
                scale_inv = frozen_shards.own_scales(weight)
        elif not weight.is_floating_point():
            codes, scale_inv = parts, layer._buffers[scale_name(layer._weight_names()[index])]
            stored = self._layout(layer, parts, scale_inv).grain
        else:
            return super().operands(layer, call, parts, index, first)
        if scale_inv is None:
            _warn_of_cut_blocks()
            return super().operands(layer, call, [weight.clone()], index, None)

        plan = call.plan
        in_fp8 = plan.forward is not Precision.HIGH or plan.input_grad is not Precision.HIGH
        if in_fp8 and plan.weight.grain is not stored:
            raise ValueError(
                f"{call.recipe} cannot use a weight that was frozen with "
                f"{layouts.name_of(stored)} scales"
            )
        if self.built_frozen and torch.is_grad_enabled() and layer.training:
            _warn_of_no_training()
        if layer._flipped:
            codes, scale_inv = [codes[0].mT], encoding.transposed(scale_inv)
        operand = Operand(encoding.stacked(codes), scale_inv, plan.weight)
        return Operands(codes, CastWeight(operand, None, self.free_scales))

    def grain_of(self, layer: Layer, parts: list[Tensor], index: int) -> Grain | None:
        if isinstance(parts[0], FrozenWeight):
            return parts[0].scale_layout.grain
        if parts[0].is_floating_point():
            return None
        return self._layout(layer, parts, layer._buffers[self.scale_names(layer)[index]]).grain

    def dense(self, tensor: Tensor) -> Tensor:
        local = local_tensor(tensor)
        if not isinstance(local, FrozenWeight):
            return tensor.detach()
        return with_local_tensor(tensor, local.dense())

    def scale_names(self, layer: Layer) -> list[str]:
        return [scale_name(names) for names in layer._weight_names()]

    def stored(self, layer: Layer, name: str = "weight") -> tuple[Tensor, Tensor]:
        """One weight's bytes and scales."""
        (codes,), scale_inv = self._bytes(layer, [name])
        return codes, scale_inv

    def note_scales(self, layer: Layer) -> None:
        """Notes whether any scale is not a power of two. A forward pass cannot wait to look."""
        held = [layer._buffers.get(name) for name in self.scale_names(layer)]
        self.free_scales = any(each is not None and layouts.are_free(each) for each in held)

    def _layout(self, layer: Layer, parts: list[Tensor], scale_inv: Tensor) -> Layout:
        like = Layout(self.grain, layer._flipped)
        return layouts.layout_of(scale_inv, encoding.shape_of(parts), like)

    def _spec(self, layer: Layer) -> CastSpec:
        return layer._frozen_spec(layer.recipe)._replace(grain=self.grain)

    def _encoded(self, layer: Layer, parts: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        data, scale_inv = encoding.encode(parts, self._spec(layer), layer._flipped)
        return list(data.split([len(part) for part in parts])), scale_inv

    def _bytes(self, layer: Layer, names: list[str]) -> tuple[list[Tensor], Tensor]:
        """One weight as it is saved, whatever the layer holds now."""
        parts = [layer._parameters[name] for name in names]
        scale_inv, first = layer._buffers[scale_name(names)], local_tensor(parts[0])
        if isinstance(first, FrozenWeight):
            self.dtype = parts[0].dtype
            codes = [with_local_tensor(part, local_tensor(part).codes.detach()) for part in parts]
            return codes, first.scale_inv
        if not first.is_floating_point():
            return [part.detach() for part in parts], scale_inv
        if is_dtensor(parts[0]):
            layout = self._layout(layer, parts, scale_inv)
            return [frozen_shards.as_bytes(parts[0], scale_inv, layout)], scale_inv
        return self._encoded(layer, parts)

    def _hold(self, layer: Layer, names: list[str], parts: list[Tensor], scale_inv: Tensor) -> None:
        """The inverse of `_bytes`."""
        held = self._parameters(layer, names, parts, scale_inv)
        layer._parameters.update(zip(names, held, strict=True))

    def _parameters(
        self, layer: Layer, names: list[str], parts: list[Tensor], scale_inv: Tensor
    ) -> list[nn.Parameter]:
        """A frozen parameter for each part. The layer's buffer is set to `scale_inv`."""
        layout = self._layout(layer, parts, scale_inv)
        layer._buffers[scale_name(names)] = scale_inv
        self.note_scales(layer)
        held, row = [], 0
        for part in parts:
            held.append(self._parameter(layer, names, part, layout, row))
            row += len(part)
        return held

    def _parameter(
        self, layer: Layer, names: list[str], part: Tensor, layout: Layout, row: int
    ) -> nn.Parameter:
        codes = local_tensor(part).detach()
        if layer._flipped and not is_dtensor(part):
            codes = codes.mT.contiguous().mT  # as the forward product reads it
        if len(names) == 1 and not is_dtensor(part):
            codes = encoding.aligned(codes)
        frame = Frame(
            codes if layer._flipped else codes.contiguous(),
            layer._buffers[scale_name(names)],
            layout,
            origin=(row, 0),
            whole=len(names) == 1,
            power_of_two=self._spec(layer).power_of_two,
            home=_Home(weakref.ref(layer), scale_name(names)),
        )
        if is_dtensor(part):
            top, left = frozen_shards.origin_of(part)
            frame.origin, frame.whole, frame.sharded = (row + top, left), False, True
            frame.unsharded_origin = self._split_at or (row, 0)
        weight = with_local_tensor(part, FrozenWeight.of(frame, self.dtype))
        return nn.Parameter(weight, requires_grad=False)

    @contextlib.contextmanager
    def _as_int8_parameters(self, layer: Layer) -> Iterator[None]:
        before = dict(layer._parameters)
        for names in layer._weight_names():
            parts, layer._buffers[scale_name(names)] = self._bytes(layer, names)
            for name, part in zip(names, parts, strict=True):
                layer._parameters[name] = nn.Parameter(part, requires_grad=False)
        self._as_bytes = True
        try:
            yield
        finally:
            self._as_bytes = False
            for names in layer._weight_names():
                self._hold(layer, names, *self._bytes(layer, names))
                for name in names:
                    layer._parameters[name] = _in_place(before[name], layer._parameters[name])

    def registering(self, layer: Layer, name: str, parameter: nn.Parameter) -> nn.Parameter:
        names = next((names for names in layer._weight_names() if name in names), None)
        if names is None or self._as_bytes or isinstance(local_tensor(parameter), FrozenWeight):
            return parameter
        if parameter.requires_grad and not is_dtensor(parameter):
            raise no_gradient(parameter)
        if len(names) > 1:
            raise RuntimeError(
                f"{name} is frozen in FP8, and shares its scales with {names}, so it cannot be "
                "replaced alone. Use load_state_dict."
            )
        _, scale_inv = self._bytes(layer, names)
        codes: Tensor = parameter
        if parameter.is_floating_point():
            self.dtype = parameter.dtype
            if is_dtensor(parameter):
                scale_inv = frozen_shards.scales_of_first_rank(scale_inv, parameter)
                layout = self._layout(layer, [parameter], scale_inv)
                codes = frozen_shards.as_bytes(parameter, scale_inv, layout)
            else:
                (codes,), scale_inv = self._encoded(layer, [parameter])
        if is_dtensor(parameter):
            self._split_at = frozen_shards.origin_of(parameter)
        return self._parameters(layer, names, [codes], scale_inv)[0]

    def removing(self, layer: Layer, name: str) -> None:
        if not layer._lends_weights and any(name in names for names in layer._weight_names()):
            raise RuntimeError(
                f"{name} is frozen in FP8, and cannot be taken out of its layer, as FSDP1 and "
                "parametrizations do. Use fully_shard, or call transformer_fp8.revert first."
            )

    def buffer_registered(self, layer: Layer, name: str) -> None:
        for names in layer._weight_names():
            if name != scale_name(names):
                continue
            for part in names:
                if isinstance(weight := local_tensor(layer._parameters[part]), FrozenWeight):
                    weight.frame.scale_inv = layer._buffers[name]
        self.note_scales(layer)

    @contextlib.contextmanager
    def converting(self, layer: Layer, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Bytes and scales may move, but a change of dtype is only noted."""
        names = [name for names in layer._weight_names() for name in (*names, scale_name(names))]
        with self._as_int8_parameters(layer):
            before = {name: getattr(layer, name).detach() for name in names}
            probe = torch.empty(0, dtype=self.dtype, device=before[names[-1]].device)
            self.dtype = convert(probe).dtype
            yield
            for name, old in before.items():
                if (new := getattr(layer, name)).dtype != old.dtype:
                    table = layer._buffers if name in layer._buffers else layer._parameters
                    table[name] = old.to(new.device)

    @contextlib.contextmanager
    def initialising(self, layer: Layer) -> Iterator[None]:
        spec = self._spec(layer)
        self.release(layer)
        try:
            yield
        finally:
            self.by_casting(layer, spec).built_frozen = self.built_frozen

    def save(self, layer: Layer, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for names in layer._weight_names():
            parts, destination[prefix + scale_name(names)] = self._bytes(layer, names)
            destination.update(zip([prefix + name for name in names], parts, strict=True))

    @contextlib.contextmanager
    def loading(self, layer: Layer, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
        found = [
            (names, stored)
            for names in layer._weight_names()
            if (stored := self._read(layer, names, state_dict, prefix)) is not None
        ]
        with self._as_int8_parameters(layer):
            for names, (parts, scale_inv, self.scale_dtype) in found:
                scale_inv = self._take_kind_of_scale(layer, names, parts, scale_inv)
                state_dict[prefix + scale_name(names)] = scale_inv
                state_dict.update(zip([prefix + name for name in names], parts, strict=True))
            yield

    def _take_kind_of_scale(
        self, layer: Layer, names: list[str], parts: list[Tensor], scale_inv: Tensor
    ) -> Tensor:
        """The checkpoint's kind of scale wins, so that its bytes stay as they are."""
        own = layer._buffers[scale_name(names)]
        if self.grain is Grain.TENSOR:
            scale_inv = loading.without_repeats(scale_inv)
        if (grain := self._layout(layer, parts, scale_inv).grain) is not self.grain:
            self.grain = grain
            if layer.recipe is not None:
                _take_recipe(layer, grain)
        if (own.shape, own.dtype) != (scale_inv.shape, scale_inv.dtype):
            layer._buffers[scale_name(names)] = torch.ones_like(scale_inv, device=own.device)
        return scale_inv

    def _read(
        self, layer: Layer, names: list[str], state_dict: dict[str, Any], prefix: str
    ) -> Saved | None:
        parts = loading.read_for_frozen(layer, names, state_dict, prefix)
        if parts is None or isinstance(parts, Saved):
            return parts
        if loading.are_own_values(layer, names, parts):
            # Measuring rounded values again could move the scale, and resuming would not be exact.
            return Saved(*self._bytes(layer, names), self.scale_dtype)
        return Saved(*self._encoded(layer, [part.clone() for part in parts]))

    def pickled(self, layer: Layer, state: dict[str, Any]) -> dict[str, Any]:
        parameters = state["_parameters"] = dict(state["_parameters"])
        buffers = state["_buffers"] = dict(state["_buffers"])
        for names in layer._weight_names():
            parts, buffers[scale_name(names)] = self._bytes(layer, names)
            for name, part in zip(names, parts, strict=True):
                parameters[name] = nn.Parameter(part, requires_grad=False)
        return {
            "dtype": self.dtype,
            "trainable": sorted(self.trainable),
            "scales": self.grain.name,
            "scale_dtype": self.scale_dtype,
        }

    @classmethod
    def unpickled(cls, layer: Layer, fields: dict[str, Any]) -> PlainStore:
        # Format 1 named no kind of scale, and had two.
        has_tiles = layer._buffers[scale_name(layer._weight_names()[0])].dim() > 0
        grain = Grain[fields.get("scales", "TILE" if has_tiles else "TENSOR")]
        store = cls(fields["dtype"], set(fields["trainable"]), grain)
        store.scale_dtype = fields.get("scale_dtype", torch.float32)
        for names in layer._weight_names():
            store._hold(layer, names, *store._bytes(layer, names))
        return store

    def check_recipe(self, layer: Layer, name: str, recipe: Recipe) -> None:
        # Experts run with the scales that they hold, under any recipe.
        if not layer._grouped and encoding.stored_spec(recipe).grain is not self.grain:
            raise ValueError(
                f"{name} is already frozen, with {layouts.name_of(self.grain)} scales, which "
                f"{recipe} cannot use"
            )

    def release(self, layer: Layer) -> None:
        for names in layer._weight_names():
            self._hold(layer, names, *self._bytes(layer, names))
            for name in names:
                values = self.dense(layer._parameters[name]).contiguous()
                layer._parameters[name] = nn.Parameter(values, name in self.trainable)
        for name in self.scale_names(layer):
            del layer._buffers[name]
        layer._store = PlainStore()


def _take_recipe(layer: Layer, grain: Grain) -> None:
    layer._precision.configure(layouts.recipe_for(grain), None, layer._precision.fp8_eval)


def _in_place(old: Any, new: nn.Parameter) -> nn.Parameter:
    """Keeps the parameter that others hold, where its device allows."""
    target, source = local_tensor(old), local_tensor(new)
    same_kind = old.device == new.device and type(old) is type(new)
    if not (same_kind and isinstance(target, FrozenWeight)):
        return new
    if target.codes.data_ptr() == source.codes.data_ptr() and old.dtype == new.dtype:
        target.frame.scale_inv, target.frame.layout = source.scale_inv, source.scale_layout
    elif is_dtensor(old):
        return new
    else:
        old.data = new
    kept: nn.Parameter = old
    return kept


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside the trace: inside it, torch 2.11 says yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _warn_of_cut_blocks() -> bool:
    warn_once(
        "a frozen weight is sharded in the middle of its tiles or blocks, so each call widens it "
        "and casts it again. Per-tensor and row scales fit any shard."
    )
    return True


@torch.compiler.assume_constant_result
def _warn_of_no_training() -> bool:
    warn_once(
        "weights built under fp8_model_init are frozen and do not train, though in Transformer "
        "Engine they do. To train them, build the layers outside fp8_model_init."
    )
    return True
