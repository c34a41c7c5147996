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
    """`transformer_fp8.optim.AdamW` with Transformer Engine's keywords and defaults.

    Args:
        params: The parameters to train, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the two moments, which are running averages of the gradient and of
            its square. Each is at least 0 and below 1.
        eps: A small number that is added to the update's denominator.
        weight_decay: The rate at which weights shrink. `adam_w_mode` says how it is applied.
        amsgrad: Must be False, since AMSGrad is not implemented.
        bias_correction: Corrects the moments for having started at zero, as Adam does.
        adam_w_mode: True applies the weight decay to the weights, as AdamW does. False adds it to
            the gradient, as Adam does.
        capturable: Must be False, since a step cannot be captured in a CUDA graph.
        master_weights: Gives each BF16 weight an exact FP32 value, by keeping the 16 bits that it
            lacks. Without this, BF16 weights are rounded stochastically.
        master_weight_dtype: Must be `torch.float32`.
        exp_avg_dtype: How the first moment is stored: `torch.float32`, `torch.bfloat16`, or
            `torch.uint8` for FP8.
        exp_avg_sq_dtype: The same for the second moment. It must equal `exp_avg_dtype`.
        use_decoupled_grad: Reads each parameter's gradient from its attribute `decoupled_grad`
            instead of from `grad`.
        store_param_remainders: Changes nothing, since master weights are always stored as their
            missing bits. True needs `master_weights=True`.
        set_grad_none: The default for `set_to_none` in `zero_grad`. None means True.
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
        """Clears the gradients, or with `use_decoupled_grad` the decoupled ones.

        Args:
            set_to_none: True frees them, and False fills them with zeros. The default is the
                constructor's `set_grad_none`.
        """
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
