"""The values of those meta tensors that depend on no weight, such as positions and masks.

Models branch on them, and a guessed answer would trace a step that never runs.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from transformer_fp8._core.torch_internals import pytree, written_tensors
from transformer_fp8._estimate.costs import CannotEstimate, first_line, tensors_in

# Enough for a batch's positions. A square mask is larger, and nobody branches on one.
_MOST_VALUES = 2**22
_META, _CPU = torch.device("meta"), torch.device("cpu")


class KnownValues:
    def __init__(self) -> None:
        # By storage, so that views and writes through them need no care.
        self._twins: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]
        self._twins = weakref.WeakKeyDictionary()

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Runs the operator, and again on the host if that is cheap and its inputs are known."""
        inputs = tensors_in(args, *kwargs.values())
        known = all(map(self._knows, inputs))
        try:
            result = operator(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if not any(tensor.is_meta for tensor in inputs):
                raise
            if not known:
                reason = f"{operator} does not run without values: {first_line(error)}"
                raise CannotEstimate(reason) from error
            return self._from_values(operator, args, kwargs)

        outputs = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        if operator.is_view or not outputs:
            return result
        repeatable = torch.Tag.nondeterministic_seeded not in operator.tags
        exact = not any(t.is_floating_point() or t.numel() > _MOST_VALUES for t in outputs)
        if known and exact and repeatable and operator.namespace == "aten":
            values = tensors_in(self._on_host(operator, args, kwargs))
            for output, value in zip(outputs, values, strict=True):
                self._remember(output, value)
        else:
            for tensor in written_tensors(operator, args, kwargs):
                self._twins.pop(tensor.untyped_storage(), None)
        return result

    def of(self, tensor: Tensor) -> Tensor | None:
        return self._twin(tensor) if self._knows(tensor) else None

    def _knows(self, tensor: Tensor) -> bool:
        return not tensor.is_meta or tensor.untyped_storage() in self._twins

    def _from_values(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """For `.item()`, `.tolist()`, `nonzero` and their like."""
        result = self._on_host(operator, args, kwargs)
        if kwargs.get("device") == _CPU:
            return result
        return pytree.tree_map_only(Tensor, lambda v: self._remember(v.to(_META), v), result)

    def _on_host(self, operator: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._twin, (args, kwargs))
        return operator(*args, **kwargs | ({"device": _CPU} if "device" in kwargs else {}))

    def _twin(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        twin = torch.empty(0, dtype=tensor.dtype, device=_CPU)
        return twin.set_(self._twins[tensor.untyped_storage()], *layout)

    def _remember(self, tensor: Tensor, value: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            self._twins[storage] = UntypedStorage(storage.nbytes(), device=_CPU)
            self._twin(tensor).copy_(value)
        return tensor
