"""Runs the Python samples of the docs. A page's samples share their names, in order."""

import re

import backends
import models
import pytest
import torch
from ranks import run_ranks

import transformer_fp8 as te

PAGES = [backends.ROOT / "README.md", *sorted((backends.ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_page(rank, page, folder):
    """The docs leave the model and the data to the reader."""
    dataset = [{"input_ids": row, "labels": row} for row in models.tokens(0, (8, 12))]
    batches = list(torch.utils.data.DataLoader(dataset, 4))
    names = {
        "torch": torch,
        "te": te,
        "load_model": models.tiny,
        "dataset": dataset,
        "batches": batches,
        "folder": str(folder),
    }
    with torch.profiler.profile() as profile:
        for sample in samples(page):
            exec(compile(sample, str(page), "exec"), names)
    return any(event.name == "transformer_fp8::product" for event in profile.events())


@pytest.mark.parametrize("page", [*filter(samples, PAGES)], ids=lambda page: page.name)
def test_samples_run_in_fp8(page, tmp_path):
    if page.name == "distributed.md":
        assert run_ranks(2, run_page, page, tmp_path) == [True, True]
    else:
        assert run_page(0, page, tmp_path)


def test_links_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_reference_names_everything_public():
    text = (backends.ROOT / "docs/api.md").read_text()
    assert [
        name for name in te.__all__ if not re.search(rf"`(transformer_fp8\.)?{name}\b", text)
    ] == []
