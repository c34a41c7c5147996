"""GPT-2's linear layer. It must stay a Conv1D, or PEFT would merge its weight transposed."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import pytorch_utils

from transformer_fp8._core.extension import ops
from transformer_fp8._modules import inputs
from transformer_fp8._modules.base import Fp8Module
from transformer_fp8._modules.linear import listed
from transformer_fp8._precision.layer import FP8_OFF


class Conv1D(Fp8Module, pytorch_utils.Conv1D):
    weight: Tensor
    bias: Tensor | None
    _flipped = True

    def forward(self, x: Tensor) -> Any:
        if inputs.is_unusual(x):
            return inputs.call(self, x)
        call = self._precision.call(x, self.training)
        if call is None and self._store.stock_product:
            return pytorch_utils.Conv1D.forward(self, x)
        product = self._product(call or FP8_OFF, [self.weight], listed(self.bias))
        return ops.linear.default(x, *product)


Conv1D.__module__ = "transformer_fp8._stored"  # where pickles find it
UNPATCHED_FORWARD = Conv1D.forward
