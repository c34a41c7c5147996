"""Process groups, held by name so that layers can be copied and pickled."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist


def group_name(group: Any) -> str | None:
    """None stands for all ranks."""
    if group is None:
        return None
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"fp8_group must be a process group that this rank is in, not {group!r}")
    return str(group.group_name)


def find_group(name: str | None) -> Any:
    """The live group of that name, or None."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if name is None:
        return dist.group.WORLD
    known = dist.distributed_c10d._world.pg_names
    return next((group for group, known_name in known.items() if known_name == name), None)


def buffer_device(group: Any) -> torch.device:
    """Chosen from the group alone, so that all ranks use the same transport."""
    if "nccl" in dist.get_backend_config(group) and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
