"""Two stacks of weights with an activation between them, as transformers holds its experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core import codec, routing, torch_internals
from transformer_fp8._core.specs import CastSpec
from transformer_fp8._delayed.state import DelayedState
from transformer_fp8._integrations.experts.adapters import weight_and_adapters
from transformer_fp8._integrations.fusion import probes
from transformer_fp8._integrations.fusion.base import under_autocast
from transformer_fp8._modules.grouped import GroupedModule
from transformer_fp8._modules.linear import listed
from transformer_fp8._precision.layer import Call
from transformer_fp8._weights import encoding
from transformer_fp8.recipe import Recipe

_PROBED = "_fp8_activation"


class StackedExperts(GroupedModule):
    """It slips in under the stock class. Subclasses say what that computes."""

    _lends_weights = True
    _fp8_activation: tuple[Any, str | None]  # `act_fn` when it was probed, and our name for it

    def _is_gated(self) -> bool:
        raise NotImplementedError

    def _has_own_gate(self) -> bool:
        """Whether more than `act_fn`, on the first half of a row or on all, joins the products."""
        return False

    def _last_norm(self) -> Any:
        """A function of the second product's rows and their experts, if there is one."""
        return None

    def _frozen_spec(self, recipe: Recipe | None) -> CastSpec:
        return encoding.spec_for(experts=True, recipe=recipe)

    def _start_with(self, state: DelayedState) -> None:
        super()._start_with(state)
        function = getattr(self, "act_fn", None)
        vars(self)[_PROBED] = function, probes.activation_name(function)

    def _stop(self) -> None:
        super()._stop()
        del vars(self)[_PROBED]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state[_PROBED]
        return state

    def _fused_activation(self) -> str | None:
        function, name = self._fp8_activation
        if self._has_own_gate() or getattr(self, "act_fn", None) is not function:
            return None
        return None if torch_internals.is_watched(function) else name

    def _run(
        self,
        call: Call,
        input: Tensor,
        ids: Tensor,
        *,
        before: Tensor | None = None,
        after: Tensor | None = None,
    ) -> Tensor:
        """The routing weights apply `before` the first product, or `after` the second."""
        names = [name for (name,) in self._weight_names()]
        found = [weight_and_adapters(self, name) for name in names]
        biases = [listed(getattr(self, f"{name}_bias", None)) for name in names]
        first_weight = found[0][0]
        keeps_dtype = under_autocast(input) or not first_weight.is_floating_point()
        values = input if keeps_dtype else input.to(first_weight.dtype)

        wide = any(adapters for _, adapters in found)
        wide = wide or any(bias.requires_grad for each in biases for bias in each)
        stacks = [[weight] for weight, _ in found]
        routed = self._route(call, values, ids, stacks, has_wide_products=wide)
        products = [
            [(self._expert_product(call, [weight], biases[index], None, index), adapters)]
            for index, (weight, adapters) in enumerate(found)
        ]
        steps = codec.Steps()
        steps.gather(before)
        steps.projections(products[0])
        if (activation := self._fused_activation()) is not None:
            steps.activation(activation, gated=self._is_gated())
        else:
            values, steps = activated(self, steps.run_experts(values, routed)), codec.Steps()
        steps.projections(products[1])
        if (norm := self._last_norm()) is not None:
            rows, steps = steps.run_experts(values, routed), codec.Steps()
            values = norm(rows, routing.experts_of_rows(routed, rows.shape[0]))
        steps.combine(after)
        return steps.run_experts(values, routed).to(input.dtype)


def activated(experts: Any, rows: Tensor) -> Tensor:
    """By the code of any of transformers' experts, converted or not."""
    if not getattr(experts, "has_gate", True):
        return experts.act_fn(rows)
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(rows)
    gate, value = torch.chunk(rows, 2, dim=-1)
    return experts.act_fn(gate) * value
