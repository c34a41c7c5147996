"""`fp8_meta`: a snapshot of a layer's state in Transformer Engine's shapes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from transformer_fp8 import _plan
from transformer_fp8._scaling import history
from transformer_fp8._scaling.groups import find_group
from transformer_fp8._scaling.layer import Scaling


@dataclass(frozen=True, eq=False)
class TensorMeta:
    scale: Tensor
    scale_inv: Tensor
    amax_history: Tensor


def _columns(products: Tensor) -> TensorMeta:
    """TE has one more column for each product, for an FP8 result. Ours is always blank."""
    count, _, width = products.shape
    blank = history.blank_rows(count, width - _plan.RECORD_SIZE, products.device)
    rows = torch.cat([products, blank[:, None]], dim=1).flatten(0, 1)
    return TensorMeta(rows[:, _plan.SCALE], rows[:, _plan.SCALE_INV], history.te_history(rows))


def fp8_meta(scaling: Scaling) -> dict[str, Any]:
    recipe = scaling.latest_recipe or scaling.recipe
    group = scaling.bound_group or scaling.group
    meta: dict[str, Any] = {
        "recipe": recipe,
        "fp8_group": group and find_group(group),
        "num_gemms": scaling.products,
        "fp8_checkpoint": scaling.rows is not None,
    }
    if recipe is not None:
        meta["fp8_max_fwd"], meta["fp8_max_bwd"] = recipe.fp8_format.value
    if scaling.rows is not None:
        products = scaling.rows.unflatten(0, (scaling.products, _plan.OPERANDS))
        meta["scaling_fwd"] = _columns(products[:, : _plan.GRAD_OUTPUT])
        meta["scaling_bwd"] = _columns(products[:, _plan.GRAD_OUTPUT :])
    return meta
