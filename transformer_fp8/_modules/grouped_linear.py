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
    """A linear layer for each expert of a mixture, applied to rows that are sorted by expert.

    The parameters are `weight0`, `bias0`, `weight1` and so on. In FP8 they have a scale for each
    row, under every recipe. With FP8 off, each expert's results are those of `F.linear`, bit for
    bit.

    Args:
        num_gemms: The number of experts. A GEMM is a matrix product, and each expert has one.
        in_features: The width of each input row.
        out_features: The width of each output row.
        init_method: A function that fills a weight in place. The default draws from a normal
            distribution with a standard deviation of 0.023.
        bias: Whether the experts have biases, which start at zero.
        return_bias: Returns the list of biases beside the output instead of adding them.
        params_dtype: The parameters' dtype. The default is PyTorch's default dtype.
        dtype: Another name for `params_dtype`. If both are given, they must agree.
        device: Where the parameters are made. The default is PyTorch's default device.
        recipe: The layer's own FP8 recipe. Without one, it uses FP8 only inside `fp8_autocast`.
        name: A label for the layer, which is kept as the attribute `name`.
        fuse_wgrad_accumulation: Must be False, since one product gives all the experts' gradients.
        **unsupported: Transformer Engine's other options. Each is accepted at its default, and
            raises `NotImplementedError` at another value. An unknown name raises `TypeError`.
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
        """Gives the parameters their initial values again.

        Parameters on the meta device are first given memory, on the current GPU if there is one.

        Args:
            defer_init: If True, the call does nothing.
        """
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
        """Applies each expert to its own rows.

        Args:
            inp: A tensor of shape `[..., in_features]`, with the first expert's rows first.
            m_splits: The number of rows for each expert, which must add up to all the rows. It is a
                sequence of integers, or a tensor, which may stay on the device.
            is_first_microbatch: For gradient accumulation. True casts the weights to FP8 and keeps
                the result, and False reuses it. None casts on every call, and so does any value if
                `out_features` is not a multiple of 16.
            **unsupported: Transformer Engine's other options. Each is accepted at its default, and
                raises `NotImplementedError` at another value. An unknown name raises `TypeError`.

        Returns:
            The output, of shape `[..., out_features]`. With `return_bias` it is the pair
            `(output, biases)`.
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
