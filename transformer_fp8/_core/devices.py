"""Where Transformer Engine would put a tensor that was given no device."""

from __future__ import annotations

import torch


def working_device() -> torch.device:
    """The current card if there is one, unless PyTorch has been given another default."""
    default = torch.get_default_device()
    if default.type == "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return default
