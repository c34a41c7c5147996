"""`FusedAdam`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_fp8._core import checks
from transformer_fp8._core.steps import parameters_of
from transformer_fp8._optim import options
from transformer_fp8._optim.adamw import AdamW, Group
from transformer_fp8._optim.state import MOMENT_DTYPES

_STATES = {dtype: name for name, dtype in MOMENT_DTYPES.items()}


class FusedAdam(AdamW):
    """`transformer_fp8.optim.AdamW` under Transformer Engine's keywords and defaults.

    `exp_avg_dtype` and `exp_avg_sq_dtype` must be the same: float32, bfloat16, or uint8 for FP8.
    `master_weights=True` gives BF16 weights an exact FP32 value, which is always stored as with
    `store_param_remainders=True`. Without it they are rounded stochastically.
    `adam_w_mode=False` adds the weight decay to the gradient. `bias_correction=False` leaves the
    moments uncorrected. `use_decoupled_grad=True` reads each parameter's `decoupled_grad`.
    `set_grad_none` is the default of `zero_grad`.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        options.refuse_unimplemented({"capturable": capturable})
        checks.check_choice("exp_avg_dtype", exp_avg_dtype, _STATES)
        if exp_avg_sq_dtype != exp_avg_dtype:
            raise NotImplementedError(
                f"exp_avg_sq_dtype={exp_avg_sq_dtype} with exp_avg_dtype={exp_avg_dtype} is not "
                "implemented. Give both the same dtype."
            )
        if master_weight_dtype != torch.float32:
            raise NotImplementedError(
                f"master_weight_dtype={master_weight_dtype} is not implemented"
            )
        if store_param_remainders and not master_weights:
            raise ValueError("store_param_remainders=True needs master_weights=True")
        self._own_options = {
            "decoupled_weight_decay": bool(adam_w_mode),
            "bias_correction": bool(bias_correction),
        }
        self.use_decoupled_grad, self.set_grad_none = use_decoupled_grad, set_grad_none
        state = _STATES[exp_avg_dtype]
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, state=state, remainders=master_weights
        )

    def __getstate__(self) -> dict[str, Any]:
        own = {"use_decoupled_grad": self.use_decoupled_grad, "set_grad_none": self.set_grad_none}
        return super().__getstate__() | own

    def _variant(self) -> Group:
        return self._own_options

    def _gradient_of(self, parameter: Tensor) -> Tensor | None:
        if self.use_decoupled_grad:
            return getattr(parameter, "decoupled_grad", None)
        return parameter.grad

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if set_to_none is None:
            set_to_none = self.set_grad_none is not False
        if not self.use_decoupled_grad:
            super().zero_grad(set_to_none)
            return
        for parameter in parameters_of(self):
            if set_to_none:
                vars(parameter)["decoupled_grad"] = None
            elif (gradient := self._gradient_of(parameter)) is not None:
                gradient.zero_()
