"""The store of weights that exist only in FP8."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from transformer_fp8._core.specs import BLOCK_SIDE, CastSpec, CastWeight, Grain, Operand, Precision
from transformer_fp8._core.torch_internals import (
    is_dtensor,
    local_tensor,
    with_local_tensor,
)
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._precision.layer import Call
from transformer_fp8._weights import encoding, frozen_shards, loading
from transformer_fp8._weights.frozen_tensor import Frame, FrozenWeight, no_gradient
from transformer_fp8._weights.loading import scale_name
from transformer_fp8._weights.store import Layer, Operands, PlainStore
from transformer_fp8.recipe import Float8BlockScaling, Float8CurrentScaling, Recipe


class _Building(threading.local):
    """What the innermost `fp8_model_init` asks of new layers."""

    enabled = False
    recipe: Recipe | None = None


building = _Building()


class _Home(NamedTuple):
    layer: weakref.ref[nn.Module]
    scale_name: str

    def gathers_bytes(self) -> bool:
        layer = self.layer()
        return layer is None or frozen_shards.gathers_bytes(layer)

    def show_scales(self, scale_inv: Tensor) -> None:
        if (layer := self.layer()) is not None and self.scale_name in layer._buffers:
            layer._buffers[self.scale_name] = scale_inv


class FrozenStore(PlainStore):
    """Each weight is a `FrozenWeight`, beside a buffer that holds its scales.

    For nn.Module's own methods it turns them into int8 parameters, the form that is saved. Code
    that writes to `_parameters` may leave such bytes there too, or ordinary values.
    """

    kind = note = "frozen"
    stock_product = False
    rounded = True

    def __init__(self, dtype: torch.dtype, trainable: set[str]) -> None:
        super().__init__()
        self.dtype = dtype
        self.trainable = trainable  # the parameters that had gradients before
        self.built_frozen = False
        self._as_bytes = False
        # Where this rank's part begins, under tensor parallelism.
        self._split_at: tuple[int, int] | None = None

    def operands(
        self, layer: Layer, call: Call, parts: list[Tensor], index: int, first: bool | None
    ) -> Operands:
        weight = parts[0]
        if isinstance(weight, FrozenWeight) and torch.compiler.is_exporting():
            # A saved program holds each weight apart from its layer, and so as its values.
            return super().operands(layer, call, [part.clone() for part in parts], index, None)
        if isinstance(weight, FrozenWeight):
            if weight.requires_grad:
                raise no_gradient(weight)
            codes = [part.codes for part in parts]  # type: ignore[attr-defined]
            scale_inv: Tensor | None = weight.scale_inv
            if self._split_at is not None and weight.scale_inv.dim():
                scale_inv = frozen_shards.own_tiles(weight)
        elif not weight.is_floating_point():
            codes, scale_inv = parts, layer._buffers[scale_name(layer._weight_names()[index])]
        else:
            return super().operands(layer, call, parts, index, first)
        if scale_inv is None:
            _warn_of_cut_tiles()
            return super().operands(layer, call, [weight.clone()], index, None)

        plan, stored = call.plan, encoding.grain_of(scale_inv)
        in_fp8 = plan.forward is not Precision.HIGH or plan.input_grad is not Precision.HIGH
        if in_fp8 and plan.weight.grain is not stored:
            raise ValueError(
                f"{call.recipe} cannot use a weight that was frozen with "
                f"{'128 x 128' if stored is Grain.TILE else 'per-tensor'} scales"
            )
        if self.built_frozen and torch.is_grad_enabled() and layer.training:
            _warn_of_no_training()
        if layer._flipped:
            codes, scale_inv = [codes[0].t()], scale_inv.t()
        return Operands(codes, CastWeight(Operand(encoding.stacked(codes), scale_inv, plan.weight)))

    def dense(self, tensor: Tensor) -> Tensor:
        local = local_tensor(tensor)
        if not isinstance(local, FrozenWeight):
            return tensor.detach()
        return with_local_tensor(tensor, local.dense())

    def scale_names(self, layer: Layer) -> list[str]:
        return [scale_name(names) for names in layer._weight_names()]

    def in_fp8(
        self, layer: Layer, weight: Tensor, spec: CastSpec, whole: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        (codes,), scale_inv = self._bytes(layer, ["weight"])
        codes = whole(codes)
        if spec.grain is Grain.TILE:
            return codes, scale_inv.expand([size // BLOCK_SIDE for size in codes.shape])
        if scale_inv.dim() == 0:
            return codes, scale_inv
        # From one power of two to another, only values that become subnormal are rounded again.
        return encoding.encode([encoding.decode(codes, scale_inv)], CastSpec(power_of_two=True))

    def _spec(self, layer: Layer) -> CastSpec:
        grain = encoding.grain_of(layer._buffers[self.scale_names(layer)[0]])
        power_of_two = layer.recipe is not None and layer.recipe._plan.weight.power_of_two
        return CastSpec(grain=grain, power_of_two=power_of_two)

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
            return [frozen_shards.as_bytes(parts[0], scale_inv)], scale_inv
        data, scale_inv = encoding.encode(parts, self._spec(layer))
        return list(data.split([len(part) for part in parts])), scale_inv

    def _hold(self, layer: Layer, names: list[str], parts: list[Tensor], scale_inv: Tensor) -> None:
        """The inverse of `_bytes`."""
        layer._buffers[scale_name(names)] = scale_inv
        row = 0
        for name, part in zip(names, parts, strict=True):
            layer._parameters[name] = self._parameter(layer, part, scale_inv, row, names)
            row += len(part)

    def _parameter(
        self, layer: Layer, part: Tensor, scale_inv: Tensor, row: int, names: list[str]
    ) -> nn.Parameter:
        codes = local_tensor(part).detach()
        if layer._flipped and not is_dtensor(part):
            codes = codes.t().contiguous().t()  # as the forward product reads it
        frame = Frame(
            codes if layer._flipped else codes.contiguous(),
            scale_inv,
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
                codes = frozen_shards.as_bytes(parameter, scale_inv)
            else:
                codes, scale_inv = encoding.encode([parameter], self._spec(layer))
        if is_dtensor(parameter):
            self._split_at = frozen_shards.origin_of(parameter)
        layer._buffers[scale_name(names)] = scale_inv
        return self._parameter(layer, codes, scale_inv, 0, names)

    def removing(self, layer: Layer, name: str) -> None:
        if any(name in names for names in layer._weight_names()):
            raise RuntimeError(
                f"{name} is frozen in FP8, and cannot be taken out of its layer, as FSDP1 and "
                "parametrizations do. Use fully_shard, or call transformer_fp8.revert first."
            )

    def buffer_registered(self, layer: Layer, name: str) -> None:
        for names in layer._weight_names():
            for part in names if name == scale_name(names) else ():
                if isinstance(weight := local_tensor(layer._parameters[part]), FrozenWeight):
                    weight.frame.scale_inv = layer._buffers[name]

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
            _freeze(layer, spec).built_frozen = self.built_frozen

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
            for names, (parts, scale_inv) in found:
                _take_kind_of_scale(layer, scale_name(names), scale_inv)
                state_dict[prefix + scale_name(names)] = scale_inv
                state_dict.update(zip([prefix + name for name in names], parts, strict=True))
            yield

    def _read(
        self, layer: Layer, names: list[str], state_dict: dict[str, Any], prefix: str
    ) -> tuple[list[Tensor], Tensor] | None:
        if (stored := loading.read_bytes(layer, names, state_dict, prefix)) is not None:
            return stored
        scale_key = prefix + scale_name(names)
        if scale_key not in state_dict and not any(prefix + name in state_dict for name in names):
            return None
        parts = loading.read_parts(layer, names, state_dict, prefix)
        if scale_key in state_dict:
            if (stored := loading.read_scaled_values(parts, state_dict, scale_key)) is not None:
                return stored
            key = prefix + names[0]
            raise ValueError(f"'{scale_key}' needs FP8 bytes, but '{key}' is {parts[0].dtype}")
        if is_dtensor(parts[0]):
            raise ValueError(
                f"'{prefix + names[0]}' is sharded and not in FP8, but the layer is frozen. Load "
                "it before sharding."
            )
        if _holds_values(layer, names, parts):
            # Measuring rounded values again could move the scale, and resuming would not be exact.
            return self._bytes(layer, names)
        data, scale_inv = encoding.encode([part.clone() for part in parts], self._spec(layer))
        return list(data.split([len(part) for part in parts])), scale_inv

    def pickled(self, layer: Layer, state: dict[str, Any]) -> dict[str, Any]:
        parameters = state["_parameters"] = dict(state["_parameters"])
        buffers = state["_buffers"] = dict(state["_buffers"])
        for names in layer._weight_names():
            parts, buffers[scale_name(names)] = self._bytes(layer, names)
            for name, part in zip(names, parts, strict=True):
                parameters[name] = nn.Parameter(part, requires_grad=False)
        return {"dtype": self.dtype, "trainable": sorted(self.trainable)}

    @classmethod
    def unpickled(cls, layer: Layer, fields: dict[str, Any]) -> PlainStore:
        store = cls(fields["dtype"], set(fields["trainable"]))
        for names in layer._weight_names():
            store._hold(layer, names, *store._bytes(layer, names))
        return store

    def check_recipe(self, layer: Layer, name: str, recipe: Recipe) -> None:
        if encoding.stored_spec(recipe).grain is not self._spec(layer).grain:
            raise ValueError(f"{name} is already frozen, with other scales than {recipe} uses")

    def release(self, layer: Layer) -> None:
        for names in layer._weight_names():
            self._hold(layer, names, *self._bytes(layer, names))
            for name in names:
                values = self.dense(layer._parameters[name]).contiguous()
                layer._parameters[name] = nn.Parameter(values, name in self.trainable)
        for name in self.scale_names(layer):
            del layer._buffers[name]
        layer._store = PlainStore()


def check_freezable(layer: Layer, name: str, recipe: Recipe | None) -> None:
    encoding.stored_spec(recipe)
    if getattr(layer, "_parallel", ()):
        # Each rank would have a scale of its own, which no checkpoint could join.
        raise NotImplementedError(
            f"{name} has tp_size={layer.tp_size}, and cannot be frozen. Freeze a whole layer, and "
            "split it with a DTensor plan."
        )
    store = layer._store
    weights = [layer._parameters.get(part) for names in layer._weight_names() for part in names]
    if isinstance(store, FrozenStore):
        if recipe is not None:
            store.check_recipe(layer, name, recipe)
    elif type(store) is not PlainStore:
        raise ValueError(f"{name} was converted with fp8_all_gather=True, which is for training")
    elif any(weight is None or is_dtensor(weight) or weight.dim() != 2 for weight in weights):
        raise ValueError(f"{name} is already sharded: freeze before sharding")


def freeze(layer: Layer, recipe: Recipe | None, *, at_construction: bool = False) -> None:
    """Does nothing to a layer that is frozen already."""
    if not isinstance(layer._store, FrozenStore):
        _freeze(layer, encoding.stored_spec(recipe)).built_frozen = at_construction


def _freeze(layer: Layer, spec: CastSpec) -> FrozenStore:
    trainable = {name for name, p in layer.named_parameters(recurse=False) if p.requires_grad}
    store = FrozenStore(getattr(layer, layer._weight_names()[0][0]).dtype, trainable)
    for names in layer._weight_names():
        parts = [getattr(layer, name) for name in names]
        data, scale_inv = encoding.encode(parts, spec)
        pieces = data.split([len(part) for part in parts])
        store._hold(layer, names, [p.clone() if names[1:] else p for p in pieces], scale_inv)
    layer._store = store
    return store


def _holds_values(layer: Layer, names: list[str], parts: list[Tensor]) -> bool:
    return all(
        isinstance(own, FrozenWeight)
        and not (own.is_meta or part.is_meta)
        and torch.equal(own.dense().to(part), part)
        for own, part in zip(map(layer._parameters.get, names), parts, strict=True)
    )


def _in_place(old: Any, new: nn.Parameter) -> nn.Parameter:
    """Keeps the parameter that others hold, where its device allows."""
    target, source = local_tensor(old), local_tensor(new)
    same_kind = old.device == new.device and type(old) is type(new)
    if not (same_kind and isinstance(target, FrozenWeight)):
        return new
    if target.codes.data_ptr() == source.codes.data_ptr() and old.dtype == new.dtype:
        target.frame.scale_inv = source.scale_inv
    elif is_dtensor(old):
        return new
    else:
        old.data = new
    kept: nn.Parameter = old
    return kept


def _take_kind_of_scale(layer: Layer, name: str, scale_inv: Tensor) -> None:
    """The checkpoint's kind of scale wins, so that its bytes stay as they are."""
    own = layer._buffers[name]
    if own.shape != scale_inv.shape:
        layer._buffers[name] = own.new_ones(scale_inv.shape)
        if layer.recipe is not None:
            recipe = Float8BlockScaling() if scale_inv.dim() else Float8CurrentScaling()
            layer._precision.configure(recipe, None, layer._precision.fp8_eval)


@torch.compiler.assume_constant_result
def _warn_of_cut_tiles() -> bool:
    warn_once(
        f"a frozen weight is sharded in the middle of its {BLOCK_SIDE} x {BLOCK_SIDE} tiles, so "
        "each call widens it and casts it again. Freeze with Float8CurrentScaling() to avoid this."
    )
    return True


@torch.compiler.assume_constant_result
def _warn_of_no_training() -> bool:
    warn_once(
        "weights built under fp8_model_init are frozen and do not train, though in Transformer "
        "Engine they do. To train them, build the layers outside fp8_model_init."
    )
    return True
