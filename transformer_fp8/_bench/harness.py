"""Times rivals in turn within one run, so that a drifting machine affects them all alike."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from transformer_fp8._core.torch_internals import scaled_mm

Work = Callable[[], object]
Item = TypeVar("Item")
_SAMPLE_SECONDS = 0.05
_PATIENCE_SECONDS = 5


@dataclass
class Rival:
    """`build` returns the work to time. `bytes` is the least that it must move."""

    build: Callable[[], Work]
    bytes: float = 0
    foreign: bool = False  # another library, which may fail here without ending the run
    # If this rival's cost depends on its values, the rival whose estimate is used for it.
    priced_as: str | None = None


@dataclass
class Case:
    """The first rival is the baseline."""

    title: str
    rivals: dict[str, Rival]
    flops: float = 0


@dataclass
class Machine:
    device: torch.device
    dtype: torch.dtype
    rounds: int
    shrink: int = 1  # divides every size, for a quick look
    stands_for: torch.device | None = None  # the device whose cases a meta machine builds
    # The roofline: the best that stock PyTorch reaches here.
    flops: float = field(default=0, init=False)
    bandwidth: float = field(default=0, init=False)

    @property
    def is_cpu(self) -> bool:
        return (self.stands_for or self.device).type == "cpu"

    def seconds(self, work: Work, repeats: int = 1) -> float:
        self._wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self._wait()
        return (time.perf_counter() - start) / repeats

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def on_device(self, items: Iterable[Item]) -> Iterator[Item]:
        """Builds under the default device, and yields outside it: it slows every torch call."""
        iterator = iter(items)
        while True:
            with self.device:
                item = next(iterator, None)
            if item is None:
                return
            yield item

    def measure_roofline(self) -> None:
        def best(work: Work) -> float:
            return min(
                self.seconds(work, 1 if self.device.type == "cpu" else 10) for _ in range(25)
            )

        side = (1024 if self.device.type == "cpu" else 8192) // self.shrink
        matrix = torch.randn(side, side, dtype=self.dtype, device=self.device)
        out = torch.empty_like(matrix)
        times = [best(lambda: torch.mm(matrix, matrix.t(), out=out))]
        if self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 9):
            fp8, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=self.device)
            options: dict[str, Any] = {"out_dtype": self.dtype, "use_fast_accum": True}
            times.append(best(lambda: scaled_mm(fp8, fp8.t(), one, one, **options)))
        self.flops = 2 * side**3 / min(times)
        source, target = torch.ones(
            2, 2**27 // self.shrink**2, dtype=torch.float32, device=self.device
        )
        self.bandwidth = source.nbytes / min(
            best(source.sum), best(lambda: target.copy_(source)) / 2
        )

    def peak_bytes(self, work: Work) -> int:
        """Above what was allocated before."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            work()
            return torch.cuda.max_memory_allocated(self.device) - before
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            work()
        events: Any = profile.kineto_results.events()  # type: ignore[union-attr]
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return int(torch.tensor([0, *(size for _, size in changes)]).cumsum(0).max())

    def race(self, case: Case) -> list[dict[str, Any]]:
        """A row for each rival. Times are in milliseconds."""
        rows = {name: dict[str, Any](name=name) for name in case.rivals}
        works, first = {}, {}
        # Otherwise the shapes of earlier cases would use up the compiler's limit on recompiling.
        torch.compiler.reset()
        for name, rival in case.rivals.items():
            try:
                with self.device:
                    work = rival.build()
                self.seconds(work)
                works[name], first[name] = work, self.seconds(work)
            except Exception as error:
                if not rival.foreign:
                    raise
                rows[name]["failed"] = f"{type(error).__name__}: {error}".partition("\n")[0][:70]
        # A rival that is hopelessly slow here is not timed again.
        patience = max(_PATIENCE_SECONDS, 10 * min(first.values()))
        times = {name: [1e3 * first[name]] if first[name] > patience else [] for name in works}
        for _ in range(self.rounds):
            for name, work in works.items():
                if first[name] <= patience:
                    repeats = max(1, int(_SAMPLE_SECONDS / self.shrink / first[name]))
                    times[name].append(1e3 * self.seconds(work, repeats))

        baseline = next(iter(times.values()))
        for name, samples in times.items():
            # Round by round, since a shared machine's speed can swing twofold within a run.
            speeds = [theirs / ours for theirs, ours in zip(baseline, samples, strict=False)]
            median = statistics.median(samples)
            bound = max(case.flops / self.flops, case.rivals[name].bytes / self.bandwidth)
            rows[name] |= {
                "median_ms": median,
                "min_ms": min(samples),
                "max_ms": max(samples),
                "speed": statistics.median(speeds),
                "min_speed": min(speeds),
                "max_speed": max(speeds),
                "roofline_share": 1e3 * bound / median or None,
                "peak_bytes": self.peak_bytes(works[name]) if first[name] <= patience else None,
            }
        return list(rows.values())
