"""Runs a function on several gloo ranks or on one NCCL rank, on loopback, with a time-out."""

import gc
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from datetime import timedelta

import backends
import seeds
import torch
import torch.distributed as dist

TIMEOUT = 120
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
}

# Ranks fork from a server that has paid for the imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "hypothesis",
        "pytest",
        "transformer_fp8",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "transformers.models.llama.modeling_llama",
    ]
)


def _main(function, rank, size, folder, arguments, transport):
    os.environ.update(LOOPBACK if transport == "gloo" else {"NCCL_SOCKET_IFNAME": "lo"})
    warnings.filterwarnings("error", "transformer_fp8")
    torch.set_num_threads(1)
    seeds.restart()
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(
        transport, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60)
    )
    torch.save(function(rank, *arguments), f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(size, function, *arguments):
    """Returns what `function(rank, *arguments)` returned on each rank."""
    return _run(_context, "gloo", size, function, arguments)


def run_alone(backend, function, *arguments):
    """Returns what `function(*arguments)` returned on `backend`, in a group of one rank."""
    # A forked process cannot use CUDA if an import in its parent has asked for the cards.
    context = _context if backend == "cpu" else multiprocessing.get_context("spawn")
    transport = "nccl" if backend == "cuda" else "gloo"
    return _run(context, transport, 1, _on_backend, (backend, function, arguments))[0]


def _on_backend(rank, backend, function, arguments):
    if backend == "cuda":
        torch.cuda.set_device(rank)
    with backends.use(backend):
        result = function(*arguments)
    # NCCL cannot shut down while a graph that holds one of its calls is alive.
    gc.collect()
    return result


def _run(context, transport, size, function, arguments):
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_main, args=(function, rank, size, folder, arguments, transport))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            codes = [process.exitcode for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.02)
        for process in processes:
            process.kill()
        assert codes == [0] * size, "None is a rank that was still running"
        return [torch.load(f"{folder}/{rank}", weights_only=True) for rank in range(size)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python(*arguments):
    environment = os.environ | LOOPBACK
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, cwd=backends.ROOT, capture_output=True, text=True, timeout=400
    )


def torchrun(*arguments, ranks=2):
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *arguments)
