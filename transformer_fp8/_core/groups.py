"""Process groups, held by name so that layers can be copied and pickled."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from transformer_fp8._core.torch_internals import live_groups


def group_name(group: Any, option: str = "fp8_group") -> str | None:
    """None stands for all ranks."""
    if group is None:
        return None
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"{option} must be a process group that this rank is in, not {group!r}")
    return str(group.group_name)


def find_group(name: str | None) -> Any:
    """The live group of that name, or None."""
    groups = live_groups()
    if groups and name is None:
        return dist.group.WORLD
    return next((group for group, known_name in groups.items() if known_name == name), None)


def buffer_device(group: Any, model_devices: list[torch.device]) -> torch.device:
    """The kind of device follows from the group alone, so that all ranks use the same transport."""
    if "nccl" not in dist.get_backend_config(group) or not torch.cuda.is_available():
        return torch.device("cpu")
    for device in (*model_devices, group.bound_device_id):
        if device is not None and device.type == "cuda":
            return device
    return torch.device("cuda", torch.cuda.current_device())
