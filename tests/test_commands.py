"""`transformer-fp8 compare` and `bench`. No test here looks at a speed."""

import functools
import json

import models
import pytest
import torch

import transformer_fp8 as te
from transformer_fp8._bench import harness, layers, output
from transformer_fp8._bench.estimates import estimates
from transformer_fp8._bench.models import blocks
from transformer_fp8._bench.published import published
from transformer_fp8._cli import main
from transformer_fp8._cli.bench import _SUITES
from transformer_fp8._estimate.cards import CARDS

# The optional packages that the tests install.
INSTALLED = ("transformers", "peft", "matplotlib")


@pytest.fixture
def folder(tmp_path):
    return models.save_with_tokenizer(tmp_path / "model")


def test_compare_reports_every_recipe(folder, tmp_path, capsys):
    page = tmp_path / "report.html"
    assert main(["compare", str(folder), "--tokens=20", f"--html={page}"]) == 0
    printed, progress = capsys.readouterr()
    assert printed.startswith("20 tokens")
    assert printed.count("rounding, not a bug") == page.read_text().count("<h2>") - 1 == 5
    for text in (printed, page.read_text()):
        order = ["worst layer", "mlp.{gate_proj,up_proj,down_proj}", "rounding, not a bug"]
        assert sorted(order, key=text.index) == order
    # Under each recipe, four plots name their three highest layers.
    assert page.read_text().count("<li>model.layers.") == 5 * 4 * 3
    assert 'class="curve"' in page.read_text()
    assert "14/14" in progress


def test_compare_gives_names_to_skip_as_json(folder, capsys):
    assert main(["compare", str(folder), "--tokens=20", "--recipes", "row", "--json"]) == 0
    half = json.loads(capsys.readouterr().out)["row"]["sensitivity"]["curve"][-1]
    kept = te.summary(te.convert(models.tiny(), skip=half["skip"])).fp8_share
    assert half["share"] == 0.5 <= kept < 1


def test_compare_exits_with_1_on_a_finding(tmp_path, capsys):
    model = models.tiny()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    folder = models.save_with_tokenizer(tmp_path, model)
    assert main(["compare", str(folder), "--recipes", "row", "--json"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["row"]["findings"]
    assert (finding["cause"], finding["layer"]) == ("non-finite", "model.layers.1.mlp.up_proj")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "{model}", "--text=absent.txt"], "'absent.txt'"),
        (["compare", "{model}/.."], "cannot load"),
        (["compare", "{model}", "--html=absent/page.html"], "'absent/page.html'"),
        (["compare", "{model}", "--tokens=1"], "1 tokens"),
        (["bench", "linaer"], "'linaer'"),
        (["bench", "--shape=3x4"], "'3x4'"),
        (["bench", "--card=A100"], "'A100'"),
        (["bench", "--plot=plot.doc"], "'plot.doc'"),
    ],
)
def test_bad_input_ends_in_one_line_that_names_it(folder, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main([argument.format(model=folder) for argument in arguments])
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("shape", "matrix"),
    [
        (f"{10**23}x1x1", "input"),
        (f"1x{2**14}x{2**13 + 1}", "weight"),
        (f"{2**14}x1x{2**13 + 1}", "output"),
    ],
)
def test_bench_refuses_a_shape_over_the_limit_before_it_times_any(capsys, shape, matrix):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--device=cpu", "--shape=8x8x8", f"--shape={shape}"])
    assert capsys.readouterr() == (
        "",
        f"transformer-fp8: error: --shape {shape} is too large: "
        f"its {matrix} is over the limit of 134,217,728 values on cpu\n",
    )


@pytest.fixture
def _quick_rivals(monkeypatch):
    """Blocks are traced for the compiler, but no code is generated."""
    monkeypatch.setattr("transformer_fp8._bench.rivals.installed", lambda name: name in INSTALLED)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))


@pytest.mark.usefixtures("_quick_rivals")
def test_bench_runs_every_suite(tmp_path, capsys):
    plot = tmp_path / "plot.png"
    assert main(["bench", "--quick", "--rounds=2", "--json", "--device=cpu", f"--plot={plot}"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {result["suite"] for result in report["results"]} == set(_SUITES)
    assert "break_even" in report
    assert plot.read_bytes().startswith(b"\x89PNG")
    for result in report["results"]:
        assert len(output.text(result).splitlines()) == 3 + len(result["rows"])
        assert not any("failed" in row or "estimated_ms" in row for row in result["rows"])
    with_lora = {r["suite"] for r in report["results"] if r["title"].startswith("LoRA")}
    assert with_lora == {"blocks", "training", "saved"}


@pytest.mark.usefixtures("_quick_rivals")
def test_bench_prints_the_estimate_and_its_rates_beside_the_time(capsys):
    assert main(["bench", "--shape=32x48x64", "--quick", "--rounds=1", "--card=h200"]) == 0
    printed = capsys.readouterr().out
    for words in ("H200", "1300 TFLOP/s", "median ms  estimated ms"):
        assert words in printed


def test_bench_keeps_its_times_if_the_estimate_fails(capsys, monkeypatch):
    monkeypatch.setattr("transformer_fp8._bench.rivals.installed", lambda name: False)
    monkeypatch.setattr("transformer_fp8._bench.estimates.trace", lambda *_: 1 / 0)
    assert main(["bench", "--shape=32x48x64", "--quick", "--rounds=1", "--card=H100"]) == 0
    printed = capsys.readouterr().out
    assert "median ms" in printed
    assert "There is no estimate: ZeroDivisionError" in printed


@pytest.mark.usefixtures("_quick_rivals")
@pytest.mark.parametrize(
    ("suite", "title", "flops"),
    [
        (published, "8 x 2048 tokens, hidden 4096, MLP 16384", 6 * 16384 * 12 * 4096**2),
        # Llama-3-8B has 218,103,808 weights in the linear layers of a block.
        (blocks, "two Llama 3 blocks, hidden 4096, 8192 tokens", 6 * 8192 * 2 * 218_103_808),
    ],
    ids=["published", "blocks"],
)
def test_a_cards_cases_run_when_tiny_and_are_priced_at_full_size(suite, title, flops):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    tiny = harness.Machine(cpu, torch.bfloat16, 1, shrink=128, stands_for=cuda)
    tiny.flops = tiny.bandwidth = 1
    raced = [tiny.race(case) for case in suite(tiny)]
    assert all(row.get("median_ms") for rows in raced for row in rows)

    priced = estimates(suite, harness.Machine(cuda, torch.bfloat16, 1), CARDS["H100"])
    for rows, (name, times) in zip(raced, priced.items(), strict=True):
        assert title in name
        assert times.keys() == {row["name"] for row in rows if "compiled" not in row["name"]}
    # No step beats its products, and they are most of it.
    stock, *ours = next(iter(priced.values())).values()
    assert 1 < stock / (1e3 * flops / 680e12) < 2
    assert all(1e3 * flops / 1300e12 < ms < stock for ms in ours)


def test_the_packed_suite_has_new_lengths_at_every_step(monkeypatch):
    lengths, pack = [], te.pack

    def noting(input, mask):
        lengths.append(tuple((~mask).sum(1).tolist()))
        return pack(input, mask)

    monkeypatch.setattr(te, "pack", noting)
    (case,) = layers.packed(harness.Machine(torch.device("cpu"), torch.float32, 1, 16))
    step = case.rivals["packed"].build()
    for _ in range(3):
        step()
    assert len({tuple(sorted(batch)) for batch in lengths}) == 3
    assert all(sum(batch) / len(batch) == pytest.approx(64, abs=8) for batch in lengths)


def test_a_race_counts_peak_memory_and_survives_a_rival_that_fails():
    def work():
        first = torch.empty(1000)
        del first
        return torch.empty(300), torch.empty(800)

    machine = harness.Machine(torch.device("cpu"), torch.float32, 1, 16)
    machine.flops = machine.bandwidth = 1
    field = {
        "ours": harness.Rival(lambda: work),
        "theirs": harness.Rival(lambda: 1 / 0, foreign=True),
    }
    ours, theirs = machine.race(harness.Case("", field))
    assert (ours["peak_bytes"], ours["speed"]) == (4400, 1)
    assert "ZeroDivisionError" in theirs["failed"]


def test_break_even_is_where_fp8_wins_for_good():
    def sweep(*speeds):
        return [{"title": str(i), "rows": [{}, {"speed": s}]} for i, s in enumerate(speeds)]

    assert output.break_even(sweep(0.5, 1.1, 0.9, 1.2, 1.5)) == "3"
    assert output.break_even(sweep(1.2, 0.9)) is None
