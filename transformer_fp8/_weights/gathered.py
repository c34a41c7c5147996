"""The store of weights that FSDP2 gathers in FP8.

Each rank casts its shard with the whole weight's amax. A shard can be written in ways that nobody
sees, so all of a model's shards are measured afresh, together, at the first gather of each pass.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from transformer_fp8._core import codec, models, torch_internals
from transformer_fp8._core.specs import (
    AMAX,
    CastSpec,
    CastWeight,
    Grain,
    Operand,
    Precision,
    ScaleSource,
)
from transformer_fp8._core.torch_internals import is_dtensor, local_tensor
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._precision.layer import Call
from transformer_fp8._weights.gathered_tensors import GatheredWeight, ShardedWeight
from transformer_fp8._weights.store import Layer, Operands, PlainStore, store_of


class _Batch:
    """The gathered layers of one model."""

    def __init__(self, model: nn.Module) -> None:
        layers = [m for m in model.modules() if isinstance(store_of(m), GatheredStore)]
        self._layers = [weakref.ref(layer) for layer in layers]
        for layer in layers:
            layer._store.batch = self  # type: ignore[union-attr]
        self._new_pass = False
        self._unused: set[int] = set()  # the stores whose amax no gather has used yet
        # This hook must run before FSDP's own, which gathers the weights.
        for module in model.modules():
            if module is model or torch_internals.is_fsdp2_root(module):
                module.register_forward_pre_hook(self._begin_pass, prepend=True)

    def _begin_pass(self, *_: object) -> None:
        self._new_pass = True

    def amax_for(self, layer: Layer, group: Any, device: torch.device) -> Tensor:
        """A second gather of one weight also begins a pass, whichever way the model was called."""
        store = layer._store
        if store.amax is None or not torch_internals.in_backward():
            if self._new_pass or id(store) not in self._unused:
                self._measure(layer._parameters["weight"].device_mesh, group, device)
            self._unused.discard(id(store))
        amax: Tensor = store.amax
        return amax

    def _measure(self, mesh: Any, group: Any, device: torch.device) -> None:
        if self._new_pass:
            self._new_pass, self._unused = False, set()
        stores, records = [], []
        for layer in filter(None, (reference() for reference in self._layers)):
            weight: Any = layer._parameters["weight"]
            shard = local_tensor(weight)
            if isinstance(shard, ShardedWeight) and getattr(weight, "device_mesh", None) == mesh:
                stores.append(store_of(layer))
                records.append(codec.measure([shard.plain.detach()], CastSpec()))
        amaxes = torch.stack(records)[:, AMAX].contiguous().to(device)
        dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
        for store, amax in zip(stores, amaxes, strict=True):
            store.amax = amax  # type: ignore[attr-defined]
            self._unused.add(id(store))


class GatheredStore(PlainStore):
    kind = "gathered"
    stock_product = False

    def __init__(self) -> None:
        super().__init__()
        self.batch: _Batch | None = None
        self.amax: Tensor | None = None  # of the whole weight

    def cast_shard(self, layer: Layer, values: Tensor, group: Any) -> tuple[Tensor, Tensor]:
        """The bytes of this rank's shard, and the scale record that all ranks share."""
        batch = self.batch or _Batch(models.model_of(layer))
        # Rounding keeps order, so the rounded amax is the amax of the rounded weight.
        amax = batch.amax_for(layer, group, values.device).to(values.dtype).view(1, 1)
        spec = layer.recipe._plan.weight
        record = codec.measure([amax], spec._replace(source=ScaleSource.MEASURED))
        cast = codec.cast([values], CastSpec(source=ScaleSource.STORED), record, measure=False)
        return cast.data[: values.shape[0], : values.shape[1]], record

    def operands(
        self, layer: Layer, call: Call, parts: list[Tensor], index: int, first: bool | None
    ) -> Operands:
        (weight,) = parts
        if not isinstance(weight, GatheredWeight):
            _warn_not_sharded()
            return super().operands(layer, call, parts, index, None)
        plan = call.plan
        if plan.forward is Precision.HIGH or plan.input_grad in (
            Precision.HIGH,
            Precision.DEQUANTIZED,
        ):
            raise RuntimeError(
                "this call needs a weight in high precision, but with fp8_all_gather=True it was "
                "gathered in FP8. Leave FP8 on, or convert without fp8_all_gather."
            )
        if plan.weight.grain is not Grain.TENSOR:
            raise ValueError(
                f"{call.recipe} needs weights in high precision, but fp8_all_gather=True sends FP8"
            )
        codes = weight.codes
        if layer._flipped:
            parts, codes = [weight.t()], codes.t()
        return Operands(parts, CastWeight(Operand(codes, weight.record, plan.weight)))

    def dense(self, tensor: Tensor) -> Tensor:
        """The same memory, without our class."""
        local = local_tensor(tensor)
        if isinstance(local, GatheredWeight):
            raise RuntimeError(
                "the weights are gathered in FP8: call reshard() on the FSDP module first"
            )
        if not isinstance(local, ShardedWeight):
            return tensor.detach()
        return torch_internals.with_local_tensor(tensor, local.plain.detach())

    def save(self, layer: Layer, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            destination[prefix + "weight"] = self.dense(destination[prefix + "weight"])

    @contextlib.contextmanager
    def loading(self, layer: Layer, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
        with super().loading(layer, state_dict, prefix):
            yield
        _wrap(layer.weight)  # `assign=True` has put the checkpoint's own tensor there

    @classmethod
    def unpickled(cls, layer: Layer, fields: dict[str, Any]) -> PlainStore:
        vars(layer.weight).pop("whole", None)  # version 1 kept an amax there
        return cls()

    def check_release(self, layer: Layer, name: str) -> None:
        if is_dtensor(layer.weight) or isinstance(layer.weight, GatheredWeight):
            raise RuntimeError(
                f"{name} was sharded with fp8_all_gather=True, which cannot be undone"
            )

    def release(self, layer: Layer) -> None:
        if isinstance(layer.weight, ShardedWeight):
            torch_internals.swap_data(layer.weight, layer.weight.plain, dropped=("plain",))
        layer._store = PlainStore()


def _wrap(parameter: Tensor) -> None:
    """In place, so that ties and optimizers keep hold of the parameter."""
    local = local_tensor(parameter)
    if isinstance(local, ShardedWeight | GatheredWeight):
        return
    if is_dtensor(parameter):
        torch_internals.set_local_tensor(parameter, ShardedWeight(local.detach()))
    else:
        torch_internals.swap_data(parameter, ShardedWeight(parameter.data), dropped=())


def check_gatherable(model: nn.Module, layers: dict[str, Layer]) -> None:
    managed = list(torch_internals.fsdp2_parameters(model))
    ready = {id(parameter.sharded) for parameter in managed if not parameter.was_gathered}
    in_use = len(ready) < len(managed)
    for name, layer in layers.items():
        if store_of(layer).rounded:
            raise ValueError(f"{name} is frozen, and is gathered as bytes without fp8_all_gather")
        if id(layer.weight) not in ready and (in_use or is_dtensor(layer.weight)):
            raise ValueError(
                f"{name} is already sharded and cannot change over: convert the whole model with "
                "fp8_all_gather=True before fully_shard, or after it but before the first forward "
                "pass"
            )


def set_gathered(model: nn.Module, layers: list[Layer], chosen: list[Layer]) -> None:
    """Of the model's `layers`, exactly the `chosen` ones will be gathered in FP8."""
    for layer in layers:
        if isinstance(layer._store, GatheredStore):
            layer._store.release(layer)
    for layer in chosen:
        _wrap(layer.weight)
        layer._store = GatheredStore()
    wrapped = {id(layer.weight) for layer in chosen}
    for parameter in torch_internals.fsdp2_parameters(model) if chosen else ():
        if id(parameter.sharded) in wrapped:
            parameter.reread()


@torch.compiler.assume_constant_result
def _warn_not_sharded() -> bool:
    warn_once("fp8_all_gather=True does nothing for a weight that fully_shard does not manage.")
    return True
