"""The optimizers of the convergence study."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch import nn

import transformer_fp8 as te

# All but the last train the same BF16 model. That one shows what BF16 activations cost.
BASELINE, SIX_BYTES, TORCHAO, FP32_MODEL = "baseline", "6 bytes", "torchao 8-bit", "FP32 model"
ROWS = [BASELINE, SIX_BYTES, TORCHAO, FP32_MODEL]
if importlib.util.find_spec("torchao") is None:
    ROWS.remove(TORCHAO)


class WithMasterWeights(torch.optim.AdamW):
    """torch's AdamW on FP32 copies, as in the usual mixed precision."""

    def __init__(self, weights: Any, *arguments: Any) -> None:
        self.pairs = [(weight, weight.detach().float()) for weight in weights]
        super().__init__([master for _, master in self.pairs], *arguments, fused=True)

    def step(self) -> None:  # type: ignore[override]
        for weight, master in self.pairs:
            master.grad, weight.grad = weight.grad.float(), None
        super().step()
        for weight, master in self.pairs:
            weight.data.copy_(master)


def prepare_weights(model: nn.Module, row: str) -> None:
    """All rows start from the same values. Buffers stay FP32, as `from_pretrained` leaves them."""
    for weight in model.parameters():
        narrow = weight.data.bfloat16()
        weight.data = narrow.float() if row == FP32_MODEL else narrow


def optimizer_for(model: nn.Module, row: str, rate: float, beta2: float, seed: int) -> Any:
    arguments = model.parameters(), rate, (0.9, beta2)
    if row == SIX_BYTES:
        return te.optim.AdamW(*arguments, seed=seed)
    if row == TORCHAO:
        from torchao.optim import AdamW8bit

        torch.manual_seed(seed)
        return AdamW8bit(*arguments, bf16_stochastic_round=True)
    if next(model.parameters()).dtype == torch.bfloat16:
        return WithMasterWeights(*arguments)
    return torch.optim.AdamW(*arguments, fused=True)


def widen(model: nn.Module, optimizer: Any) -> None:
    """Every row is judged in FP32, by the most exact weights that it has."""
    model.float()
    for weight, master in getattr(optimizer, "pairs", ()):
        weight.data = master
