"""`GroupedLinear`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer_fp8._core import checks, codec, options
from transformer_fp8._core.specs import ALIGNMENT, CastSpec, Grain
from transformer_fp8._modules.fused import te_init
from transformer_fp8._modules.grouped import GroupedModule
from transformer_fp8._modules.linear import InitMethod, listed
from transformer_fp8._modules.permutation import check_counts, chunk_of_rows
from transformer_fp8._precision.layer import FP8_OFF
from transformer_fp8._weights.store import store_of
from transformer_fp8.recipe import Recipe


class GroupedLinear(GroupedModule):
    """A linear layer for each of `num_gemms` experts, whose rows arrive sorted by expert.

    The parameters are `weight0`, `bias0`, `weight1` and so on. In FP8 they have row scales under
    every recipe. With FP8 off each expert gives `F.linear`'s bits.

    Args:
        num_gemms: The number of experts.
        in_features: The width of a row.
        out_features: The width of a row's result.
        init_method: Fills each weight. By default it is normal, with a deviation of 0.023.
        bias: Whether the experts have biases, which start at zero.
        return_bias: Returns the list of biases beside the output, and does not add them.
        params_dtype: The parameters' dtype. `dtype` means the same.
        device: The parameters' device.
        recipe: Runs the layer in FP8 outside any `fp8_autocast`.
        name: Names the layer in errors.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        device: Any = None,
        recipe: Recipe | None = None,
        name: str | None = None,
        fuse_wgrad_accumulation: bool = False,
        **unsupported: Any,
    ) -> None:
        options.reject_unsupported("GroupedLinear", unsupported)
        if fuse_wgrad_accumulation:
            raise NotImplementedError(
                "GroupedLinear: fuse_wgrad_accumulation=True is not implemented. One product gives "
                "all the experts' gradients, and cannot add them into separate tensors."
            )
        checks.check_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        super().__init__()
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.name, self.use_bias, self.return_bias = name, bias, return_bias
        self._init_method = init_method or te_init
        factory: dict[str, Any] = {
            "device": device,
            "dtype": options.one_dtype(dtype, params_dtype),
        }
        for expert in range(num_gemms):
            weight = nn.Parameter(torch.empty(out_features, in_features, **factory))
            offset = nn.Parameter(torch.empty(out_features, **factory)) if bias else None
            self.register_parameter(f"weight{expert}", weight)
            self.register_parameter(f"bias{expert}", offset)
        self.reset_parameters()
        self._finish_building(recipe, name)

    def _weight_names(self) -> list[list[str]]:
        return [[f"weight{expert}" for expert in range(self.num_gemms)]]

    def _frozen_spec(self, recipe: Recipe | None) -> CastSpec:
        return CastSpec(grain=Grain.ROW, power_of_two=True)

    def _parts(self) -> tuple[list[Tensor], list[Tensor]]:
        experts = range(self.num_gemms)
        biases = listed(*[getattr(self, f"bias{expert}") for expert in experts])
        return [getattr(self, f"weight{expert}") for expert in experts], biases

    def reset_parameters(self, defer_init: bool = False) -> None:
        if defer_init:
            return
        self._leave_meta_device()
        with store_of(self).initialising(self), torch.no_grad():
            weights, biases = self._parts()
            for weight in weights:
                self._init_method(weight)
            for bias in biases:
                bias.zero_()

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        **unsupported: Any,
    ) -> Any:
        """`m_splits` counts each expert's rows. As a tensor, it may stay on the device.

        `is_first_microbatch=True` keeps the cast weights for the calls that pass False.
        """
        if unsupported:
            options.reject_unsupported("GroupedLinear.forward", unsupported)
        rows = inp.reshape(-1, inp.shape[-1])
        check_counts("m_splits", m_splits, rows.shape[0], self.num_gemms)
        weights, biases = self._parts()
        added = [] if self.return_bias else biases
        call = self._precision.call(inp, self.training)
        if call is None and self._store.stock_product:
            parts = rows.split(
                m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
            )
            each = itertools.zip_longest(parts, weights, added)
            output = torch.cat([F.linear(part, weight, bias) for part, weight, bias in each])
        else:
            call = call or FP8_OFF
            # The cache holds the weights with no padding between them.
            first = is_first_microbatch if self.out_features % ALIGNMENT == 0 else None
            ids = chunk_of_rows(m_splits, rows).unsqueeze(1)
            routing = self._route(
                call,
                rows,
                ids,
                [weights],
                has_wide_products=any(bias.requires_grad for bias in added),
                cached=first is not None,
            )
            steps = codec.Steps()
            steps.gather()
            steps.projections([(self._expert_product(call, weights, added, first), ())])
            steps.combine()
            output = steps.run_experts(rows, routing)
        output = output.view(*inp.shape[:-1], self.out_features)
        return (output, biases) if self.return_bias else output

    def extra_repr(self) -> str:
        return (
            f"num_gemms={self.num_gemms}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.use_bias}, recipe={self.recipe}"
        )
