"""Check our kernels and attention on this machine against the portable backend and float64."""

from __future__ import annotations

import argparse
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from transformer_fp8._cli import (
    attention_checks,
    expert_checks,
    frozen_checks,
    kernel_checks,
    memory_checks,
)
from transformer_fp8._cli.device import add_device_option, facts
from transformer_fp8._cli.outcomes import Outcome
from transformer_fp8._core.extension import native
from transformer_fp8._core.table import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", nargs="?", choices=("kernels", "attention"), help="default: both")
    add_device_option(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(options: argparse.Namespace) -> int:
    device: torch.device = options.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    about = facts(device)
    distributed = dist.is_available() and dist.is_torchelastic_launched()
    if distributed:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=timedelta(minutes=2)
        )

    # Kernels that failed the first-use probe are the very ones to look at.
    native.use_mode(native.Mode.NATIVE)
    try:
        checks = dict(_checks(options.part, device, about["backend"], distributed))
        with device, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [_result(name, check) for name, check in checks.items()]
    finally:
        native.use_mode(native.Mode.AUTO)

    # Warnings become notes. One may say that a fallback was checked in place of a scale mode.
    if notes := [str(warning.message).removeprefix("transformer_fp8: ") for warning in caught]:
        about["notes"] = " ".join(dict.fromkeys(notes))
    ok = all(result["ok"] for result in results)
    rank = int(os.environ.get("RANK", 0)) if distributed else 0
    # Other ranks speak only if they have something to add.
    if rank == 0 or not ok:
        report = {**about, **({"rank": rank} if distributed else {})}
        print(
            json.dumps({**report, "ok": ok, "checks": results})
            if options.json
            else _text(report, results)
        )
    if distributed:
        dist.destroy_process_group()
    return 0 if ok else 1


def _checks(
    part: str | None, device: torch.device, usual_backend: object, distributed: bool
) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    if part != "attention":
        probe_passed = native.backend_name(str(device)) == usual_backend
        yield "first-use probe", lambda: (int(not probe_passed), 0)
        yield from kernel_checks.all_checks()
        yield from frozen_checks.all_checks()
        yield from memory_checks.all_checks()
        yield from expert_checks.all_checks(device)
    if part != "kernels":
        yield from attention_checks.all_checks(device)
    if distributed:
        yield f"amax reduction over {dist.get_world_size()} ranks", kernel_checks.reduction


def _result(name: str, check: Callable[[], Outcome]) -> dict[str, Any]:
    torch.manual_seed(0)
    try:
        error, limit = check()
    except (RuntimeError, ValueError) as failure:
        return {
            "name": name,
            "ok": False,
            "error": None,
            "limit": None,
            "note": str(failure).partition("\n")[0],
        }
    finite = math.isfinite(error)
    note = "" if finite else "not finite"
    return {
        "name": name,
        "ok": error <= limit,
        "error": error if finite else None,
        "limit": limit,
        "note": note,
    }


def _text(about: dict[str, object], results: list[dict[str, Any]]) -> str:
    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:.2g}"

    rows = [
        (
            r["name"],
            number(r["error"]),
            number(r["limit"]),
            "ok" if r["ok"] else f"FAILED: {r['note']}" if r["note"] else "MISMATCH",
        )
        for r in results
    ]
    failed = sum(not result["ok"] for result in results)
    verdict = (
        f"{failed} of {len(results)} checks failed."
        if failed
        else f"All {len(results)} checks passed."
    )
    lines = [f"{name + ':':<20}{value}" for name, value in about.items()]
    return "\n".join([*lines, "", table(("check", "error", "limit", "result"), rows), "", verdict])
