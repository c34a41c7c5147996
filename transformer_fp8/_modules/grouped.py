"""What modules with a weight for each expert share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core import routing
from transformer_fp8._core.specs import Grain
from transformer_fp8._core.torch_internals import is_dtensor
from transformer_fp8._core.warnings import warn_once
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._precision.layer import Call, ExpertPrecision

# Casting a weight for both passes moves about 8 bytes of it. By the published rates of an H100's
# grouped products, so many rows repay that.
_LEAST_ROWS = 800


class GroupedModule(Fp8Module):
    _grouped = True
    _precision_kind = ExpertPrecision

    def _has_tiles(self, weights: list[Tensor], index: int) -> bool:
        return self._store.grain_of(self, weights, index) is Grain.TILE

    def _route(
        self,
        call: Call,
        input: Tensor,
        ids: Tensor,
        products: list[list[Tensor]],
        *,
        has_wide_products: bool,
        cached: bool = False,
    ) -> list[Tensor]:
        """`products` holds the weights of each: one stack, or a matrix for each expert.

        Wide products are those that stay in high precision: adapters', and biases' gradients.
        """
        first = products[0][0]
        if is_dtensor(first):
            raise NotImplementedError(
                f"{type(self).__name__} was called with weights that are DTensors. Use "
                "fully_shard, or transformers' expert parallelism, which hand it local tensors."
            )
        experts = first.shape[0] if first.dim() > 2 else len(products[0])
        casts_weights = call.recipe is not None and not (self._store.rounded or cached)
        if casts_weights and ids.is_cuda and not torch.compiler.is_compiling():
            _warn_of_few_rows(ids.numel() / experts)
        tiles = [self._has_tiles(weights, index) for index, weights in enumerate(products)]
        is_wide = call.recipe is None or any(call.recipe._high_products)
        # Where one product needs the counts on the host, they are read once for all.
        needs_host = any(tiles) or ((is_wide or has_wide_products) and not _runs_in_bf16(input))
        return routing.route(ids, experts, may_stay_on_device=not needs_host)

    def _expert_product(
        self,
        call: Call,
        weights: list[Tensor],
        biases: list[Tensor],
        is_first_microbatch: bool | None = None,
        index: int = 0,
    ) -> tuple[Any, ...]:
        if call.recipe is not None and self._has_tiles(weights, index):
            call = call._replace(plan=call.recipe._tile_experts_plan)
        return self._product(call, weights, biases, is_first_microbatch, index)


def _runs_in_bf16(input: Tensor) -> bool:
    kind = input.device.type
    mixed = not input.is_meta and torch.is_autocast_enabled(kind)
    return (torch.get_autocast_dtype(kind) if mixed else input.dtype) == torch.bfloat16


def _warn_of_few_rows(rows: float) -> None:
    if rows < _LEAST_ROWS:
        warn_once(
            f"an expert gets fewer than {_LEAST_ROWS} rows, which by our estimate do not repay "
            "casting its weights. Memory is still saved. For speed, use more tokens in a batch, "
            "freeze the experts, or convert with skip='experts'."
        )
