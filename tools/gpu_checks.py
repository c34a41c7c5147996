"""Everything that needs a GPU, offline, with what is installed. Results go to a folder.

python tools/gpu_checks.py correctness      # build, check, tests, sanitizer and example
python tools/gpu_checks.py speed            # build and bench
python tools/gpu_checks.py                  # both stages, each in under 9 minutes
python tools/gpu_checks.py check bench      # some steps, after the build
python tools/gpu_checks.py --rehearse       # no GPU: the CUDA sources run on the host
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jobs import SUMMARY, Job, Report, run_together

ROOT = Path(__file__).resolve().parent.parent
PYTHON = sys.executable
# Leaves 20 seconds of the 9 minutes for ending the jobs and writing the results.
STAGE_SECONDS = 520
REHEARSAL_SLOWDOWN = 3
# For a test process: its CUDA context, the libraries' kernels and its tensors.
CARD_BYTES_PER_WORKER = 4 << 30

# A feature joins by a row here, or by a test that takes a backend fixture or `each_device`.
EXAMPLES = {
    "fsdp1": ["--fsdp=1"],
    "fsdp2": ["--fsdp=2"],
    "experts": ["--experts=4"],
    "six-bytes": ["--six-bytes", "--fused-loss", "--step-in-backward"],
}
# The most wanted first, since the deadline drops the last.
SUITES = (
    *("published", "blocks", "attention", "optimizer", "loss", "cast", "linear", "layer"),
    *("experts", "training", "decode", "mlp", "break-even", "packed"),
)
SUITE_SECONDS = 120
_OUR_KERNELS = "--kernel-name=kns=tfp8"
SANITIZERS = {
    # Libraries probe the driver with calls that are meant to fail. Ours raise if they fail.
    "memcheck": [_OUR_KERNELS, "--report-api-errors=no"],
    "racecheck": [_OUR_KERNELS],
    "synccheck": [_OUR_KERNELS],
    # It must watch every kernel: PyTorch's write what ours read, and read what ours leave out.
    "initcheck": [],
}


@dataclass(frozen=True)
class Machine:
    description: str
    architecture: str | None  # None in a rehearsal
    workers: int
    scratch: Path

    @property
    def rehearsal(self) -> bool:
        return self.architecture is None

    def script(self, *arguments: str) -> list[str]:
        """Python's arguments for a program that uses the card."""
        return ["tests/on_host_cuda.py", *arguments] if self.rehearsal else [*arguments]

    def command(self, *arguments: str) -> list[str]:
        return [PYTHON, *self.script("-m", "transformer_fp8", *arguments)]


def build(machine: Machine) -> list[Job]:
    only_this_card = {"TORCH_CUDA_ARCH_LIST": machine.architecture} if machine.architecture else {}
    return [Job("extension", [PYTHON, "setup.py", "build_ext", "--inplace"], only_this_card)]


def check(machine: Machine) -> list[Job]:
    parts = ("kernels", "attention")
    return [Job(part, machine.command("check", part), {"OMP_NUM_THREADS": "1"}) for part in parts]


def tests(machine: Machine) -> list[Job]:
    command = [
        *(PYTHON, "-m", "pytest", "-q", "-rs", "--durations=15", "--failures-at-once"),
        f"--backend={'host-cuda' if machine.rehearsal else 'cuda'}",
        *(f"--numprocesses={machine.workers}", "--dist=worksteal"),
        # A test that hangs prints its stack, and the other workers go on.
        "--override-ini=faulthandler_timeout=150",
        # Otherwise dynamo's trace records bury the failure of a compiled test.
        "--log-level=WARNING",
    ]
    # Otherwise each worker would start a compiler process for every core.
    one_core = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return [Job("pytest", command, one_core)]


def sanitizer(machine: Machine) -> list[Job]:
    environment = {"OMP_NUM_THREADS": "1"}
    if machine.rehearsal:
        chosen = ["tests/cuda/test_memory_safety.py", "-k", "sanitizers"]
        return [Job("ASan and UBSan", [PYTHON, "-m", "pytest", "-q", *chosen], environment)]
    # With the cache, an overrun lands in another tensor and a fresh tensor has been written before.
    environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or f"{home}/bin/compute-sanitizer"
    # Attention runs no kernel of ours, and initcheck would object to the unwritten rows that it
    # reads and then discards.
    checked = machine.command("check", "kernels")
    return [
        Job(
            tool, [program, f"--tool={tool}", "--error-exitcode=1", *options, *checked], environment
        )
        for tool, options in SANITIZERS.items()
    ]


def example(machine: Machine) -> list[Job]:
    size = ["--steps=2", "--batch-size=1", "--sequence-length=16"] if machine.rehearsal else []
    jobs = []
    for name, options in EXAMPLES.items():
        torchrun = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=1", *_loopback()]
        script = machine.script("examples/train_fsdp.py", f"--output={machine.scratch / name}")
        jobs.append(Job(name, [*torchrun, *script, *options, *size], {"OMP_NUM_THREADS": "1"}))
    return jobs


def _loopback() -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]


def bench(machine: Machine) -> list[Job]:
    """A process for each suite, so that one that fails or hangs costs only its own figures."""
    size = ["--quick", "--rounds=1", "--card=H100"] if machine.rehearsal else []
    limit = SUITE_SECONDS * (REHEARSAL_SLOWDOWN if machine.rehearsal else 1)
    return [Job(suite, machine.command("bench", suite, *size), limit=limit) for suite in SUITES]


# Each step has a log. With the summary they must stay within 8 files.
STEPS: dict[str, Callable[[Machine], list[Job]]] = {
    step.__name__: step for step in (build, check, tests, sanitizer, example, bench)
}
STAGES = {"correctness": ("check", "tests", "sanitizer", "example"), "speed": ("bench",)}


def run_stages(
    steps: Mapping[str, Sequence[Job]], report: Report, start: float, seconds: float
) -> None:
    """The first stage's time runs from `start`, and includes the build."""
    deadline = start + seconds
    if "build" in steps:
        run_together([("build", job) for job in steps["build"]], report, ROOT, deadline)
        if not report.passed("build"):
            return
    for stage, names in STAGES.items():
        jobs = [(step, job) for step in names for job in steps.get(step, ())]
        # A timing needs the card to itself.
        batches = [[job] for job in jobs] if stage == "speed" else [jobs]
        for batch in batches:
            run_together(batch, report, ROOT, deadline)
        if jobs:
            deadline = time.monotonic() + seconds


def find_machine(rehearse: bool, scratch: Path) -> Machine | None:
    # Imported late: on a cold disk this takes long enough to count against the deadline.
    import torch

    cores = len(os.sched_getaffinity(0))
    software = f"torch {torch.__version__} and {cores} cores"
    # The other jobs need cores too.
    workers = max(2, cores * 3 // 4)
    if rehearse:
        shim = "the host shim (a rehearsal: its timings mean nothing)"
        return Machine(f"{shim}, with {software}", None, workers, scratch)
    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties(0)
    workers = max(1, min(workers, card.total_memory // CARD_BYTES_PER_WORKER))
    return Machine(f"{card.name}, with {software}", f"{card.major}.{card.minor}", workers, scratch)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="stage or step", help=", ".join([*STAGES, *STEPS]))
    add("--results", type=Path, default=ROOT / "gpu-results", help="default: gpu-results")
    add("--rehearse", action="store_true", help="run on the host shim")
    add("--no-build", action="store_true", help="use the extension that is already built")
    add(
        "--deadline",
        type=float,
        metavar="SECONDS",
        help=f"for each stage (default: {STAGE_SECONDS}, {REHEARSAL_SLOWDOWN} times as long in a "
        "rehearsal)",
    )
    options = parser.parse_intermixed_args(arguments)
    if unknown := set(options.steps) - {*STAGES, *STEPS}:
        parser.error(f"unknown step {min(unknown)!r}")
    if options.no_build and "build" in options.steps:
        parser.error("--no-build contradicts the step 'build'")
    if options.deadline is None:
        options.deadline = STAGE_SECONDS * (REHEARSAL_SLOWDOWN if options.rehearse else 1)
    if not options.deadline > 0:
        parser.error(f"--deadline must be positive, not {options.deadline}")
    wanted = {step for name in options.steps or STAGES for step in STAGES.get(name, [name])}
    if not options.no_build:
        wanted.add("build")
    options.steps = [step for step in STEPS if step in wanted]
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    options = parse_arguments(arguments)
    os.environ.update(
        PATH=f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}",
        # The caller's PYTHONPATH stays, since it may hold packages that the machine lacks.
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        HF_HUB_OFFLINE="1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    # As with Ctrl-C, the jobs are ended and what they have printed is kept.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)

    with tempfile.TemporaryDirectory() as scratch:
        machine = find_machine(options.rehearse, Path(scratch))
        if machine is None:
            print("torch sees no GPU. --rehearse runs the steps on the host", file=sys.stderr)
            return 2
        print(machine.description, flush=True)
        steps = {step: STEPS[step](machine) for step in options.steps}
        try:
            report = Report(options.results, machine.description, steps)
        except OSError as error:
            print(f"cannot write to --results: {error}", file=sys.stderr)
            return 2
        with contextlib.suppress(KeyboardInterrupt):
            run_stages(steps, report, start, options.deadline)

    print(f"\n{(options.results / SUMMARY).read_text(encoding='utf-8')}")
    verdict = "Passed" if report.ok else "FAILED"
    print(f"{verdict} in {time.monotonic() - start:.0f} s. The results are in {options.results}.")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
