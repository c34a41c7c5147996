"""Hugging Face's trainers on two CPU ranks."""

import contextlib
import os
from unittest import mock

import accelerate


@contextlib.contextmanager
def trainer_fsdp(rank):
    """Yields the training arguments for FSDP2, which Accelerate turns on only for accelerators."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    state, start = accelerate.state.AcceleratorState, accelerate.state.AcceleratorState.__init__

    def start_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    with mock.patch.object(state, "__init__", start_with_fsdp):
        yield {"use_cpu": True, "ddp_backend": "gloo", "fsdp": True, "fsdp_config": {"version": 2}}
