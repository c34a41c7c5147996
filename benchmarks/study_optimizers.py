"""The optimizers of the convergence study."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch import nn

import transformer_fp8 as te

SIX_BYTES, REMAINDERS, TORCHAO = "6 bytes", "8 bytes, with remainders", "torchao 8-bit"
ROWS = ["baseline", SIX_BYTES, REMAINDERS]
if importlib.util.find_spec("torchao") is not None:
    ROWS.append(TORCHAO)


def prepare_weights(model: nn.Module, row: str) -> None:
    """All rows start from the same values. Buffers stay FP32, as `from_pretrained` leaves them."""
    for weight in model.parameters():
        narrow = weight.data.bfloat16()
        weight.data = narrow.float() if row == "baseline" else narrow


def optimizer_for(model: nn.Module, row: str, rate: float, beta2: float, seed: int) -> Any:
    arguments = model.parameters(), rate, (0.9, beta2)
    if row in (SIX_BYTES, REMAINDERS):
        return te.optim.AdamW(*arguments, remainders=row == REMAINDERS, seed=seed)
    if row == TORCHAO:
        from torchao.optim import AdamW8bit

        torch.manual_seed(seed)
        return AdamW8bit(*arguments, bf16_stochastic_round=True)
    return torch.optim.AdamW(*arguments, fused=True)
