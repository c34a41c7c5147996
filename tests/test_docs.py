"""Runs the Python samples of the docs as a reader would: in order, in an empty folder."""

import os
import re
import sys
import warnings
from pathlib import Path

import backends
import pytest
import torch
from ranks import run_script

README, DOCS = backends.ROOT / "README.md", backends.ROOT / "docs"
TUTORIAL, DISTRIBUTED = DOCS / "tutorial.md", DOCS / "distributed.md"


def samples(page):
    """Each is preceded by blank lines, so that a traceback gives the line of the page."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, sample.start(1)) + sample[1] for sample in found]


def calls_an_fp8_product(code, names):
    with torch.autograd.profiler.profile() as profile:
        exec(code, names)
    # The raw events, since `function_events` takes longer to build than the sample takes to run.
    events = profile.kineto_results.events()
    return any(event.name() == "transformer_fp8::product" for event in events)


def run_page(page):
    """Returns the names that the samples define. They start with only what a script has."""
    names, in_fp8 = {"__name__": "__main__"}, False
    for sample in samples(page):
        code = compile(sample, str(page), "exec")
        if in_fp8:
            exec(code, names)
        else:
            in_fp8 = calls_an_fp8_product(code, names)
    assert in_fp8, f"no sample of {page.name} calls an FP8 product"
    return names


PAGES = [page for page in (README, *sorted(DOCS.glob("*.md"))) if samples(page)]


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (TUTORIAL, DISTRIBUTED)], ids=lambda p: p.name
)
def test_samples_run_as_printed(page):
    run_page(page)


def test_the_distributed_samples_make_one_script_for_the_printed_torchrun_line(tmp_path):
    line = re.search(r"^torchrun --nproc-per-node (\d+) samples.py$", DISTRIBUTED.read_text(), re.M)
    result = run_script(__file__, DISTRIBUTED, tmp_path, ranks=int(line[1]))
    assert result.returncode == 0, result.stderr


def test_the_tutorial_learns_and_its_export_keeps_the_gain():
    import transformers

    name = re.search(r'^name = "(.+)"$', TUTORIAL.read_text(), re.M)[1]
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        backends.missing(f"{name} from the hub")
    names = run_page(TUTORIAL)
    assert names["report"].ok
    before, tuned, served = (names[f"{stage}_loss"] for stage in ("stock", "tuned", "served"))
    assert tuned < before
    assert served < (before + tuned) / 2
    folder = re.search(r"^vllm serve (\S+)", TUTORIAL.read_text(), re.M)[1]
    assert Path(folder, "tokenizer.json").exists()


def test_the_readme_opens_with_the_quickstart():
    assert samples(README)[0].lstrip() == (backends.ROOT / "examples/quickstart.py").read_text()


if __name__ == "__main__":  # one rank, with the variables that torchrun sets
    warnings.filterwarnings("error", "transformer_fp8")
    os.chdir(sys.argv[2])
    run_page(Path(sys.argv[1]))
