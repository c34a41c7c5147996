"""tools/gpu_checks.py, with stand-ins for the commands that need a card."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from backends import ROOT

from transformer_fp8._cli import bench

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA machines run Linux")
sys.path.append(str(ROOT / "tools"))

import gpu_checks  # noqa: E402
import jobs  # noqa: E402
from jobs import Job  # noqa: E402


def shell(script, name="job", **options):
    return Job(name, ["sh", "-c", script], **options)


def run(folder, steps, seconds=60):
    report = jobs.Report(folder, "a stand-in", steps)
    gpu_checks.run_stages(steps, report, time.monotonic(), seconds)
    return [result.outcome for step in report.results.values() for result in step.values()]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stray(file):
    """Leaves a child as torchrun does, in a session of its own, and writes its id to `file`."""
    child = f"echo $$ > {file}.new; mv {file}.new {file}; exec sleep 100"
    return f"(setsid sh -c '{child}' &); until [ -e {file} ]; do sleep 0.02; done"


def is_gone(file):
    return not Path("/proc", file.read_text().strip()).exists()


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Runs the script on a machine whose Python and sanitizer only print how they were called."""
    for name in ("python", "compute-sanitizer"):
        (tmp_path / name).write_text(
            '#!/bin/sh\necho "$* uncached=$PYTORCH_NO_CUDA_MEMORY_CACHING"'
        )
        (tmp_path / name).chmod(0o755)
    machine = gpu_checks.Machine("a stand-in", "9.0", 12, tmp_path)
    monkeypatch.setattr(gpu_checks, "find_machine", lambda *_: machine)
    monkeypatch.setattr(gpu_checks, "PYTHON", str(tmp_path / "python"))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *names: gpu_checks.main([*names, "--results", str(tmp_path / "results")])


def test_both_stages_leave_at_most_eight_files_and_one_summary(card, tmp_path):
    assert (card("correctness"), card("speed")) == (0, 0)
    results = tmp_path / "results"
    assert len(list(results.rglob("*"))) <= 8
    lines = (results / "summary.md").read_text().splitlines()
    steps = ["build", "check", "tests", "sanitizer", "example", "bench"]
    assert [line[3:] for line in lines if line.startswith("## ")] == steps
    sanitized = [line.split() for line in lines if "--tool=" in line]
    assert {(words[0], words[-1]) for words in sanitized} == {
        (f"--tool={name}check", "uncached=1") for name in ("mem", "race", "sync", "init")
    }


def test_the_command_knows_every_suite_and_a_stage_ends_within_nine_minutes():
    assert set(gpu_checks.SUITES) <= set(bench._SUITES)
    assert gpu_checks.SUITE_SECONDS < gpu_checks.STAGE_SECONDS < 9 * 60


def test_named_steps_run_alone_and_a_failure_fails_the_script(card, tmp_path):
    assert card("check", "example") == 0
    assert {log.stem for log in tmp_path.glob("results/*.log")} == {"build", "check", "example"}
    (tmp_path / "compute-sanitizer").write_text("#!/bin/sh\nexit 1")
    assert card("sanitizer") == 1
    with pytest.raises(SystemExit):
        card("benchmark")


def test_correctness_runs_together_and_timings_run_alone(tmp_path):
    def meet(mine, other):
        return shell(f"cd {tmp_path}; touch {mine}; until [ -e {other} ]; do sleep 0.02; done")

    alone = f"mkdir {tmp_path}/card && sleep 0.1 && rmdir {tmp_path}/card"
    steps = {
        "check": [meet("a", "b")],
        "tests": [meet("b", "a")],
        "bench": [shell(alone, "first"), shell(alone, "second")],
    }
    assert run(tmp_path, steps, 20) == ["ok"] * 4


def test_nothing_runs_after_a_failed_build(tmp_path):
    steps = {"build": [shell("echo no compiler; exit 3")], "check": [shell("true")]}
    assert run(tmp_path, steps) == ["failed with status 3", "not run"]
    assert "no compiler" in (tmp_path / "summary.md").read_text()


def test_a_missing_program_or_a_crash_fails_only_its_own_job(tmp_path):
    sanitizers = [Job("absent", ["no-such-tool"]), shell("kill -KILL $$", "crash"), shell("true")]
    outcomes = run(tmp_path, {"sanitizer": sanitizers})
    assert outcomes == ["failed with status 127", "failed with status 137", "ok"]
    assert "no-such-tool is not installed" in (tmp_path / "summary.md").read_text()


def test_the_deadline_keeps_what_was_printed_and_leaves_no_child(tmp_path):
    ids = [tmp_path / name for name in ("deaf", "finished")]
    steps = {
        "build": [shell("true")],
        "check": [shell("trap 'echo was at line 7; exit' INT; sleep 100")],
        "tests": [shell(f"trap '' INT; echo FAILED test_x; {stray(ids[0])}; sleep 100")],
        "example": [shell(stray(ids[1]))],
    }
    start = time.monotonic()
    assert run(tmp_path, steps, 3) == ["ok", "timed out", "timed out", "ok"]
    assert time.monotonic() - start < 20
    assert all(map(is_gone, ids))
    assert "was at line 7" in (tmp_path / "check.log").read_text()
    assert "      FAILED test_x\n" in (tmp_path / "summary.md").read_text()


def test_a_suite_that_hangs_leaves_time_for_the_next_until_the_stage_is_over(tmp_path):
    hang = "exec sleep 100"
    suites = [shell(hang, "a", limit=0.2), shell("true", "b"), shell(hang, "c")]
    assert run(tmp_path, {"bench": suites}, 2) == ["timed out", "ok", "timed out"]
    assert run(tmp_path, {"bench": suites}, 0) == ["not run"] * 3


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_no_child_outlives_a_script_that_is_stopped(tmp_path, stop):
    program = f"""
import pathlib, signal, time, jobs
signal.signal(signal.SIGINT, signal.default_int_handler)
job = jobs.Job("job", ["sh", "-c", {f"echo so far; {stray(tmp_path / 'id')}; sleep 100"!r}])
report = jobs.Report(pathlib.Path({str(tmp_path)!r}), "a stand-in", {{"tests": [job]}})
jobs.run_together([("tests", job)], report, ".", time.monotonic() + 60)
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT / "tools") as script:
        wait_until((tmp_path / "id").exists)
        script.send_signal(stop)
    wait_until(lambda: is_gone(tmp_path / "id"))
    summary = (tmp_path / "summary.md").read_text()
    assert ("job: not run" if stop == signal.SIGKILL else "      so far") in summary


def test_a_flood_of_output_keeps_its_start_and_end(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "LOG_BYTES", 1000)
    run(tmp_path, {"tests": [shell("seq 100000")]})
    log = (tmp_path / "tests.log").read_text()
    assert len(log) < 1200
    assert all(part in log for part in ("\n1\n2\n", "bytes left out", "\n100000\n"))


def test_pytest_has_shown_a_failure_before_it_is_killed(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import os\n"
        "def test_first(): assert 6 * 7 == 41\n"
        "def test_second(): os.kill(os.getpid(), 9)\n"
    )
    command = [sys.executable, "-m", "pytest", "-pfailures", "--failures-at-once", str(tmp_path)]
    environment = {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    outcomes = run(tmp_path, {"tests": [Job("pytest", command, environment)]})
    assert outcomes == ["failed with status 137"]
    assert "assert (6 * 7) == 41" in (tmp_path / "tests.log").read_text()
    assert "test_two.py::test_first" in (tmp_path / "summary.md").read_text()
