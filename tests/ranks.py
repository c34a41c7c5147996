"""Runs a function or a script on several ranks, on loopback, with a time-out."""

import contextlib
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import backends
import seeds
import torch
import torch.distributed as dist

TIMEOUT, SCRIPT_TIMEOUT = 120, 400
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


@functools.cache
def _forking():
    """Processes fork from a server that has paid for the imports once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    # Before Python 3.12.8 the server does not inherit sys.path.
    with mock.patch.dict(os.environ, LOOPBACK, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    return context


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
    return _run(_forking(), "gloo", size, function, arguments)


def run_alone(backend, function, *arguments):
    """Returns what `function(*arguments)` returned on `backend`, in a group of one rank."""
    # A forked process cannot use CUDA if an import in its parent has asked for the cards.
    context = _forking() if backend == "cpu" else multiprocessing.get_context("spawn")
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
        codes = _wait(processes, TIMEOUT)
        assert codes == [0] * size, "None is a rank that was still running"
        return [torch.load(f"{folder}/{rank}", weights_only=True) for rank in range(size)]


def _wait(processes, seconds):
    """Their exit codes, once all have ended or one has failed. The rest are killed."""
    deadline = time.monotonic() + seconds
    while True:
        codes = [process.exitcode for process in processes]
        if any(codes) or None not in codes or time.monotonic() > deadline:
            break
        time.sleep(0.02)
    for process in processes:
        process.kill()
    return codes


def _script(command, environment, output):
    os.environ.update(environment)
    os.chdir(backends.ROOT)
    for stream, suffix in ((sys.stdout, ".out"), (sys.stderr, ".err")):
        with output.with_suffix(suffix).open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    torch.set_num_threads(1)
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    runpy.run_path(command[0], run_name="__main__")


@contextlib.contextmanager
def started_script(*command, ranks=None):
    """Yields a script's processes, and the folder where each writes RANK.out and RANK.err.

    With `ranks`, each gets the variables that torchrun would set, but nothing watches over them.
    """
    environments = [{}]
    if ranks:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        group |= {"WORLD_SIZE": str(ranks), "TORCHELASTIC_RUN_ID": "test"}
        environments = [group | {"RANK": str(r), "LOCAL_RANK": str(r)} for r in range(ranks)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        processes = []
        for rank, environment in enumerate(environments):
            arguments = list(map(str, command)), environment, Path(folder, str(rank))
            processes.append(process := _forking().Process(target=_script, args=arguments))
            process.start()
            stack.callback(process.kill)
        yield processes, Path(folder)


def run_script(*command, ranks=None):
    """Like `python` or, with `ranks`, `torchrun`, but with the slow imports already done."""
    with started_script(*command, ranks=ranks) as (processes, folder):
        codes = _wait(processes, SCRIPT_TIMEOUT)
        stdout, stderr = (
            "".join(file.read_text() for file in sorted(folder.glob(pattern)))
            for pattern in ("*.out", "*.err")
        )
    assert any(codes) or None not in codes, f"it timed out\n{stderr}"
    return subprocess.CompletedProcess(command, next(filter(None, codes), 0), stdout, stderr)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python(*arguments):
    """In a new interpreter, which takes many seconds to import torch. Prefer `run_script`."""
    environment = os.environ | LOOPBACK
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command,
        env=environment,
        cwd=backends.ROOT,
        capture_output=True,
        text=True,
        timeout=SCRIPT_TIMEOUT,
    )


def torchrun(*arguments, ranks=2):
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *arguments)
