"""Times rivals in turn within one run, so that a drifting machine affects them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _seconds(work: Callable[[], object], repeats: int) -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def race(title: str, rivals: dict[str, Callable[[], object]], rounds: int) -> None:
    """Prints each rival's median and range, and its speed relative to the first."""
    for work in rivals.values():
        _seconds(work, 2)
    repeats = {name: max(1, int(0.05 / _seconds(work, 1))) for name, work in rivals.items()}
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            times[name].append(1e3 * _seconds(work, repeats[name]))
    first = statistics.median(next(iter(times.values())))
    print(f"\n{title}")
    for name, samples in times.items():
        median = statistics.median(samples)
        spread = f"({min(samples):.4g} to {max(samples):.4g})"
        print(f"  {name:<34}{median:>9.4g} ms  {spread:<22}{first / median:5.2f}x", flush=True)


def describe_machine(dtype: torch.dtype) -> None:
    name = (
        torch.cuda.get_device_name()
        if DEVICE.type == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    print(
        f"{DEVICE.type} ({name}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, baseline {dtype}"
    )
