"""GPT-2's linear layer. It must stay a Conv1D, or PEFT would merge its weight transposed."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import pytorch_utils

from transformer_fp8._extension import ops
from transformer_fp8._layers.base import Fp8Module
from transformer_fp8._layers.linear import listed
from transformer_fp8._scaling.layer import FP8_OFF


class Conv1D(Fp8Module, pytorch_utils.Conv1D):
    weight: Tensor
    bias: Tensor | None
    _flipped = True

    def forward(self, x: Tensor) -> Any:
        call = self._scaling.plan(x, self.training)
        if call is None and self._frozen_dtype is None:
            return pytorch_utils.Conv1D.forward(self, x)
        product = self._product(call or FP8_OFF, [self.weight.t()], listed(self.bias))
        return ops.linear.default(x, *product)
