"""Everything that needs a GPU, offline, with what is installed. Results go to a folder.

python tools/gpu_checks.py                  # every step, in under 20 minutes
python tools/gpu_checks.py check bench      # some steps; each builds first if it must
python tools/gpu_checks.py --rehearse       # no GPU: the CUDA sources run on the host
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
# Seconds. They add up to 20 minutes.
LIMITS = {"build": 240, "check": 60, "tests": 300, "sanitizer": 240, "example": 150, "bench": 210}


def commands(step: str, rehearse: bool, results: Path) -> list[list[str]]:
    python = [sys.executable]
    program = ["tests/on_host_cuda.py"] if rehearse else []
    pytest = [*python, "-m", "pytest", "-q", "--backend", "host-cuda" if rehearse else "cuda"]
    check = [*python, *program, "-m", "transformer_fp8", "check"]
    if step == "build":
        return [[*python, "setup.py", "build_ext", "--inplace"]]
    if step == "check":
        return [check, [*check, "--json"]]
    if step == "tests":
        return [
            [
                *pytest,
                "tests/ops",
                "tests/layers",
                "tests/scaling",
                "tests/serving",
                "tests/diagnose",
                "tests/cuda/test_device.py",
            ]
        ]
    if step == "sanitizer":
        if rehearse:
            return [
                [
                    *python,
                    "-m",
                    "pytest",
                    "-q",
                    "tests/cuda/test_memory_safety.py",
                    "-k",
                    "sanitizers",
                ]
            ]
        home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        tool = shutil.which("compute-sanitizer") or f"{home}/bin/compute-sanitizer"
        ours = ["--error-exitcode=1", "--kernel-name=kns=tfp8"]
        return [
            [tool, f"--tool={name}", *ours, *check]
            for name in ("memcheck", "racecheck", "synccheck")
        ]
    if step == "example":
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = [
                "--master-addr=127.0.0.1",
                "--local-addr=127.0.0.1",
                f"--master-port={probe.getsockname()[1]}",
            ]
        torchrun = [*python, "-m", "torch.distributed.run", "--nproc-per-node=1", *address]
        size = ["--steps=2", "--batch-size=1", "--sequence-length=16"] if rehearse else []
        example = [*torchrun, *program, "examples/train_fsdp.py", *size]
        return [[*example, f"--fsdp={n}", f"--output={results / f'fsdp{n}'}"] for n in (1, 2)]
    size = ["--quick", "--rounds=1"] if rehearse else []
    suites = ["cast", "linear"] if rehearse else ["cast", "linear", "layer", "training", "decode"]
    return [[*python, *program, "-m", "transformer_fp8", "bench", *suites, *size]]


def run_step(step: str, rehearse: bool, results: Path, environment: dict[str, str]) -> str:
    deadline = time.monotonic() + LIMITS[step] * (3 if rehearse else 1)
    outcome = "ok"
    with (results / f"{step}.log").open("w") as log:
        for command in commands(step, rehearse, results):
            print("$", *command, file=log, flush=True)
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=environment,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except FileNotFoundError:
                return f"failed: {command[0]} is not installed"
            try:
                if process.wait(deadline - time.monotonic()) != 0:
                    outcome = "failed"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return "timed out"
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("steps", nargs="*", metavar="step", help=", ".join(LIMITS))
    parser.add_argument("--results", type=Path, default=ROOT / "gpu-results")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(LIMITS):
        parser.error(f"unknown step {min(unknown)!r}")
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU. --rehearse runs the steps on the host")

    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    card = "the host shim (a rehearsal: its timings mean nothing)"
    if not options.rehearse:
        card = torch.cuda.get_device_name()
        environment["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    results = options.results.resolve()
    results.mkdir(parents=True, exist_ok=True)

    print(f"{card}, torch {torch.__version__}", flush=True)
    failed = False
    # Building again takes seconds when nothing has changed.
    for step in dict.fromkeys(["build", *(options.steps or LIMITS)]):
        start = time.monotonic()
        outcome = run_step(step, options.rehearse, results, environment)
        seconds = round(time.monotonic() - start)
        record = {
            "card": card,
            "torch": str(torch.__version__),
            "outcome": outcome,
            "seconds": seconds,
        }
        (results / f"{step}.json").write_text(json.dumps(record))
        print(f"{step}: {outcome} in {seconds} s ({results / step}.log)", flush=True)
        failed |= outcome != "ok"
        if failed and step == "build":
            break
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
